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

# Blocks of several magnitudes. They have so few bits that mixing them adds without rounding, in any order.
NUMBERS = random_integers("kv", 512).astype(np.float32).reshape(-1, 32) - 32768
NUMBERS *= 2.0 ** np.arange(-22, -6)[:, None]
NUMBERS[3] = 0
NUMBERS[4, 1:] = 0  # when mixed, all are equal
NUMBERS[5, :31] = 0  # and here only their signs differ


def mixed(blocks: Floats) -> Floats:
    hadamard = functools.reduce(np.kron, [np.array([[1, 1], [1, -1]], np.float32)] * 5)
    return np.asarray(blocks @ hadamard * np.float32(32**-0.5), np.float32)


def q6_0_levels(blocks: Floats) -> tuple[Floats, Floats]:
    """Each block's scale, and its levels."""
    scales = np.take_along_axis(blocks, abs(blocks).argmax(-1)[..., None], -1) / -32
    levels = np.minimum(31, np.floor(blocks / np.where(scales, scales, 1) + 0.5))
    return scales.astype(np.float16).astype(np.float32), levels


def gguf_bytes(kind: str, blocks: Floats) -> NDArray[np.uint8]:
    return gguf.quants.quantize(blocks, gguf.GGMLQuantizationType[kind.upper()]).view(np.uint8)


def rounded(kind: str, x: Floats) -> Floats:
    """What attention reads, after `x` has been stored with its last axis as a row."""
    padded = np.concatenate([x, np.zeros((*x.shape[:-1], -x.shape[-1] % 32))], -1, dtype=np.float32)
    blocks = mixed(padded.reshape(-1, 32)) if kind in NARROW else padded.reshape(-1, 32)
    if kind == "q6_0":
        blocks = np.multiply(*q6_0_levels(blocks))
    else:
        blocks = gguf.quants.dequantize(gguf_bytes(kind, blocks), gguf.GGMLQuantizationType[kind.upper()])
    return (mixed(blocks) if kind in NARROW else blocks).reshape(padded.shape)[..., : x.shape[-1]]
