"""Writes the tables of the IQ and MXFP4 types, which the gguf package defines, as a C++ header for the build."""

from collections.abc import Iterable

import numpy as np
from gguf import quants


def _array(kind: str, name: str, values: Iterable[int]) -> str:
    return f"inline constexpr {kind} {name}[] = {{{', '.join(str(int(value)) for value in values)}}};\n"


def header() -> str:
    """A grid entry is one word. Byte i holds the level number of weight i, and above it that of weight 4 + i."""
    text = "#pragma once\n#include <cstdint>\nnamespace pl::codebooks {\n"
    for table in (quants.IQ4_NL, quants.MXFP4):
        text += _array("int", f"k{table.__name__}_Values", table.kvalues)
    for kind in (quants.IQ3_S, quants.IQ3_XXS, quants.IQ2_S, quants.IQ2_XS, quants.IQ2_XXS, quants.IQ1_S):
        kind.init_grid()  # type: ignore[no-untyped-call]
        levels = np.searchsorted(kind.grid_map, np.reshape(np.asarray(kind.grid), kind.grid_shape))
        shifts = np.array([0, 8, 16, 24, 4, 12, 20, 28])[: levels.shape[1]]
        text += _array("uint32_t", f"k{kind.__name__}_Grid", (levels << shifts).sum(axis=1))
        text += f"inline constexpr int k{kind.__name__}_Levels[8] = {{{', '.join(map(str, kind.grid_map))}}};\n"
    return text + "}\n"
