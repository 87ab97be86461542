"""DeepSeek V2 to V3.2, and Kimi K2, Mistral's large models and GLM-5 in their mould: latent attention."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from pyllama.models.attention.latent import LatentBuilder
from pyllama.models.rope import TRAINED_CONTEXT
from pyllama.models.spec import Gating, LatentAttention, Layer, ModelSpec
from pyllama.models.spec_builder import Mixture, SpecBuilder

GLM_VOCABULARY = 154880  # early files of GLM-4.7-Flash do not say that they route by sigmoid, and are known by this

INDEXER_TYPES = "attention.indexer.types"
# Files of GLM-5.2 may lack that key, and are known by their context. Layers 0, 1, 2, 6, 10, ... choose there.
GLM_5_2_CONTEXT = 1 << 20
GLM_5_2_START, GLM_5_2_PERIOD = 2, 4


def describe_deepseek2(builder: SpecBuilder) -> ModelSpec:
    return builder.model(deepseek2_layers(builder))


def deepseek2_layers(builder: SpecBuilder) -> Iterator[Layer]:
    gating = Gating.SIGMOID if builder.vocabulary == GLM_VOCABULARY else Gating.SOFTMAX
    return _layers(builder, LatentBuilder(builder, any_log_multiplier=True).attention, gating)


def describe_mistral4(builder: SpecBuilder) -> ModelSpec:
    return _model(builder, LatentBuilder(builder).attention, Gating.SOFTMAX)


def describe_deepseek32(builder: SpecBuilder) -> ModelSpec:
    latent = LatentBuilder(builder)
    return _model(builder, lambda i: latent.sparse_attention(i, chooses=True, adjacent=False), Gating.SIGMOID)


def describe_glm_dsa(builder: SpecBuilder) -> ModelSpec:
    keys, latent = builder.keys, LatentBuilder(builder)
    if INDEXER_TYPES in keys:
        chooses = list(map(bool, keys.leading_integers(INDEXER_TYPES, low=0, high=1)))
        if not chooses[0]:
            raise keys.wrong(INDEXER_TYPES, chooses, "a first layer with an indexer")
    else:
        context = keys.integer(keys.first_of(TRAINED_CONTEXT, "context_length"))
        period = GLM_5_2_PERIOD if context >= GLM_5_2_CONTEXT else 1
        chooses = [i < GLM_5_2_START or (i - GLM_5_2_START) % period == 0 for i in builder.layers]
    return _model(builder, lambda i: latent.sparse_attention(i, chooses=chooses[i], adjacent=True), Gating.SIGMOID)


def _model(builder: SpecBuilder, attention: Callable[[int], LatentAttention], default_gating: Gating) -> ModelSpec:
    return builder.model(_layers(builder, attention, default_gating))


def _layers(
    builder: SpecBuilder, attention: Callable[[int], LatentAttention], default_gating: Gating
) -> Iterator[Layer]:
    shared_expert = builder.keys.integer("expert_shared_count", 1, low=0) > 0
    mixture = Mixture.from_keys(builder.keys, shared_expert=shared_expert, default_gating=default_gating)
    biased = any(builder.tensors.has_bias(f"blk.{i}.exp_probs_b") for i in builder.layers)
    mixture = replace(mixture, selection_bias=biased)
    return (Layer(attention(i), builder.feed_forward(i, mixture)) for i in builder.layers)
