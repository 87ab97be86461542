"""The tensor types and their sizes: llama.cpp's, which the gguf package knows, and those of ik_llama.cpp's own."""

import math
import re
from dataclasses import dataclass
from enum import IntEnum

from gguf import GGML_QUANT_SIZES, GGMLQuantizationType


class IkType(IntEnum):
    Q6_0 = 133
    IQ2_K = 137
    IQ3_K = 138
    IQ4_K = 139
    IQ5_K = 140
    IQ6_K = 141
    IQ4_KS = 144
    IQ2_KS = 145
    IQ4_KSS = 146
    IQ5_KS = 152
    IQ2_KT = 153
    IQ3_KT = 154
    IQ4_KT = 155
    IQ3_KS = 156
    IQ2_KL = 157
    IQ1_KT = 158
    IQ1_S_R4 = 219
    IQ1_M_R4 = 229
    IQ2_K_R4 = 337
    IQ3_K_R4 = 338
    IQ4_K_R4 = 339
    IQ5_K_R4 = 340
    IQ4_KS_R4 = 344
    IQ5_KS_R4 = 352


WeightType = GGMLQuantizationType | IkType

BY_NUMBER: dict[int, WeightType] = {kind.value: kind for kinds in (GGMLQuantizationType, IkType) for kind in kinds}

# fmt: off
# Weights and bytes in a block, and bytes in a head. An _R4 type that is not here has the sizes of the plain one.
_IK_SIZES = {
    "Q6_0": (32, 26, 0), "IQ1_S_R4": (32, 6, 2), "IQ1_M_R4": (32, 7, 2),
    "IQ2_K": (256, 76, 0), "IQ3_K": (256, 110, 0), "IQ4_K": (256, 144, 0), "IQ5_K": (256, 176, 0),
    "IQ6_K": (256, 212, 0), "IQ2_KS": (256, 70, 2), "IQ2_KL": (256, 86, 2), "IQ3_KS": (256, 102, 2),
    "IQ4_KSS": (256, 128, 4), "IQ4_KS": (256, 136, 4), "IQ5_KS": (256, 168, 4),
    "IQ1_KT": (256, 56, 4), "IQ2_KT": (256, 68, 4), "IQ3_KT": (256, 100, 4), "IQ4_KT": (256, 128, 4),
}
_REFUSED = {
    134: "IQ1_BN", 135: "IQ2_BN", 142: "IQ2_TN", 143: "IQ1_TN", 151: "Q8_KV", 202: "Q4_0_R8", 206: "Q5_0_R4",
    208: "Q8_0_R8", 210: "Q2_K_R4", 211: "Q3_K_R4", 212: "Q4_K_R4", 213: "Q5_K_R4", 214: "Q6_K_R4", 216: "IQ2_XXS_R4",
    217: "IQ2_XS_R4", 218: "IQ3_XXS_R4", 220: "IQ4_NL_R4", 221: "IQ3_S_R4", 222: "IQ2_S_R4", 223: "IQ4_XS_R8",
    230: "BF16_R16", 233: "Q6_0_R4", 335: "IQ2_BN_R4", 353: "MXFP4_R8", 397: "Q8_K_R16", 398: "Q8_KV_R8",
    399: "Q8_K_R8",
}
_BY_BITS = {
    1: "IQ1_M", 2: "IQ2_M or Q2_K", 3: "IQ3_S or Q3_K_M", 4: "IQ4_XS or Q4_K_S", 5: "Q5_K_M", 6: "Q6_K", 8: "Q8_0",
    16: "BF16",
}
# fmt: on


@dataclass(frozen=True)
class Storage:
    """How a file stores the rows of a type."""

    block_weights: int
    block_bytes: int
    head_bytes: int = 0  # of a float before a row's blocks, which scales them all
    unit_rows: int = 1  # that are interleaved, and can only be read together

    def allows(self, shape: tuple[int, ...]) -> bool:
        *_, rows, columns = 1, *shape
        return 0 not in shape and columns % self.block_weights == 0 and rows % self.unit_rows == 0

    def nbytes(self, shape: tuple[int, ...]) -> int:
        return math.prod(shape[:-1]) * (self.head_bytes + shape[-1] // self.block_weights * self.block_bytes)


def storage(kind: WeightType) -> Storage:
    if isinstance(kind, GGMLQuantizationType):
        return Storage(*GGML_QUANT_SIZES[kind])
    plain = kind.name.removesuffix("_R4")
    return Storage(*(_IK_SIZES.get(kind.name) or _IK_SIZES[plain]), unit_rows=1 if plain == kind.name else 4)


def refusal(type_id: int) -> str:
    """The end of a sentence that begins: this file stores that tensor..."""
    name = _REFUSED.get(type_id)
    if name is None:
        return f"in the unknown type {type_id}; get a file with a standard quantization such as Q4_K_M or Q8_0"
    similar = _BY_BITS[int(re.findall(r"\d+", name)[0])]
    return f"as {name}, which only ik_llama.cpp reads; get a file made for llama.cpp, such as the model's {similar}"
