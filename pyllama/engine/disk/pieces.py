"""What names a piece, and the bytes of its file."""

import hashlib
import struct
import zlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgspec

from pyllama.engine.kv.prefix_tree import CacheScope

MAGIC, VERSION = b"PYLLPAGE", 1
TOKEN_BYTES = 4

_HEADER = struct.Struct("<8sI32sII")  # the magic, the version, the piece's digest, `logged`, and the data's CRC-32
HEADER_BYTES = _HEADER.size

Data = bytes | bytearray | memoryview


class Piece(NamedTuple):
    """A page up to its last token, or the recurrent state after that token."""

    before: bytes  # a digest of the key, the scope and all earlier pages of the text
    kind: int
    tokens: bytes  # of its own page
    page: int  # the index of that
    logged: int = 0  # of a snapshot, as in SavedState

    @property
    def token_count(self) -> int:
        return len(self.tokens) // TOKEN_BYTES

    @property
    def digest(self) -> bytes:
        return hashlib.sha256(self.before + bytes([self.kind]) + self.tokens).digest()

    def header(self, data: Data) -> bytes:
        """A file under the wrong name, of another format or with other data does not start with this."""
        return _HEADER.pack(MAGIC, VERSION, self.digest, self.logged, zlib.crc32(data))


def pack(tokens: Sequence[int]) -> bytes:
    """Big-endian, so that the bytes sort as the tokens do."""
    return struct.pack(f">{len(tokens)}I", *tokens)


def prefixes(tokens: bytes) -> list[bytes]:
    """The shortest first, and the whole last."""
    return [tokens[:end] for end in range(TOKEN_BYTES, len(tokens) + 1, TOKEN_BYTES)]


def first_digest(key: bytes, scope: CacheScope) -> bytes:
    return hashlib.sha256(key + msgspec.json.encode(scope)).digest()


def next_digest(before: bytes, tokens: bytes) -> bytes:
    return hashlib.sha256(before + b"\xff" + tokens).digest()  # no kind has that number, so it is no file's name


def pages_of(before: bytes, tokens: Sequence[int], page_tokens: int) -> Iterator[tuple[int, bytes, bytes]]:
    """The index of each page of a text, the digest before it, and its tokens."""
    for page, start in enumerate(range(0, len(tokens), page_tokens)):
        packed = pack(tokens[start : start + page_tokens])
        yield page, before, packed
        before = next_digest(before, packed)
