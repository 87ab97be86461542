"""One file for each family of architectures: keys and tensor shapes in, a spec out."""

from collections.abc import Callable

from pyllama.modelfile import ModelFile
from pyllama.models.architectures import (
    afmoe,
    deepseek,
    deepseek4,
    glm4moe,
    gpt_oss,
    granite,
    llama,
    mimo2,
    minimax,
    qwen,
    qwen_hybrid,
    step35,
)
from pyllama.models.faults import damaged, quote, unsupported
from pyllama.models.spec import ModelSpec
from pyllama.models.spec_builder import SpecBuilder

ARCHITECTURES: dict[str, Callable[[SpecBuilder], ModelSpec]] = {
    "afmoe": afmoe.describe,
    "deepseek2": deepseek.describe_deepseek2,
    "deepseek32": deepseek.describe_deepseek32,
    "deepseek4": deepseek4.describe,
    "glm-dsa": deepseek.describe_glm_dsa,
    "glm4moe": glm4moe.describe,
    "gpt-oss": gpt_oss.describe,
    "granite": granite.describe,
    "granitemoe": granite.describe,
    "llama": llama.describe,
    "mimo2": mimo2.describe,
    "minimax-m2": minimax.describe_m2,
    "minimax-m3": minimax.describe_m3,
    "mistral4": deepseek.describe_mistral4,
    "qwen2": qwen.describe_qwen2,
    "qwen3": qwen.describe_qwen3,
    "qwen35": qwen_hybrid.describe,
    "qwen35moe": qwen_hybrid.describe,
    "qwen3moe": qwen.describe_qwen3,
    "qwen3next": qwen_hybrid.describe,
    "step35": step35.describe,
}


def describe(file: ModelFile) -> ModelSpec:
    """What the model computes, from its headers alone. Raises ModelError if it is damaged or unsupported."""
    name = architecture_of(file)
    return ARCHITECTURES[name](SpecBuilder(file, name))


def architecture_of(file: ModelFile) -> str:
    name = file.metadata.get("general.architecture")
    if not isinstance(name, str):
        raise damaged(file.path, "the key general.architecture is missing or is no string")
    if name not in ARCHITECTURES:
        raise unsupported(file.path, f"its architecture is {quote(name)}, and pyllama runs {', '.join(ARCHITECTURES)}")
    return name
