"""The two ways in which a well-formed GGUF file can still be refused."""

import reprlib
from pathlib import Path

from pyllama.errors import ModelError

_brief = reprlib.Repr()
_brief.maxstring = 80


def quote(value: object) -> str:
    """A value from the file, escaped and cut short enough for one line."""
    return _brief.repr(value)


def damaged(path: Path, cause: str) -> ModelError:
    return ModelError(f"{path}: {cause}; download or convert the model again")


def unsupported(path: Path, cause: str) -> ModelError:
    return ModelError(f"{path}: {cause}; choose another model")
