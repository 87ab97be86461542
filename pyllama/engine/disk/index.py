"""The table of the pieces in a folder, in SQLite."""

import sqlite3
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from pyllama.engine.disk.pieces import TOKEN_BYTES, VERSION, Piece, prefixes
from pyllama.engine.kv.prefix_tree import common_prefix
from pyllama.native.limits import STATE

BLOCK_BYTES = 4096

_SCHEMA = f"""
PRAGMA auto_vacuum = FULL;
BEGIN;
CREATE TABLE pieces (
    before BLOB, kind INTEGER, tokens BLOB, page INTEGER, logged INTEGER, size INTEGER, charge INTEGER, used INTEGER,
    UNIQUE (before, kind, tokens)
);
CREATE INDEX eviction ON pieces (used, page DESC, kind DESC);
CREATE TABLE total AS SELECT 0 AS charge;
CREATE TRIGGER added AFTER INSERT ON pieces BEGIN UPDATE total SET charge = charge + new.charge; END;
CREATE TRIGGER removed AFTER DELETE ON pieces BEGIN UPDATE total SET charge = charge - old.charge; END;
PRAGMA user_version = {VERSION};
COMMIT;
"""
_SELECT = "SELECT before, kind, tokens, page, logged, size FROM pieces"
_OF_PAGE = "WHERE before = ? AND kind = ? AND tokens"


class Entry(NamedTuple):
    piece: Piece
    size: int  # of its file

    @property
    def charge(self) -> int:
        """What it counts towards the limit: its file's blocks, and one for its row and its name."""
        return (-(-self.size // BLOCK_BYTES) + 1) * BLOCK_BYTES


class Index:
    """One connection, for one thread. Changes count once they are committed."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection

    @classmethod
    @contextmanager
    def opened(cls, path: Path) -> Iterator["Index"]:
        """It never creates the file, which would then be readable by all."""
        with closing(sqlite3.connect(f"{path.as_uri()}?mode=rw", uri=True)) as connection:
            yield cls(connection)
            connection.commit()

    @property
    def version(self) -> int:
        """0 for an empty file."""
        return self._number("PRAGMA user_version")

    @property
    def total(self) -> int:
        return self._number("SELECT charge FROM total")

    def create(self) -> None:
        self._connection.executescript(_SCHEMA)

    def commit(self) -> None:
        self._connection.commit()

    def new_stamp(self) -> int:
        """Later than every use so far. It is no time of day, since clocks are set back."""
        return self._number("SELECT coalesce(max(used), 0) + 1 FROM pieces")

    def entries(self) -> Iterator[Entry]:
        return self._select("")

    def covering(self, piece: Piece) -> Entry | None:
        """That very piece or, since a page is good for any start of its tokens, a longer one."""
        found = self._first(f"{_OF_PAGE} >= ? ORDER BY tokens", *piece[:3])
        if found is None or (piece.kind == STATE and found.piece.tokens != piece.tokens):
            return None
        return found if found.piece.tokens.startswith(piece.tokens) else None

    def nearest(self, before: bytes, kind: int, tokens: bytes) -> tuple[Entry | None, int]:
        """The piece that shares the longest start with the tokens, and how many that is."""
        best, longest = None, 0
        for side in (">= ? ORDER BY tokens", "< ? ORDER BY tokens DESC"):
            if longest * TOKEN_BYTES < len(tokens) and (
                found := self._first(f"{_OF_PAGE} {side}", before, kind, tokens)
            ):
                shared = common_prefix(found.piece.tokens, tokens) // TOKEN_BYTES
                if shared > longest:
                    best, longest = found, shared
        return best, longest

    def within(self, before: bytes, kind: int, tokens: bytes) -> list[Entry]:
        """The pieces that the tokens start with, the longest first."""
        starts = prefixes(tokens)
        marks = ",".join("?" * len(starts))
        return list(self._select(f"{_OF_PAGE} IN ({marks}) ORDER BY tokens DESC", before, kind, *starts))

    def any_after(self, digest: bytes) -> bool:
        """Whether some text goes on after the pages that it stands for."""
        return self._first("WHERE before = ?", digest) is not None

    def used_before(self, stamp: int) -> Generator[Entry, None, None]:
        """In the order of eviction. A text goes from its end backwards, so what is left can still be found."""
        return self._select("WHERE used < ? ORDER BY used, page DESC, kind DESC", stamp)

    def add(self, entry: Entry, stamp: int) -> None:
        row = (*entry.piece, entry.size, entry.charge, stamp)
        self._connection.execute("INSERT INTO pieces VALUES (?, ?, ?, ?, ?, ?, ?, ?)", row)

    def touch(self, piece: Piece, stamp: int) -> None:
        self._connection.execute(f"UPDATE pieces SET used = max(used, ?) {_OF_PAGE} = ?", (stamp, *piece[:3]))

    def remove(self, piece: Piece) -> None:
        self._connection.execute(f"DELETE FROM pieces {_OF_PAGE} = ?", piece[:3])

    def _select(self, clauses: str, *values: object) -> Generator[Entry, None, None]:
        with closing(self._connection.execute(f"{_SELECT} {clauses}", values)) as rows:
            for *piece, size in rows:
                yield Entry(Piece(*piece), size)

    def _first(self, clauses: str, *values: object) -> Entry | None:
        found = list(self._select(f"{clauses} LIMIT 1", *values))
        return found[0] if found else None

    def _number(self, query: str) -> int:
        [(number,)] = self._connection.execute(query).fetchall()
        return int(number)
