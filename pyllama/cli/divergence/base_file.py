"""llama-perplexity's file of log-probabilities, which `--kl-divergence-base` names.

All is little-endian. After `_logits_` come three 32-bit numbers: the tokens in a chunk, the size of the vocabulary, and
the chunks. Then come the tokens of all chunks, in 32 bits each, and a row for each token that is scored. A row is two
floats, a unit and a floor, and a 16-bit level for each token of the vocabulary, padded to an even count. A token's
log-probability is floor + unit * level.
"""

import os
import shutil
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from pyllama.errors import ConfigError
from pyllama.hardware.memory import format_size

LogProbs = NDArray[np.float32]

DEPTH = 16  # the floor lies at most this far below a row's best log-probability
_MAGIC = b"_logits_"
_HEADER = struct.Struct("<8s3I")
_TOP_LEVEL = 65535


def scored_in(chunk_size: int) -> int:
    """A chunk's tokens after its first half and one more."""
    return chunk_size - 1 - chunk_size // 2


@dataclass(frozen=True)
class _Shape:
    chunk_size: int
    vocabulary: int
    chunks: int

    @property
    def row(self) -> np.dtype[np.void]:
        return np.dtype([("unit", "<f4"), ("floor", "<f4"), ("levels", "<u2", self.vocabulary + self.vocabulary % 2)])

    @property
    def rows_at(self) -> int:
        return _HEADER.size + 4 * self.chunks * self.chunk_size

    @property
    def chunk_bytes(self) -> int:
        return scored_in(self.chunk_size) * self.row.itemsize


def check_writable(path: Path, chunks: NDArray[np.int32], vocabulary: int) -> None:
    """Before the model is loaded. An earlier base file may be replaced, but nothing else."""
    shape, replaced = _Shape(chunks.shape[1], vocabulary, len(chunks)), 0
    if path.is_file():
        with path.open("rb") as file:
            if file.read(len(_MAGIC)) not in (_MAGIC, b""):
                raise ConfigError(f"--kl-divergence-base would overwrite {path}, which is no base file; name another")
        replaced = path.stat().st_size
    elif path.is_dir() or not path.parent.is_dir():
        raise ConfigError(f"--kl-divergence-base {path} must name a file in a folder that exists")
    elif path.exists():  # a pipe or a device
        return
    needed, free = shape.rows_at + shape.chunks * shape.chunk_bytes, shutil.disk_usage(path.parent).free + replaced
    if needed > free:
        raise ConfigError(f"{path} would take {format_size(needed)}, and {format_size(free)} is free; lower --chunks")


class BaseWriter:
    def __init__(self, file: BinaryIO, chunks: NDArray[np.int32], vocabulary: int) -> None:
        self._file = file
        self._row = np.zeros((), _Shape(chunks.shape[1], vocabulary, len(chunks)).row)
        file.write(_HEADER.pack(_MAGIC, chunks.shape[1], vocabulary, len(chunks)) + chunks.astype("<i4").tobytes())

    def write(self, log_probs: LogProbs) -> None:
        best = log_probs.max()
        floor = max(log_probs.min(), best - DEPTH)
        unit = (best - floor) / _TOP_LEVEL
        self._row["unit"], self._row["floor"] = unit, floor
        self._row["levels"][: len(log_probs)] = np.rint((log_probs - floor) / unit).clip(0, _TOP_LEVEL) if unit else 0
        self._file.write(self._row.tobytes())


class BaseReader:
    """Only one row is in memory at a time: published files have hundreds of gigabytes."""

    def __init__(self, file: BinaryIO, vocabulary: int, most_chunks: int | None) -> None:
        self._file, self._vocabulary = file, vocabulary
        header = file.read(_HEADER.size)
        if len(header) < _HEADER.size or not header.startswith(_MAGIC):
            raise ConfigError(f"{file.name} is no base file; write one with -f and without --kl-divergence")
        shape = _Shape(*_HEADER.unpack(header)[1:])
        if shape.vocabulary != vocabulary:
            raise ConfigError(
                f"{file.name} is for a vocabulary of {shape.vocabulary} tokens, and this model has {vocabulary}; "
                "use a base file of the same model"
            )
        if not shape.chunks or scored_in(shape.chunk_size) < 1:
            raise self._damaged(f"it has {shape.chunks} chunks of {shape.chunk_size} tokens")
        wanted = min(shape.chunks, most_chunks or shape.chunks)
        whole = max(0, os.fstat(file.fileno()).st_size - shape.rows_at) // shape.chunk_bytes
        if whole < wanted:
            remedy = f"add --chunks {whole}, or get it again" if whole else "get it again"
            raise ConfigError(f"{file.name} ends after {whole} of its {shape.chunks} chunks; {remedy}")
        self.chunks: NDArray[np.int32] = np.frombuffer(file.read(4 * wanted * shape.chunk_size), "<i4").reshape(
            wanted, -1
        )
        if self.chunks.min() < 0 or self.chunks.max() >= vocabulary:
            raise self._damaged("a token lies outside the vocabulary")
        self._row = shape.row
        file.seek(shape.rows_at)

    def read(self) -> LogProbs:
        data = self._file.read(self._row.itemsize)
        if len(data) < self._row.itemsize:
            raise self._damaged("it was cut short while it was read")
        row = np.frombuffer(data, self._row)[0]
        unit, floor = float(row["unit"]), float(row["floor"])
        # The best token's probability lies between 1 / vocabulary and 1. NaN fails this too.
        if not (unit >= 0 and -np.log(self._vocabulary) - 0.01 <= floor + unit * _TOP_LEVEL <= 0.01):
            raise self._damaged("a row holds no probabilities")
        return np.asarray(row["floor"] + row["unit"] * row["levels"][: self._vocabulary], np.float32)

    def _damaged(self, fault: str) -> ConfigError:
        return ConfigError(f"{self._file.name} is damaged: {fault}; get it again")
