"""Qwen2, and Qwen3 with or without experts."""

from pyllama.models.decoder import Decoder, Mixture
from pyllama.models.spec import Layer, ModelSpec


def describe_qwen2(decoder: Decoder) -> ModelSpec:
    rope = decoder.whole_head_rope(adjacent=False, factors=False)
    return decoder.model(Layer(decoder.attention(i, rope), decoder.feed_forward(i, None)) for i in decoder.layers)


def describe_qwen3(decoder: Decoder) -> ModelSpec:
    rope = decoder.whole_head_rope(adjacent=False, factors=False)
    return decoder.model(
        Layer(decoder.attention(i, rope, qk_norm=True), decoder.feed_forward(i, Mixture())) for i in decoder.layers
    )
