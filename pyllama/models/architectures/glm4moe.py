"""Z.ai's GLM-4.5 to 4.7: RoPE on a part of each head, biases on Q, K and V, and perhaps norms on Q and K."""

from collections.abc import Iterator

from pyllama.models.attention.ordinary import OrdinaryBuilder
from pyllama.models.spec import Layer, ModelSpec
from pyllama.models.spec_builder import Mixture, SpecBuilder


def describe(builder: SpecBuilder) -> ModelSpec:
    return builder.model(layers(builder))


def layers(builder: SpecBuilder) -> Iterator[Layer]:
    ordinary = OrdinaryBuilder(builder)
    keys = builder.keys
    qk_norm = f"blk.{builder.layers[0]}.attn_q_norm" in builder.tensors  # GLM-4.5-Air has none
    mixture = Mixture.from_keys(keys, shared_expert=keys.integer("expert_shared_count", 1, low=0) > 0)
    ropes = ordinary.partial_ropes()
    for i in builder.layers:
        yield Layer(
            ordinary.attention(i, ropes[i], qk_norm=qk_norm),
            builder.feed_forward(i, mixture, norm="post_attention_norm"),
        )
