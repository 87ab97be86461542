"""Random valid blocks of every weight type."""

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Q

TYPES = [Q.F32, Q.F16, Q.BF16, Q.Q4_0, Q.Q4_1, Q.Q5_0, Q.Q5_1, Q.Q8_0, Q.Q4_K, Q.Q5_K, Q.Q6_K]
TYPES += [Q.Q2_K, Q.Q3_K, Q.IQ4_NL, Q.IQ4_XS, Q.MXFP4]
TYPES += [Q.IQ3_S, Q.IQ3_XXS, Q.IQ2_S, Q.IQ2_XS, Q.IQ2_XXS, Q.IQ1_S, Q.IQ1_M]


def random_weights(kind, rows, columns, rng, largest_within=(0, 30)):
    """Uniformly random bytes, so every bit pattern occurs, with blocks redrawn until their scales are moderate."""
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
