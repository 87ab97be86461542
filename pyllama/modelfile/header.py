"""Parses the header of one GGUF file. No count or length in it is trusted before it is checked against a limit.

Layout, little-endian: "GGUF", version u32, tensor count u64, key count u64; the keys (string, type u32, value); the
tensor table (string, rank u32, dimensions u64 with the innermost first, type u32, offset u64); padding; the data.
Versions 2 and 3 have this same layout; 3 only added the big-endian form.
"""

import os
import stat
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from gguf import GGUFValueType

from pyllama.errors import ModelError
from pyllama.modelfile.files import quote, unreadable
from pyllama.modelfile.weight_types import BY_NUMBER, WeightType, refusal, storage

MAGIC = b"GGUF"
LFS_POINTER = b"version https://git-lfs"
LFS_ADVICE = "is a git-LFS pointer, not the file itself; run `git lfs pull` in its repository"

MAX_HEADER_BYTES = 128 << 20  # the largest real headers take about 20 MiB
MAX_KEYS = 1 << 16
MAX_TENSORS = 1 << 17
MAX_ARRAY_ENTRIES = 1 << 22  # in all arrays together; a 262k vocabulary with its merges has about 1.3 million
MAX_NAME_BYTES = 1 << 10
MAX_RANK = 4

_READ_AHEAD = 1 << 18
_LENGTH = struct.Struct("<Q")
_SCALAR_CODES: dict[int, str] = {
    GGUFValueType.UINT8: "B", GGUFValueType.INT8: "b", GGUFValueType.UINT16: "H", GGUFValueType.INT16: "h",
    GGUFValueType.UINT32: "I", GGUFValueType.INT32: "i", GGUFValueType.UINT64: "Q", GGUFValueType.INT64: "q",
    GGUFValueType.FLOAT32: "f", GGUFValueType.FLOAT64: "d", GGUFValueType.BOOL: "?",
}  # fmt: skip


@dataclass(frozen=True)
class TensorInfo:
    """Where one tensor's bytes are, and how to read them."""

    name: str
    type: WeightType
    shape: tuple[int, ...]  # NumPy order: quantization blocks run along the last dimension
    path: Path
    offset: int  # in bytes, from the start of that file
    nbytes: int


@dataclass(frozen=True)
class Header:
    """What one file, which may be a shard, says about itself."""

    metadata: dict[str, Any]
    tensors: list[TensorInfo]


def read_header(path: Path) -> Header:
    """Read and check a file's header, and check that the file holds exactly the data that it lists."""
    try:
        mode = path.stat().st_mode
        if not stat.S_ISREG(mode):  # opening a pipe would block
            kind = "a folder" if stat.S_ISDIR(mode) else "not a regular file"
            raise ModelError(f"{path} is {kind}; name a .gguf file")
        with path.open("rb") as file:
            return parse_header(path, file, os.fstat(file.fileno()).st_size)
    except OSError as error:
        raise unreadable(path, error) from None


def parse_header(path: Path, file: BinaryIO, size: int) -> Header:
    """The same for an open file of `size` bytes, which need not be on this machine. `path` is only its name."""
    return _Parser(path, file, size).parse()


def _not_gguf(start: bytes) -> str:
    """Name what a file with these first bytes is instead, and the remedy."""
    if not start:
        return "is empty; download it again"
    if start.startswith(LFS_POINTER):
        return LFS_ADVICE
    if start.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b"<"):
        return "is an HTML page, not a GGUF file; download the file itself (/resolve/ in its address, not /blob/)"
    if start[8:10] == b'{"':
        return "is a safetensors file, not a GGUF file; name the folder that holds it and its config.json"
    if start[:4] in (b"lmgg", b"fmgg", b"tjgg"):
        return "is in the GGML format that preceded GGUF; use a GGUF file of this model"
    return f"is not a GGUF file (it starts with {start[:8]!r}); check the path, or download it again"


