"""A digest of all that decides the bytes of a page, apart from the text."""

import hashlib
from importlib import resources

import msgspec
import numpy as np

from pyllama.engine.kv.slot_file import Origin
from pyllama.modelfile import ModelFile
from pyllama.modelfile.files import unreadable
from pyllama.version import __version__


def disk_key(origin: Origin, file: ModelFile) -> bytes:
    """The fingerprint only samples the weights, and nobody chooses a hit by hand. So the files' times count too."""
    try:
        shards = [(status.st_size, status.st_mtime_ns) for status in (path.stat() for path in file.paths)]
    except OSError as error:
        raise unreadable(file.path, error) from None
    return hashlib.sha256(msgspec.json.encode([origin, shards, _arithmetic()])).digest()


def _arithmetic() -> str:
    """The kernels and the code that describes models to them. A number that is raised by hand would be forgotten."""
    digest = hashlib.sha256(f"{__version__} {np.__version__}".encode())
    unread = [resources.files("pyllama") / name for name in ("native", "models")]
    while unread:
        entry = unread.pop()
        if entry.is_dir():
            unread += sorted(entry.iterdir(), key=lambda child: child.name)
        elif entry.name.endswith((".so", ".py")):
            digest.update(entry.read_bytes())
    return digest.hexdigest()
