"""The tensor types that only ik_llama.cpp writes, and what to tell someone who has such a file."""

import re

# fmt: off
_IK_TYPES = {
    133: "Q6_0", 134: "IQ1_BN", 135: "IQ2_BN", 137: "IQ2_K", 138: "IQ3_K", 139: "IQ4_K", 140: "IQ5_K", 141: "IQ6_K",
    142: "IQ2_TN", 143: "IQ1_TN", 144: "IQ4_KS", 145: "IQ2_KS", 146: "IQ4_KSS", 151: "Q8_KV", 152: "IQ5_KS",
    153: "IQ2_KT", 154: "IQ3_KT", 155: "IQ4_KT", 156: "IQ3_KS", 157: "IQ2_KL", 158: "IQ1_KT", 202: "Q4_0_R8",
    206: "Q5_0_R4", 208: "Q8_0_R8", 210: "Q2_K_R4", 211: "Q3_K_R4", 212: "Q4_K_R4", 213: "Q5_K_R4", 214: "Q6_K_R4",
    216: "IQ2_XXS_R4", 217: "IQ2_XS_R4", 218: "IQ3_XXS_R4", 219: "IQ1_S_R4", 220: "IQ4_NL_R4", 221: "IQ3_S_R4",
    222: "IQ2_S_R4", 223: "IQ4_XS_R8", 229: "IQ1_M_R4", 230: "BF16_R16", 233: "Q6_0_R4", 335: "IQ2_BN_R4",
    337: "IQ2_K_R4", 338: "IQ3_K_R4", 339: "IQ4_K_R4", 340: "IQ5_K_R4", 344: "IQ4_KS_R4", 352: "IQ5_KS_R4",
    353: "MXFP4_R8", 397: "Q8_K_R16", 398: "Q8_KV_R8", 399: "Q8_K_R8",
}
_BY_BITS = {
    1: "IQ1_M", 2: "IQ2_M or Q2_K", 3: "IQ3_S or Q3_K_M", 4: "IQ4_XS or Q4_K_S", 5: "Q5_K_M", 6: "Q6_K", 8: "Q8_0",
    16: "BF16",
}
# fmt: on


def refusal(type_id: int) -> str:
    """The end of a sentence that begins: this file stores that tensor..."""
    name = _IK_TYPES.get(type_id)
    if name is None:
        return f"in the unknown type {type_id}; get a file with a standard quantization such as Q4_K_M or Q8_0"
    similar = _BY_BITS[int(re.findall(r"\d+", name)[0])]
    return f"as {name}, which only ik_llama.cpp reads; get a file made for llama.cpp, such as the model's {similar}"
