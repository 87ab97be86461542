"""The specs, run by the plain NumPy pass, against llama.cpp's recorded log-probabilities."""

import dataclasses

import numpy as np
import pytest

from pyllama.modelfile import open_model
from pyllama.models import describe
from pyllama.models.spec import (
    Activation,
    Attention,
    BlockIndexer,
    CompressedAttention,
    Compressor,
    FeedForward,
    Gating,
    Indexer,
    IndexKey,
    LatentAttention,
    Matrix,
    Mlp,
    ModelSpec,
    Recurrence,
    Rope,
    Router,
    Streams,
)
from tests.support.records import (
    EXACT_LARGEST,
    F16_MEAN,
    FOLDER,
    LONG_RECORDED,
    QUANTIZED,
    QUANTIZED_MEAN,
    RECORDED,
    TOKENS,
    checksum,
    differences,
    long_record_path,
    record_path,
)
from tests.support.reference import reference_logits
from tests.support.tiny_models import CASES, write_model


def logits(path):
    return reference_logits(describe(open_model(path)), TOKENS)


@pytest.mark.parametrize(("name", "weight_type"), RECORDED, ids=lambda value: getattr(value, "name", value))
def test_the_record_is_of_these_weights(tiny_file, name, weight_type):
    with np.load(record_path(name, weight_type)) as record:
        assert checksum(tiny_file(name, weight_type)) == record["checksum"], "run tools/record_fixtures.py again"


def test_no_record_is_left_over():
    assert set(FOLDER.iterdir()) == {
        *(record_path(*recorded) for recorded in RECORDED),
        *map(long_record_path, LONG_RECORDED),
    }


@pytest.mark.parametrize("name", CASES)
def test_f32(tiny_file, name):
    gaps = differences(logits(tiny_file(name)), name)
    assert gaps.mean() <= F16_MEAN if CASES[name].needs_flash_attention else gaps.max() <= EXACT_LARGEST


@pytest.mark.parametrize(("name", "weight_type"), QUANTIZED, ids=lambda value: getattr(value, "name", value))
def test_quantized(tiny_file, name, weight_type):
    assert differences(logits(tiny_file(name, weight_type)), name, weight_type).mean() <= QUANTIZED_MEAN


def test_shards(tmp_path):
    path = write_model("afmoe", tmp_path / "split.gguf", shard_tensors=30)
    assert len(open_model(path).paths) == 3
    assert differences(logits(path), "afmoe").max() <= EXACT_LARGEST


def changed(node, kind, field, change):
    """A copy of a spec with one field changed in every part of the given kind."""
    if isinstance(node, tuple):
        return tuple(changed(entry, kind, field, change) for entry in node)
    if not dataclasses.is_dataclass(node):
        return node
    values = {name: changed(value, kind, field, change) for name, value in vars(node).items()}
    if isinstance(node, kind):
        values[field] = change(node) if callable(change) else change
    return type(node)(**values)


def frequencies(base):
    return lambda rope: tuple(base ** -np.linspace(0, 1, len(rope.frequencies), endpoint=False))


def other_base_at(ratio):
    return lambda a: (
        dataclasses.replace(a.rope, frequencies=frequencies(5000.0)(a.rope)) if a.ratio == ratio else a.rope
    )


def without_bias(field):
    return lambda node: dataclasses.replace(getattr(node, field), bias=None)


def unclamped(field):
    return lambda node: getattr(node, field) and dataclasses.replace(getattr(node, field), clamp=0.0)


