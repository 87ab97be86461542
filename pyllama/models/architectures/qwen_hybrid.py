"""Qwen3-Next, and Qwen3.5 and later: most layers are recurrent, and the others have attention with a gate."""

from collections.abc import Iterator

from pyllama.models.attention.ordinary import OrdinaryBuilder
from pyllama.models.attention.recurrent import RecurrentBuilder
from pyllama.models.faults import quote, unsupported
from pyllama.models.spec import Layer, ModelSpec
from pyllama.models.spec_builder import Mixture, SpecBuilder

USUAL_INTERVAL = 4
SECTIONS = "rope.dimension_sections"
TEXT_SECTIONS = ([11, 11, 10, 0], [11, 11, 10])  # with these, M-RoPE is plain RoPE for text


def describe(builder: SpecBuilder) -> ModelSpec:
    return builder.model(layers(builder))


def layers(builder: SpecBuilder) -> Iterator[Layer]:
    keys = builder.keys
    if SECTIONS in keys and (sections := keys.unchecked(SECTIONS)) not in TEXT_SECTIONS:
        raise unsupported(keys.path, f"its {SECTIONS} is {quote(sections)}, but pyllama needs {TEXT_SECTIONS[0]}")
    ordinary = OrdinaryBuilder(builder)
    recurrent = RecurrentBuilder(builder, tiled=builder.architecture != "qwen3next")
    ropes, is_recurrent = ordinary.partial_ropes(), _recurrent_layers(builder)
    mixture = None if builder.architecture == "qwen35" else Mixture(shared_expert=True, shared_gate=True)
    for i in builder.layers:
        yield Layer(
            recurrent.recurrence(i) if is_recurrent[i] else ordinary.attention(i, ropes[i], qk_norm=True, gate="in q"),
            builder.feed_forward(i, mixture, norm="post_attention_norm"),
        )


def _recurrent_layers(builder: SpecBuilder) -> list[bool]:
    keys = builder.keys
    if builder.reads_draft_blocks:
        return [False] * keys.blocks
    if "attention.recurrent_layers" in keys:
        return list(map(bool, keys.integers("attention.recurrent_layers", low=0, high=1)))
    interval = keys.integer("full_attention_interval", USUAL_INTERVAL)
    return [(i + 1) % interval != 0 for i in builder.layers]
