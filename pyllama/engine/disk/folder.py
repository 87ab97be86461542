"""The folder of pieces, which any number of threads and processes may share.

Every change is made under one lock, and in an order that a kill may interrupt anywhere: a file is removed before its
row, and written after it. So no file goes uncounted, and a row whose file is missing or cut is merely a miss. Readers
take no lock, and trust nothing that a file's header does not confirm.
"""

import fcntl
import logging
import os
import re
import shutil
import sqlite3
import threading
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from pyllama.engine.disk.index import Entry, Index
from pyllama.engine.disk.pieces import HEADER_BYTES, VERSION, Data, Piece
from pyllama.errors import ConfigError
from pyllama.native.limits import STATE

logger = logging.getLogger(__name__)

NAME = "pyllama-kv"  # inside the user's folder, so that nothing else there is ever touched
KEEP_FREE_BYTES = 256 * 2**20  # of the disk
_DEFAULT_SHARE = 4  # one part in so many of what is free
_EMPTY_INDEX_BYTES = 64 * 2**10  # with its journal
_PIECE_NAME = re.compile("[0-9a-f]{64}")
_DAMAGED_INDEX = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)  # the last: other tables


class Folder:
    def __init__(self, parent: Path, limit: int | None) -> None:
        """Without a `limit` in bytes, it takes a share of the free space."""
        self.path = parent.absolute() / NAME
        self.limit = limit
        self.used = 0  # bytes, when this process last looked
        self.progress = 0  # counts the pieces that were read or written
        self._index = self.path / "index.sqlite"
        self._warned = threading.Lock()  # taken for good by the only warning
        _check_place(self.path)
        with self.tolerating(), self.changing() as index:
            self._sweep(index)
            self._make_room(index, 0, index.new_stamp())

    @contextmanager
    def tolerating(self) -> Iterator[None]:
        """A fault of the disk ends the block and nothing else."""
        try:
            yield
        except OSError as error:
            self._warn(error.strerror or str(error))
        except sqlite3.Error as error:
            if getattr(error, "sqlite_errorcode", 0) & 0xFF not in _DAMAGED_INDEX:
                self._warn(str(error))
                return
            logger.warning("the index of the disk cache is damaged (%s), so the cache starts anew", error)
            with self.tolerating(), self._locked():
                self._wipe()

    # Reading

    @contextmanager
    def reading(self) -> Iterator[Index | None]:
        """None if there is nothing to read."""
        if not self._index.exists():
            yield None
            return
        with Index.opened(self._index) as index:
            yield index if index.version == VERSION else None

    def has(self, entry: Entry) -> bool:
        """A quick look at its file."""
        with suppress(FileNotFoundError):
            if self._file(entry.piece).stat().st_size == entry.size:
                return True
        return self._reread(entry) is not None

    def read(self, entry: Entry) -> Data | None:
        """None if it is gone, or was damaged and is gone now."""
        data = self._checked(entry)
        self.progress += 1
        return self._reread(entry) if data is None else data

    def _checked(self, entry: Entry) -> Data | None:
        try:
            with self._file(entry.piece).open("rb") as file:
                if os.fstat(file.fileno()).st_size != entry.size:
                    return None
                header, data = file.read(HEADER_BYTES), file.read()
        except OSError:
            return None
        return data if header == entry.piece.header(data) else None

    def _reread(self, entry: Entry) -> Data | None:
        """Under the lock, since what seemed damaged may have been in the middle of being written."""
        with self.tolerating(), self.changing() as index:
            if (data := self._checked(entry)) is not None:
                return data
            if index.covering(entry.piece) == entry:
                logger.info("disk cache: removing a damaged entry")
                self.remove(index, entry.piece)
        return None

    # Changing

    @contextmanager
    def changing(self) -> Iterator[Index]:
        """The folder is made anew if somebody has deleted it."""
        with self._locked():
            if self._index.exists():
                with Index.opened(self._index) as index:
                    version = index.version
            if not self._index.exists() or version != VERSION:
                self._wipe()
                self._index.touch(0o600)
                with Index.opened(self._index) as index:
                    index.create()
            with Index.opened(self._index) as index:
                self.used = index.total
                space = shutil.disk_usage(self.path)
                if self.limit is None:  # what is there stays, since another server may have a higher limit
                    self.limit = max((space.free + self.used) // _DEFAULT_SHARE, self.used + _EMPTY_INDEX_BYTES)
                self.limit = min(self.limit, space.total)
                yield index
                self.used = index.total

    def add(self, index: Index, pieces: Sequence[tuple[Piece, Data]], stamp: int) -> bool:
        """In their order, for as long as they fit in place of what was last used before `stamp`. Gives if all did."""
        taken: list[tuple[Piece, Data]] = []
        most = self._most_bytes(index)
        for piece, data in pieces:
            entry = Entry(piece, HEADER_BYTES + len(data))
            replaced = index.within(*piece[:3])
            if piece.kind == STATE:
                replaced = [old for old in replaced if old.piece.tokens == piece.tokens]
            for old in replaced:
                self.remove(index, old.piece)
            if not self._make_room(index, entry.charge, stamp, most):
                break
            index.add(entry, stamp)
            taken.append((piece, data))
        index.commit()
        for piece, data in taken:
            with open(self._file(piece), "wb", opener=_private) as file:
                file.write(piece.header(data))
                file.write(data)
            self.progress += 1
        return len(taken) == len(pieces)

    def remove(self, index: Index, piece: Piece) -> None:
        self._file(piece).unlink(missing_ok=True)
        index.remove(piece)

    def _most_bytes(self, index: Index) -> int:
        """That the pieces may take. On a full disk, new ones can still replace old ones."""
        assert self.limit is not None
        growth = max(0, shutil.disk_usage(self.path).free - KEEP_FREE_BYTES)
        return min(self.limit - _EMPTY_INDEX_BYTES, index.total + growth)

    def _make_room(self, index: Index, size: int, stamp: int, most: int | None = None) -> bool:
        """Nothing is evicted in vain."""
        assert self.limit is not None
        most = self._most_bytes(index) if most is None else most
        excess = index.total + size - max(0, most)
        if excess <= 0:
            return True
        if most < self.limit - _EMPTY_INDEX_BYTES:
            self._warn("it is nearly full")
        victims = []
        with closing(index.used_before(stamp)) as candidates:
            while excess > 0 and (victim := next(candidates, None)):
                victims.append(victim)
                excess -= victim.charge
        for victim in victims if excess <= 0 else ():
            self.remove(index, victim.piece)
        return excess <= 0

    def _sweep(self, index: Index) -> None:
        """Removes the files that the index does not know."""
        self._remove_pieces(but={entry.piece.digest.hex() for entry in index.entries()})

    def _wipe(self) -> None:
        self._remove_pieces(but=set())
        for path in self.path.glob(f"{self._index.name}*"):
            path.unlink()
        self.used = 0

    def _remove_pieces(self, but: set[str]) -> None:
        for name in os.listdir(self.path):
            if name not in but and _PIECE_NAME.fullmatch(name):
                (self.path / name).unlink()

    @contextmanager
    def _locked(self) -> Iterator[None]:
        self.path.mkdir(0o700, parents=True, exist_ok=True)
        with open(self.path / "lock", "ab", opener=_private) as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            try:
                yield
            finally:
                fcntl.flock(lock, fcntl.LOCK_UN)  # closing would not do it if a forked child has the file too

    def _file(self, piece: Piece) -> Path:
        return self.path / piece.digest.hex()

    def _warn(self, fault: str) -> None:
        if self._warned.acquire(blocking=False):
            logger.warning("the disk cache in %s cannot keep all that it should: %s", self.path, fault)


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _check_place(path: Path) -> None:
    """Whoever can write to the folder decides what the model sees, and whoever can read it sees the prompts."""
    try:
        status = path.stat()
    except NotADirectoryError:
        raise ConfigError(f"--cache-disk-path must be a folder, but {path.parent} is not") from None
    except OSError:
        return
    if not path.is_dir() or status.st_uid != os.geteuid():
        raise ConfigError(f"{path} is not a folder of this user; choose another --cache-disk-path")
    with suppress(OSError):  # it may be read-only
        path.chmod(0o700 & status.st_mode)
