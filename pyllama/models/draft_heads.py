"""A model's MTP heads, from its own file or from one that holds only them."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import NamedTuple

from pyllama.modelfile import ModelFile
from pyllama.models.architectures import architecture_of, deepseek, glm4moe, qwen_hybrid, step35
from pyllama.models.faults import unsupported
from pyllama.models.keys import Keys
from pyllama.models.spec import DraftHead, Layer, ModelSpec
from pyllama.models.spec_builder import SpecBuilder

MAX_HEADS = 8
WIDTH_STEP = 32  # of the hidden states in a KV page


class _Family(NamedTuple):
    layers: Callable[[SpecBuilder], Iterable[Layer]]
    hidden_after_norm: bool


_FAMILIES = {
    "deepseek2": _Family(deepseek.deepseek2_layers, hidden_after_norm=True),
    "glm4moe": _Family(glm4moe.layers, hidden_after_norm=True),
    "qwen35": _Family(qwen_hybrid.layers, hidden_after_norm=True),
    "qwen35moe": _Family(qwen_hybrid.layers, hidden_after_norm=True),
    "qwen3next": _Family(qwen_hybrid.layers, hidden_after_norm=True),
    "step35": _Family(step35.layers, hidden_after_norm=False),
}


def has_draft_heads(file: ModelFile) -> bool:
    """Of a kind that pyllama runs. Many files declare heads that their converter has left out."""
    architecture = file.metadata.get("general.architecture")
    if not isinstance(architecture, str) or architecture not in _FAMILIES:
        return False
    return f"blk.{Keys(file, architecture).layers}.nextn.eh_proj.weight" in file.tensors


def with_draft_heads(spec: ModelSpec, file: ModelFile, most: int | None = None) -> ModelSpec:
    """The model with the first heads of a file that has some. Raises ModelError if they do not suit it.

    The file is read with its own keys. Its copies of the model's embedding and output matrix are left unread.
    """
    builder = SpecBuilder(file, architecture_of(file), draft_blocks=True)
    theirs = builder.architecture, builder.width, builder.vocabulary
    if theirs != (ours := (spec.architecture, spec.width, spec.vocabulary)):
        text = "{} with a width of {} and {} tokens"
        raise unsupported(file.path, f"its draft heads are for {text.format(*theirs)}, not {text.format(*ours)}")
    builder.layers = builder.layers[: min(most or MAX_HEADS, MAX_HEADS)]
    family = _FAMILIES[builder.architecture]
    layers = list(family.layers(builder))
    windows = {layer.attention.window for layer in layers}
    if len(windows) > 1 or windows - {0, max(layer.attention.window for layer in spec.layers)}:
        raise unsupported(file.path, "its draft heads have another sliding window than each other or the model")
    if spec.width % WIDTH_STEP:
        raise unsupported(file.path, f"draft heads need a width that is a multiple of {WIDTH_STEP}")
    heads = (_head(builder, spec, index, layer) for index, layer in zip(builder.layers, layers, strict=True))
    return replace(spec, draft_heads=tuple(heads), hidden_after_norm=family.hidden_after_norm)


def _head(builder: SpecBuilder, spec: ModelSpec, index: int, layer: Layer) -> DraftHead:
    tensors, name, width = builder.tensors, f"blk.{index}.nextn", spec.width
    embedding, output = (
        tensors.table(f"{name}.{part}", spec.vocabulary, width) if f"{name}.{part}" in tensors else None
        for part in ("embed_tokens", "shared_head_head")
    )
    own_norm = f"{name}.shared_head_norm"
    return DraftHead(
        embedding=embedding or spec.embedding,
        token_norm=tensors.vector(f"{name}.enorm", width),
        hidden_norm=tensors.vector(f"{name}.hnorm", width),
        join=tensors.projection(f"{name}.eh_proj", width, 2 * width),
        layer=layer,
        output_norm=tensors.vector(own_norm, width) if own_norm in tensors else spec.output_norm,
        output=output or spec.output,
    )
