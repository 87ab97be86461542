"""Arcee's Trinity: gated attention, norms on both sides of each half, and full layers without positions."""

import math

from pyllama.models.decoder import Decoder, Mixture
from pyllama.models.rope import make_rope, read_base
from pyllama.models.spec import Layer, ModelSpec

PERIOD = 4  # every fourth layer is a full one
PATTERN = "attention.sliding_window_pattern"


def describe(decoder: Decoder) -> ModelSpec:
    keys = decoder.keys
    windows = _windows(decoder)
    sizes = decoder.rope_size()
    base = read_base(keys)
    window_base = read_base(keys, "rope.freq_base_swa", base)
    mixture = Mixture.from_keys(keys, shared_expert=keys.integer("expert_shared_count", 1, low=0) > 0)

    def layer(i: int) -> Layer:
        rope = None
        if (i + 1) % PERIOD:  # whatever the pattern of windows, as in llama.cpp
            rope = make_rope(sizes[i], window_base if windows[i] else base, decoder.scaling, None, adjacent=False)
        return Layer(
            decoder.attention(i, rope, window=windows[i], qk_norm=True, gate="element", post_norm=True),
            decoder.feed_forward(i, mixture, post_norm=True),
        )

    return decoder.model(map(layer, decoder.layers), embedding_scale=math.sqrt(decoder.width))


def _windows(decoder: Decoder) -> list[int]:
    keys = decoder.keys
    window = keys.integer("attention.sliding_window", 0, low=0)
    if keys.is_array(PATTERN):
        return [window if slides else 0 for slides in keys.integers(PATTERN, low=0)]
    period = keys.integer(PATTERN, PERIOD)
    return [window if (i + 1) % period else 0 for i in decoder.layers]
