"""File system faults: sentences for them, and writing that leaves the whole file or none."""

import os
import reprlib
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pyllama.errors import ModelError

PARTIAL_SUFFIX = ".partial"

_brief = reprlib.Repr()
_brief.maxstring = 80


def quote(value: object) -> str:
    """A value from a file, escaped and cut short enough for one line."""
    return _brief.repr(value)


def unreadable(path: Path, error: OSError) -> ModelError:
    if not isinstance(error, FileNotFoundError):
        return ModelError(f"{path} cannot be read ({error.strerror}); check the path and its permissions")
    if path.is_symlink():
        return ModelError(f"{path} is a link to a file that is gone; download the model again")
    return ModelError(f"{path} does not exist; check the path")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path that becomes `path` if the block succeeds, and is removed if it does not."""
    scratch = path.with_name(f".{secrets.token_hex(8)}{PARTIAL_SUFFIX}")
    try:
        yield scratch
        with scratch.open("rb") as file:
            os.fsync(file.fileno())  # or a power cut could leave the new name on unwritten data
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def require_space(folder: Path, nbytes: int, what: str) -> None:
    """Fail now rather than after an hour of writing."""
    free = shutil.disk_usage(folder).free
    if nbytes > free:
        raise ModelError(
            f"{what} needs {nbytes / 1e6:,.0f} MB, but {folder} has only {free / 1e6:,.0f} MB free; "
            "free some space or use a folder on another disk"
        )
