"""StepFun's Step 3.5: heads and RoPE that differ between full and window layers, gated heads, clamped MLPs.

The first conversions use other keys than mainline llama.cpp. Each setting takes the older key if the file has it.
"""

from collections.abc import Iterator
from dataclasses import replace

from pyllama.models.attention.ordinary import OrdinaryBuilder
from pyllama.models.rope import MAX_BASE, MIN_BASE, TRAINED_BASE, make_rope, read_base
from pyllama.models.spec import Layer, ModelSpec, Rope
from pyllama.models.spec_builder import Mixture, SpecBuilder, read_clamps

FULL_BIT, WINDOW_BIT = 1, 2  # in rope.scaling.apply_mask: the layers that use rope_freqs


def describe(builder: SpecBuilder) -> ModelSpec:
    return builder.model(layers(builder))


def layers(builder: SpecBuilder) -> Iterator[Layer]:
    ordinary = OrdinaryBuilder(builder)
    keys = builder.keys
    windows = ordinary.listed_windows()
    ropes = _ropes(builder, ordinary, [window > 0 for window in windows])
    mixture = Mixture.from_keys(keys, shared_expert=True)
    routed = read_clamps(keys, keys.first_of("swiglu_limits", "swiglu_clamp_exp"))
    shared = read_clamps(keys, keys.first_of("swiglu_limits_shared", "swiglu_clamp_shexp"))
    for i in builder.layers:
        yield Layer(
            ordinary.attention(i, ropes[i], window=windows[i], qk_norm=True, gate="head"),
            builder.feed_forward(i, mixture, shared_clamp=shared[i], routed_clamp=routed[i]),
        )


def _ropes(builder: SpecBuilder, ordinary: OrdinaryBuilder, slides: list[bool]) -> list[Rope]:
    keys = builder.keys
    if "rope.dimension_count_per_layer" in keys:
        sizes = ordinary.rope_size("rope.dimension_count_per_layer")
    else:
        window_sizes = ordinary.window_rope_size()
        sizes = [window_sizes[i] if slides[i] else size // 2 for i, size in enumerate(ordinary.rope_size(multiple=4))]
    if "rope.freq_base_per_layer" in keys:
        bases = keys.numbers("rope.freq_base_per_layer", low=MIN_BASE, high=MAX_BASE)
        if TRAINED_BASE in keys:  # a flag has set the base of the full layers
            bases = [base if sliding else read_base(keys) for base, sliding in zip(bases, slides, strict=True)]
    else:
        bases = [read_base(keys, "rope.freq_base_swa" if sliding else "rope.freq_base") for sliding in slides]
    mask = keys.integer("rope.scaling.apply_mask", FULL_BIT, low=0, high=FULL_BIT | WINDOW_BIT)
    builder.tensors.leading("rope_freqs", 1)  # not a surplus tensor even if no layer uses it

    def rope(size: int, base: float, sliding: bool) -> Rope:
        uses_factors = mask & (WINDOW_BIT if sliding else FULL_BIT)
        factors = builder.tensors.leading("rope_freqs", size // 2) if uses_factors else None
        scaling = replace(builder.scaling, factor=1.0) if sliding else builder.scaling
        return make_rope(size, base, scaling, factors, adjacent=False)

    return list(map(rope, sizes, bases, slides))