class _Parser:
    """A cursor over the start of a file, which is read only as far as the header reaches."""

    def __init__(self, path: Path, file: BinaryIO, size: int) -> None:
        self.path = path
        self.file = file
        self.file_size = size
        self.buffer = bytearray(file.read(_READ_AHEAD))
        self.position = 0
        self.entries_left = MAX_ARRAY_ENTRIES

    def parse(self) -> Header:
        self.check_format()
        tensor_count = self.count("tensors", MAX_TENSORS)
        metadata: dict[str, Any] = {}
        for _ in range(self.count("keys", MAX_KEYS)):
            key = self.name()
            if key in metadata:
                raise self.damaged(f"the key {quote(key)} appears twice")
            metadata[key] = self.value(key)
        alignment = metadata.get("general.alignment", 32)
        if type(alignment) is not int or not 0 < alignment < 1 << 32 or alignment.bit_count() != 1:
            raise self.damaged(f"general.alignment is {alignment!r:.40}, which is not a 32-bit power of two")
        table = [self.table_row() for _ in range(tensor_count)]
        data_start = self.position + -self.position % alignment
        tensors = [
            TensorInfo(name, kind, shape, self.path, data_start + offset, nbytes)
            for name, kind, shape, offset, nbytes in table
        ]
        self.check_data(tensors, alignment)
        return Header(metadata, tensors)

    def check_format(self) -> None:
        start = bytes(self.buffer[:256])
        if not start or not MAGIC.startswith(start[:4]):
            raise ModelError(f"{self.path} {_not_gguf(start)}")
        self.take(len(MAGIC))
        version = self.integer("I")
        if version in (2 << 24, 3 << 24):
            raise ModelError(f"{self.path} is a big-endian GGUF file; use the little-endian file of this model")
        if version not in (2, 3):
            raise ModelError(
                f"{self.path} is GGUF version {version}, and only 2 and 3 are supported; use a version 3 file"
            )

    def check_data(self, tensors: list[TensorInfo], alignment: int) -> None:
        end = self.position
        for tensor in sorted(tensors, key=lambda t: t.offset):
            if tensor.offset % alignment:
                raise self.damaged(f"the offset of tensor {quote(tensor.name)} is not a multiple of {alignment}")
            if tensor.offset < end:
                raise self.damaged(f"tensor {quote(tensor.name)} overlaps the one before it")
            end = tensor.offset + tensor.nbytes
        if end >= 1 << 44:
            raise self.damaged(f"its tensors would end at byte {end:,}")
        if end > self.file_size:
            raise ModelError(
                f"{self.path} is cut short: it has {self.file_size:,} of {end:,} bytes; download it again, or resume"
            )
        # Writers differ in whether they pad the last tensor.
        for following in (end, end + -end % alignment) if self.file.seekable() else ():
            self.file.seek(following)
            if self.file.read(len(MAGIC)) == MAGIC:
                raise ModelError(
                    f"{self.path} is several GGUF files joined together, as by cat; "
                    "keep the shards as separate files and name the first one"
                )

    def table_row(self) -> tuple[str, WeightType, tuple[int, ...], int, int]:
        name = self.name()
        rank = self.integer("I")
        if not 1 <= rank <= MAX_RANK:
            raise self.damaged(f"tensor {quote(name)} has {rank} dimensions")
        shape = tuple(reversed(self.scalars("Q", rank)))
        type_id, offset = self.integer("I"), self.integer("Q")
        kind = BY_NUMBER.get(type_id)
        if kind is None:
            raise ModelError(f"{self.path} stores tensor {quote(name)} {refusal(type_id)}")
        sizes = storage(kind)
        if not sizes.allows(shape):
            raise self.damaged(f"tensor {quote(name)} has the shape {shape}, which type {kind.name} cannot have")
        return name, kind, shape, offset, sizes.nbytes(shape)

    def value(self, key: str) -> Any:
        kind = self.integer("I")
        if kind != GGUFValueType.ARRAY:
            return self.values(key, kind, 1)[0]
        kind = self.integer("I")
        count = self.count(f"entries in {quote(key)}", self.entries_left)
        self.entries_left -= count
        return self.values(key, kind, count)

    def values(self, key: str, kind: int, count: int) -> list[Any]:
        if kind == GGUFValueType.STRING:
            return self.strings(count)
        if kind not in _SCALAR_CODES:
            what = "nested arrays" if kind == GGUFValueType.ARRAY else f"the unknown value type {kind}"
            raise self.damaged(f"the key {quote(key)} has {what}")
        return list(self.scalars(_SCALAR_CODES[kind], count))

    def strings(self, count: int) -> list[str]:
        # Nearly all the time goes here, on the vocabulary, so the loop calls no method while the buffer lasts.
        buffer, position, length_at = self.buffer, self.position, _LENGTH.unpack_from
        strings = []
        for _ in range(count):
            start = position + 8
            if start > len(buffer):
                self.fill(start)
            position = start + length_at(buffer, position)[0]
            if position > len(buffer):
                self.fill(position)
            strings.append(buffer[start:position].decode("utf-8", "replace"))
        self.position = position
        return strings

    def name(self) -> str:
        return self.take(self.count("bytes in a name", MAX_NAME_BYTES)).decode(errors="replace")

    def count(self, what: str, limit: int) -> int:
        count = self.integer("Q")
        if count > limit:
            raise self.damaged(f"it declares {count:,} {what}, and the limit is {limit:,}")
        return count

    def integer(self, code: str) -> int:
        return int(self.scalars(code, 1)[0])

    def scalars(self, code: str, count: int) -> tuple[Any, ...]:
        layout = f"<{count}{code}"
        return struct.unpack(layout, self.take(struct.calcsize(layout)))

    def take(self, size: int) -> bytearray:
        start, self.position = self.position, self.position + size
        if self.position > len(self.buffer):
            self.fill(self.position)
        return self.buffer[start : self.position]

    def fill(self, end: int) -> None:
        """Extend the buffer, in place, to at least `end` bytes."""
        if end > MAX_HEADER_BYTES:
            raise self.damaged(f"its header would take {end:,} bytes, and the limit is {MAX_HEADER_BYTES:,}")
        if end <= self.file_size:
            self.buffer += self.file.read(end - len(self.buffer) + _READ_AHEAD)
        if end > len(self.buffer):
            raise ModelError(
                f"{self.path} is cut short: it ends inside its header, after {self.file_size:,} bytes; "
                "download it again, or resume"
            )

    def damaged(self, cause: str) -> ModelError:
        return ModelError(f"{self.path} is damaged: {cause}; download or convert it again")
