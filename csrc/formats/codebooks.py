"""Writes the tables of the IQ and MXFP4 types, which the gguf package defines, as a C++ header for the build."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from gguf import quants
from numpy.typing import NDArray


def _array(kind: str, name: str, values: Iterable[int]) -> str:
    return f"alignas(64) inline constexpr {kind} {name}[] = {{{', '.join(str(int(value)) for value in values)}}};\n"


def _level_numbers(kind: Any) -> NDArray[np.intp]:
    kind.init_grid()
    return np.searchsorted(kind.grid_map, np.reshape(np.asarray(kind.grid), kind.grid_shape))


def header() -> str:
    """A grid entry is 16 bits. Its low byte has the level numbers of the even weights, its high byte the odd ones'."""
    text = "#pragma once\n#include <cstdint>\nnamespace pl::codebooks {\n"
    for table in (quants.IQ4_NL, quants.MXFP4):
        text += _array("int", f"k{table.__name__}_Values", table.kvalues)
    for kind in (quants.IQ3_S, quants.IQ3_XXS, quants.IQ2_S, quants.IQ2_XS, quants.IQ2_XXS):
        levels = _level_numbers(kind)
        weight, bits = np.arange(levels.shape[1]), 16 // levels.shape[1]
        shifts = weight % 2 * 8 + weight // 2 * bits
        text += _array("uint16_t", f"k{kind.__name__}_Grid", (levels << shifts).sum(axis=1))
        text += _array("int", f"k{kind.__name__}_Levels", np.resize(kind.grid_map, 4 if bits == 2 else 8))
    # IQ1's entries are a word of nibbles, with weights 0-3 in the low ones. Each is four times its level's number.
    weight = np.arange(8)
    words = (4 * _level_numbers(quants.IQ1_S) << weight % 4 * 8 + weight // 4 * 4).sum(axis=1)
    return text + _array("uint32_t", "kIQ1_S_Grid", words) + "}\n"
