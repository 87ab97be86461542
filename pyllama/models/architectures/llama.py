"""Llama and its many relatives (Mistral, SmolLM), and Mixtral with experts."""

from pyllama.models.decoder import Decoder, Mixture
from pyllama.models.spec import Layer, ModelSpec


def describe(decoder: Decoder) -> ModelSpec:
    rope = decoder.whole_head_rope(adjacent=True, factors=True)
    return decoder.model(Layer(decoder.attention(i, rope), decoder.feed_forward(i, Mixture())) for i in decoder.layers)
