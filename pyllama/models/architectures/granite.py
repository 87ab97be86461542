"""Granite, with or without experts: Llama with four scales and perhaps a shared expert."""

from pyllama.models.decoder import Decoder, Mixture
from pyllama.models.spec import Layer, ModelSpec


def describe(decoder: Decoder) -> ModelSpec:
    keys = decoder.keys
    rope = decoder.whole_head_rope(adjacent=True, factors=True)
    rotates = keys.flag("rope.scaling.finetuned", True)  # the converter borrows this key to switch RoPE off
    score_scale = keys.scale("attention.scale", decoder.head_size**-0.5)
    shared = any(keys.integers("expert_shared_feed_forward_length", 0, low=0))
    mixture = Mixture(shared_expert=shared or "blk.0.ffn_down_shexp" in decoder.tensors)

    def layer(i: int) -> Layer:
        attention = decoder.attention(i, rope if rotates else None, score_scale=score_scale)
        return Layer(attention, decoder.feed_forward(i, mixture))

    return decoder.model(
        map(layer, decoder.layers),
        embedding_scale=keys.scale("embedding_scale", 1.0),
        residual_scale=keys.scale("residual_scale", 1.0),
        logit_divisor=keys.scale("logit_scale"),
    )