MISTAKES = {
    "epsilon": ("qwen2", ModelSpec, "epsilon", 1e-5),
    "afmoe's embedding scale": ("afmoe", ModelSpec, "embedding_scale", 1.0),
    "granite's embedding scale": ("granitemoe", ModelSpec, "embedding_scale", 1.0),
    "residual scale": ("granitemoe", ModelSpec, "residual_scale", 1.0),
    "logit scale": ("granitemoe", ModelSpec, "logit_divisor", 1.0),
    "score scale": ("granitemoe", Attention, "score_scale", lambda a: a.head_size**-0.5),
    "untied output": ("llama", ModelSpec, "output", lambda spec: spec.embedding),
    "window": ("step35", Attention, "window", 0),
    "window one longer": ("step35", Attention, "window", lambda a: a.window and a.window + 1),
    "window one shorter": ("afmoe", Attention, "window", lambda a: a.window and a.window - 1),
    "window on every layer": ("afmoe", Attention, "window", 16),
    "llama's ignored window": ("llama-biases", Attention, "window", 16),
    "q norm": ("qwen3", Attention, "q_norm", None),
    "k norm": ("qwen3", Attention, "k_norm", None),
    "head gate": ("step35", Attention, "gate", None),
    "element gate": ("afmoe", Attention, "gate", None),
    "norm after attention": ("afmoe", Attention, "post_norm", None),
    "norm after feed-forward": ("afmoe", FeedForward, "post_norm", None),
    "rope": ("granite", Attention, "rope", None),
    "rope on full layers": ("afmoe", Attention, "rope", lambda a: a.rope or Rope((1.0,), None, 1.0, False)),
    "adjacent pairs": ("llama", Rope, "adjacent", False),
    "halves": ("qwen2", Rope, "adjacent", True),
    "llama's rope factors": ("llama", Rope, "factors", None),
    "step35's rope factors": ("step35", Rope, "factors", None),
    "granite's rope factors": ("granite", Rope, "factors", None),
    "rope base": ("qwen3", Rope, "frequencies", frequencies(10000.0)),
    "rope base on window layers": ("step35", Rope, "frequencies", frequencies(50000.0)),
    "linear scaling": ("llama-moe", Rope, "frequencies", frequencies(50000.0)),
    "yarn frequencies": ("qwen3-yarn", Rope, "frequencies", frequencies(50000.0)),
    "yarn magnitude": ("qwen3-yarn", Rope, "magnitude", 1.0),
    "attention factor": ("llama-biases", Rope, "magnitude", 1.0),
    **{f"{part} bias": ("llama-biases", Attention, part, without_bias(part)) for part in ("q", "k", "v", "output")},
    **{f"{part} bias": ("llama-biases", Mlp, part, without_bias(part)) for part in ("gate", "up", "down")},
    "fused bias": ("qwen2-fused", Matrix, "bias", None),
    "fused attention": ("qwen2-fused", Matrix, "first_row", 0),
    "fused experts": ("step35-fused", Mlp, "up", lambda mlp: dataclasses.replace(mlp.up, first_row=0)),
    "routed clamp": ("step35", FeedForward, "routed", unclamped("routed")),
    "shared clamp": ("step35", FeedForward, "shared", unclamped("shared")),
    "step35's shared expert": ("step35", FeedForward, "shared", lambda f: None if f.router else f.shared),
    "afmoe's shared expert": ("afmoe", FeedForward, "shared", lambda f: None if f.router else f.shared),
    "granite's shared expert": ("granitemoe-shared", FeedForward, "shared", None),
    "selection bias": ("step35", Router, "selection_bias", None),
    "experts used": ("qwen3moe", Router, "used", 3),
    "sigmoid": ("afmoe", Router, "gating", Gating.SOFTMAX),
    "softmax": ("llama-moe", Router, "gating", Gating.SIGMOID),
    "normalized weights": ("qwen3moe", Router, "normalize", False),
    "raw weights": ("step35-softmax", Router, "normalize", True),
    "expert scale": ("afmoe", Router, "scale", 1.0),
    "YaRN in the score": ("deepseek2", LatentAttention, "score_scale", 48**-0.5),
    "YaRN's log multiplier": ("deepseek2", LatentAttention, "score_scale", (1 + 0.1 * np.log(8)) ** 2 * 48**-0.5),
    "latent YaRN frequencies": ("deepseek2", Rope, "frequencies", frequencies(50000.0)),
    "latent adjacent pairs": ("deepseek2", Rope, "adjacent", False),
    "compressed query's norm": ("deepseek2", LatentAttention, "q_norm", None),
    "latent's norm": ("deepseek2-lite", LatentAttention, "kv_norm", None),
    "attention temperature": ("mistral4", LatentAttention, "temperature", 0.0),
    "its length": ("mistral4", LatentAttention, "temperature_length", 16),
    "deepseek2's groups": ("deepseek2", Router, "groups_used", 4),
    "indexer": ("glm-dsa", LatentAttention, "chosen", 0),
    "one more position": ("glm-dsa", LatentAttention, "chosen", lambda a: a.chosen + 1),
    "indexer's bias": ("glm-dsa", IndexKey, "bias", None),
    "indexer's adjacent pairs": ("glm-dsa", Indexer, "rope", lambda i: dataclasses.replace(i.rope, adjacent=False)),
    "indexer's halves": ("deepseek32", Indexer, "rope", lambda i: dataclasses.replace(i.rope, adjacent=True)),
    "a choice used again": ("glm-dsa-shared", LatentAttention, "chosen", lambda a: a.chosen if a.indexer else 0),
    "compressed window": ("deepseek4", CompressedAttention, "window", 17),
    "compressed sinks": ("deepseek4", CompressedAttention, "sinks", None),
    "fine summaries": ("deepseek4", CompressedAttention, "compressor", None),
    "one more summary": ("deepseek4", CompressedAttention, "chosen", lambda a: a.chosen and a.chosen + 1),
    "compressor's bias": ("deepseek4", Compressor, "score_bias", None),
    "rope of layers without summaries": ("deepseek4", CompressedAttention, "rope", other_base_at(0)),
    "rope of layers with summaries": ("deepseek4", CompressedAttention, "rope", other_base_at(128)),
    "Sinkhorn's rounds": ("deepseek4", Streams, "sinkhorn_rounds", 1),
    "streams' epsilon": ("deepseek4", Streams, "epsilon", 0.0),
    "hashed experts": ("deepseek4", Router, "token_experts", None),
    "root of softplus": ("deepseek4", Router, "gating", Gating.SIGMOID),
    "early clamp": ("deepseek4", Mlp, "activation", Activation.SILU),
    "groups of experts": ("glm4moe-groups", Router, "groups_used", 4),
    "groups used": ("glm4moe-groups", Router, "groups_used", 3),
    "glm4moe's q norm": ("glm4moe", Attention, "q_norm", None),
    "glm4moe's partial rope": ("glm4moe", Rope, "frequencies", lambda rope: rope.frequencies * 2),
    "q norm over all heads": ("minimax-m2", Attention, "q_norm", None),
    "k norm over all heads": ("minimax-m2", Attention, "k_norm", None),
    "gpt-oss's sinks": ("gpt-oss", Attention, "sinks", None),
    "gpt-oss's window": ("gpt-oss", Attention, "window", lambda a: 16 - a.window),
    "gpt-oss's yarn magnitude": ("gpt-oss", Rope, "magnitude", 1.0),
    "gpt-oss's activation": ("gpt-oss", Mlp, "activation", Activation.EARLY_CLAMP_SILU),
    "gpt-oss's clamp": ("gpt-oss", Mlp, "clamp", 0.0),
    "router's bias": ("gpt-oss", Router, "weights", without_bias("weights")),
    **{f"experts' {part} bias": ("gpt-oss", Mlp, part, without_bias(part)) for part in ("gate", "up", "down")},
    "mimo2's sinks": ("mimo2", Attention, "sinks", None),
    "value scale": ("mimo2", Attention, "output_scale", 1.0),
    "minimax-m3's activation": ("minimax-m3-early", Mlp, "activation", Activation.EARLY_CLAMP_SILU),
    "its shared clamp": ("minimax-m3-early", FeedForward, "shared", unclamped("shared")),
    "its routed clamp": ("minimax-m3-early", FeedForward, "routed", unclamped("routed")),
    "choice of blocks": ("minimax-m3", Attention, "indexer", None),
    "one more block": ("minimax-m3", BlockIndexer, "blocks", 4),
    "newest blocks": ("minimax-m3", BlockIndexer, "newest", 2),
    "block indexer's q norm": ("minimax-m3", BlockIndexer, "q_norm", None),
    "block indexer's k norm": ("minimax-m3", BlockIndexer, "k_norm", None),
    "tiled value heads": ("qwen35moe", Recurrence, "tiled", False),
    "grouped value heads": ("qwen3next", Recurrence, "tiled", True),
    "decay of the state": ("qwen35moe", Recurrence, "decay_bias", lambda layer: layer.decay),
    "norm of a recurrent head": ("qwen35moe", Recurrence, "head_norm", None),
    "gate of the shared expert": ("qwen35moe", FeedForward, "shared_gate", None),
}


@pytest.mark.parametrize("option", MISTAKES)
def test_each_option_bites(tiny_file, option):
    """Even the looser tolerance that the engine gets for its f16 cache would show the mistake."""
    name, *mistake = MISTAKES[option]
    spec = changed(describe(open_model(tiny_file(name))), *mistake)
    assert differences(reference_logits(spec, TOKENS), name).mean() > 2 * F16_MEAN
