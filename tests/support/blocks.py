"""Random valid blocks of every weight type."""

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Q

from pyllama.modelfile.weight_types import IkType, storage
from tests.support import ik_types

TYPES = [Q.F32, Q.F16, Q.BF16, Q.Q4_0, Q.Q4_1, Q.Q5_0, Q.Q5_1, Q.Q8_0, Q.Q4_K, Q.Q5_K, Q.Q6_K]
TYPES += [Q.Q2_K, Q.Q3_K, Q.IQ4_NL, Q.IQ4_XS, Q.MXFP4]
TYPES += [Q.IQ3_S, Q.IQ3_XXS, Q.IQ2_S, Q.IQ2_XS, Q.IQ2_XXS, Q.IQ1_S, Q.IQ1_M, *IkType]


def dequantize(stored, kind):
    return (ik_types if isinstance(kind, IkType) else gguf).dequantize(stored, kind)


def random_weights(kind, rows, columns, rng, largest_within=(0, 30)):
    """Uniformly random bytes, so every bit pattern occurs, with blocks redrawn until their scales are moderate."""
    if isinstance(kind, IkType):
        return _random_ik_weights(kind, rows, columns, rng, largest_within)
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    if weights == 1:
        return gguf.quantize(rng.standard_normal((rows, columns), np.float32), kind).view(np.uint8)
    needed, found = rows * columns // weights, []
    while sum(map(len, found)) < needed:
        blocks = rng.integers(0, 256, (4 * needed + 16, size), np.uint8)
        with np.errstate(all="ignore"):
            largest = np.abs(gguf.dequantize(blocks, kind)).max(axis=1)
        found.append(blocks[(largest_within[0] <= largest) & (largest < largest_within[1])])
    return np.concatenate(found)[:needed].reshape(rows, -1)


def _random_ik_weights(kind, rows, columns, rng, largest_within):
    """These have their floats in known places, so those are drawn to fit, with either sign."""
    stored = rng.integers(0, 256, (rows, storage(kind).nbytes((columns,))), np.uint8)
    ik_types.set_d(stored, kind, np.ones)
    largest = np.abs(dequantize(stored[:4], kind)).max()
    ik_types.set_d(stored, kind, lambda n: rng.uniform(*largest_within, n) * rng.choice([-1, 1], n) / largest)
    return stored
