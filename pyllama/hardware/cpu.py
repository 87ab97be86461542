"""The processor's name and features, for people to read. The kernels are chosen by cpuid, not by these."""

import platform
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

# llama.cpp's names, and the kernel's.
_X86 = {
    "SSE3": "pni", "SSSE3": "ssse3", "AVX": "avx", "AVX_VNNI": "avx_vnni", "AVX2": "avx2", "F16C": "f16c",
    "FMA": "fma", "BMI2": "bmi2", "AVX512": "avx512f", "AVX512_VBMI": "avx512vbmi", "AVX512_VNNI": "avx512_vnni",
    "AVX512_BF16": "avx512_bf16", "AMX_INT8": "amx_int8",
}  # fmt: skip
_ARM = {"NEON": "asimd", "FP16_VA": "asimdhp", "DOTPROD": "asimddp", "MATMUL_INT8": "i8mm", "SVE": "sve"}


@dataclass(frozen=True)
class Processor:
    name: str
    features: dict[str, bool]


def read_processor(root: Path = Path("/")) -> Processor:
    with (root / "proc/cpuinfo").open(errors="replace") as file:
        first_cpu = [line.partition(":") for line in takewhile(str.strip, file)]
    facts = {name.strip(): value.strip() for name, _, value in first_cpu}
    names, flags = (_X86, facts["flags"]) if "flags" in facts else (_ARM, facts.get("Features", ""))
    features = {name: flag in flags.split() for name, flag in names.items()}
    return Processor(facts.get("model name", platform.machine()), features)
