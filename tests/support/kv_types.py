"""The KV types in NumPy. The gguf package does the rounding, except for Q6_0, which only ik_llama.cpp has."""

import functools
from pathlib import Path

import gguf
import numpy as np
from numpy.typing import NDArray

from tests.support.tiny_models import random_integers

NARROW = ("q6_0", "q5_0", "q4_0")
Q6_0_RECORD = Path(__file__).parents[1] / "fixtures" / "kv_q6_0.npz"

Floats = NDArray[np.float32]

# Four heads of different magnitudes. They have so few bits that mixing them adds without rounding, in any order.
NUMBERS = random_integers("kv", 512).astype(np.float32).reshape(4, 128) - 32768
NUMBERS *= 2.0 ** np.array([[-22], [-17], [-12], [-7]])
NUMBERS[1, :95] = 0  # blocks of zeros, and one whose mixed numbers differ only in their signs


def mixed(rows: Floats, part: str) -> Floats:
    """Times Sylvester's Hadamard matrix: each 32 numbers, or of keys the longest runs that the matrix exists for."""
    size = rows.shape[-1] & -rows.shape[-1] if part == "keys" else 32
    hadamard = functools.reduce(np.kron, [np.array([[1, 1], [1, -1]], np.float32)] * (size.bit_length() - 1))
    return np.asarray(rows.reshape(-1, size) @ hadamard * np.float32(size**-0.5), np.float32).reshape(rows.shape)


def stored_numbers(kind: str) -> Floats:
    """The blocks that are rounded when NUMBERS are the keys, and then those when they are the values."""
    return np.array([mixed(NUMBERS, part) if kind in NARROW else NUMBERS for part in ("keys", "values")]).reshape(
        -1, 32
    )


def q6_0_levels(blocks: Floats) -> tuple[Floats, Floats]:
    """Each block's scale, and its levels."""
    scales = np.take_along_axis(blocks, abs(blocks).argmax(-1)[..., None], -1) / -32
    levels = np.minimum(31, np.floor(blocks / np.where(scales, scales, 1) + 0.5))
    return scales.astype(np.float16).astype(np.float32), levels


def gguf_bytes(kind: str, blocks: Floats) -> NDArray[np.uint8]:
    return gguf.quants.quantize(blocks, gguf.GGMLQuantizationType[kind.upper()]).view(np.uint8)


def rounded(kind: str, x: Floats, part: str) -> Floats:
    """What attention reads, after `x` has been stored with its last axis as a row."""
    padded = np.concatenate([x, np.zeros((*x.shape[:-1], -x.shape[-1] % 32))], -1, dtype=np.float32)
    blocks = (mixed(padded, part) if kind in NARROW else padded).reshape(-1, 32)
    if kind == "q6_0":
        blocks = np.multiply(*q6_0_levels(blocks))
    else:
        blocks = gguf.quants.dequantize(gguf_bytes(kind, blocks), gguf.GGMLQuantizationType[kind.upper()])
    read = blocks.reshape(padded.shape)
    return (mixed(read, part) if kind in NARROW else read)[..., : x.shape[-1]]
