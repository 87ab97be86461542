"""What headers mean where no record of llama.cpp's can show it, and how bad ones are refused."""

import dataclasses
import math

import pytest

from pyllama.errors import ModelError
from pyllama.modelfile import open_model
from pyllama.models import describe
from pyllama.models.architectures import ARCHITECTURES
from pyllama.text import Tokenizer
from tests.support.tiny_case import CONTEXT, WIDTH, WINDOW
from tests.support.tiny_models import CASES, VOCABULARY


def edited(file, keys=(), shapes=()):
    """A file's header with some keys and tensor shapes set, or removed by None."""
    prefix = file.metadata["general.architecture"] + "."
    metadata = file.metadata | {
        key if key.startswith(("general.", "tokenizer.")) else prefix + key: value for key, value in dict(keys).items()
    }
    some_tensor = next(iter(file.tensors.values()))
    tensors = file.tensors | {
        name: shape and dataclasses.replace(some_tensor, name=name, shape=shape) for name, shape in dict(shapes).items()
    }
    return dataclasses.replace(
        file,
        metadata={key: value for key, value in metadata.items() if value is not None},
        tensors={name: tensor for name, tensor in tensors.items() if tensor},
    )


@pytest.fixture
def header(tiny_file):
    return lambda name, keys=(), shapes=(): edited(open_model(tiny_file(name)), keys, shapes)


def refusal(file):
    with pytest.raises(ModelError) as caught:
        describe(file)
    message = str(caught.value)
    assert message.startswith(f"{file.path}: ")
    assert message.endswith(("; download or convert the model again", "; choose another model"))
    assert message.isprintable() and len(message.replace(", ".join(ARCHITECTURES), "")) < len(str(file.path)) + 300
    return message


def test_every_architecture_has_a_case():
    assert {case.architecture for case in CASES.values()} == set(ARCHITECTURES)


def test_step35(header):
    spec = describe(header("step35"))
    assert (spec.architecture, spec.width, spec.vocabulary, spec.trained_context) == (
        "step35",
        WIDTH,
        VOCABULARY,
        CONTEXT,
    )
    assert [layer.attention.heads for layer in spec.layers] == [4, 6, 6, 6, 4]
    assert [layer.attention.window for layer in spec.layers] == [0, WINDOW, WINDOW, WINDOW, 0]
    assert [len(layer.attention.rope.frequencies) for layer in spec.layers] == [16, 32, 32, 32, 16]
    assert [bool(layer.feed_forward.router) for layer in spec.layers] == [False, False, True, True, True]


def test_tied_output(header):
    spec = describe(header("granitemoe"))
    assert spec.output == spec.embedding


def test_no_weight_is_read(tmp_path, header):
    file = header("afmoe")
    gone = {name: dataclasses.replace(tensor, path=tmp_path / "gone") for name, tensor in file.tensors.items()}
    assert len(describe(dataclasses.replace(file, tensors=gone)).layers) == 5


def test_the_older_step35_keys_win_one_by_one(header):
    older = {"swiglu_limits": 7.0, "rope.freq_base_per_layer": [100.0] * 5}
    layer = describe(header("step35", older)).layers[3]
    assert (layer.feed_forward.routed.clamp, layer.feed_forward.shared.clamp) == (7.0, 0.5)
    assert layer.attention.rope.frequencies[16] == pytest.approx(0.1)


@pytest.mark.parametrize(("mask", "sizes"), [(0, [0, 0]), (1, [16, 0]), (2, [0, 32]), (3, [16, 32])])
def test_the_layers_that_use_rope_factors(header, mask, sizes):
    full, sliding = describe(header("step35-old", {"rope.scaling.apply_mask": mask})).layers[:2]
    factors = [layer.attention.rope.factors for layer in (full, sliding)]
    assert [vector.size if vector else 0 for vector in factors] == sizes


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("step35", {"expert_weights_norm": 1, "expert_gating_func": 0, "expert_group_count": 1}),
        ("step35", {"feed_forward_length": None, "expert_feed_forward_length": None}),
        ("step35", {"expert_shared_feed_forward_length": None, "attention.head_count_kv": [2] * 5}),
        ("step35-softmax", {"swiglu_clamp_exp": 1e-7, "rope.freq_base_swa": 10000}),
        ("llama", {"rope.scaling.type": "none", "rope.scaling.factor": 8.0, "rope.dimension_count": 64}),
        ("llama", {"rope.scaling.factor": 0.0, "nextn_predict_layers": 0, "expert_count": 0, "a_new_key": "x"}),
        ("llama", {"attention.causal": True, "embedding_length_out": 256, "rope.dimension_count_swa": 16}),
        ("afmoe", {"attention.key_length_swa": 32, "attention.value_length_swa": 32, "rope.dimension_count_swa": 32}),
        ("granitemoe-shared", {"expert_shared_feed_forward_length": None}),
        ("granitemoe", {"expert_shared_feed_forward_length": 0, "rope.scaling.finetuned": True}),
    ],
)
def test_other_spellings_of_the_same_model(header, name, keys):
    assert describe(header(name, keys)) == describe(header(name))


def test_a_padding_id_outside_the_vocabulary_is_ignored_as_in_llama_cpp(header):
    tokenizer = Tokenizer(header("llama", {"tokenizer.ggml.padding_token_id": 2**32 - 1}).metadata)
    assert tokenizer.encode("the rain") == Tokenizer(header("llama").metadata).encode("the rain")


def test_draft_blocks_may_be_missing(header):
    file = header("step35-draft")
    drafts = [name for name in file.tensors if name.startswith("blk.5.")]
    assert describe(edited(file, shapes=dict.fromkeys(drafts))) == describe(file)


def test_a_file_of_draft_blocks_only(header):
    file = header("step35-draft")
    trunk = [name for name in file.tensors if name.startswith("blk.") and not name.startswith("blk.5.")]
    assert "only the draft blocks" in refusal(edited(file, shapes=dict.fromkeys(trunk)))


@pytest.mark.parametrize(
    ("name", "keys", "cause"),
    [
        ("llama", {"general.architecture": "mamba"}, "is 'mamba', and pyllama runs afmoe, "),
        ("llama", {"general.architecture": "\x1b[2J\n" * 1000}, "its architecture is"),
        ("llama", {"general.architecture": None}, "general.architecture is missing"),
        ("llama", {"general.architecture": ["llama"]}, "is no string"),
        ("llama", {"tokenizer.ggml.tokens": None}, "tokenizer.ggml.tokens is missing"),
        ("llama", {"tokenizer.ggml.tokens": ["a"]}, "(387, 256) where (1, 256) is expected"),
        ("llama", {"block_count": None}, "llama.block_count is missing"),
        ("llama", {"block_count": 2**40}, "from 1 to 1024"),
        ("llama", {"block_count": 2}, "'blk.2.attn_norm.weight' (and 8 more) has no use"),
        ("llama", {"block_count": 4}, "blk.3.attn_q.weight is missing"),
        ("llama", {"nextn_predict_layers": 3}, "only the draft blocks"),
        ("llama", {"embedding_length": 256.0}, "holds 256.0 where an integer"),
        ("llama", {"attention.head_count": 0}, "llama.attention.head_count holds 0"),
        ("llama", {"attention.head_count": 6}, "attention.key_length is missing"),
        ("llama", {"attention.head_count_kv": 3}, "4 heads, which its 3 KV heads do not divide"),
        ("llama", {"attention.key_length": 72}, "head size is 72"),
        ("llama", {"attention.key_length": 512}, "head size is 512"),
        ("llama", {"attention.value_length": 40}, "value size is 40"),
        ("llama", {"attention.layer_norm_rms_epsilon": None}, "epsilon is missing"),
        ("llama", {"attention.layer_norm_rms_epsilon": 0.0}, "epsilon holds 0.0"),
        ("llama", {"feed_forward_length": 320}, "where (320, 256) is expected"),
        ("llama", {"rope.dimension_count": 32}, "the head size, 64,"),
        ("llama", {"rope.scaling.type": "longrope"}, "'longrope'"),
        ("qwen3-yarn", {"rope.freq_base": 1.0}, "rope.freq_base holds 1.0"),
        ("qwen3-yarn", {"rope.scaling.factor": 0.5}, "at least 1"),
        ("qwen3moe", {"expert_count": None}, "expert_count is missing"),
        ("qwen3moe", {"expert_used_count": 17}, "from 1 to 16"),
        ("qwen3moe", {"expert_count": 4097}, "4 of 4097 experts"),
        ("qwen3moe", {"expert_count": 128, "expert_used_count": 65}, "65 of 128 experts"),
        ("qwen2", {"attention.causal": False}, "attention.causal is false"),
        ("qwen3", {"embedding_length_out": 128}, "embedding_length_out is 128"),
        ("llama", {"rope.scaling.attn_factor": 0.0}, "attn_factor holds 0.0"),
        ("afmoe", {"attention.key_length_swa": 64}, "key_length_swa is 64"),
        ("step35", {"attention.value_length_swa": 32}, "value_length_swa is 32"),
        ("granite", {"logit_scale": None}, "granite.logit_scale is missing"),
        ("granite", {"logit_scale": 0.0}, "logit_scale holds 0.0"),
        ("afmoe", {"expert_group_count": 2}, "expert_group_used_count is missing"),
        ("glm4moe-groups", {"expert_group_count": 5}, "a divisor of 12 that leaves 2 in a group"),
        ("glm4moe-groups", {"expert_group_count": 12}, "a divisor of 12 that leaves 2 in a group"),
        ("glm4moe-groups", {"expert_group_used_count": 1, "expert_used_count": 4}, "from 2 to 4"),
        ("deepseek2", {"attention.kv_lora_rank": 100}, "kv_lora_rank is 100, but pyllama needs a multiple of 32"),
        ("deepseek2", {"rope.scaling.type": "linear"}, "allows only YaRN"),
        ("deepseek2", {"rope.scaling.attn_factor": 1.5}, "attn_factor is 1.5"),
        ("deepseek2", {"rope.scaling.yarn_log_multiplier": None}, "YaRN without"),
        ("mistral4", {"rope.scaling.yarn_log_multiplier": 0.0707}, "needs 0.1"),
        ("mistral4", {"attention.temperature_length": None}, "temperature_length is missing"),
        ("glm-dsa", {"attention.indexer.top_k": 1 << 20}, "from 1 to 65536"),
        ("glm-dsa", {"attention.indexer.types": [False, True, True]}, "a first layer with an indexer"),
        ("glm-dsa", {"attention.indexer.types": [True, True]}, "each of the 3 layers"),
        ("minimax-m3", {"attention.indexer.head_count": 4}, "the number of KV heads, 2,"),
        ("minimax-m3", {"attention.indexer.key_length": 40}, "a multiple of 16 and of 2"),
        ("minimax-m3", {"attention.indexer.block_size": 48}, "a power of two from 16 to 256"),
        ("minimax-m3", {"attention.indexer.local_blocks": 3}, "from 1 to 2"),
        ("minimax-m3", {"attention.indexer.top_k": None}, "top_k is missing"),
        ("deepseek4", {"attention.compress_ratios": [0, 4, 8, 4]}, "0, 4 or 128 for each layer"),
        ("deepseek4", {"attention.compress_ratios": [0, 4, 128]}, "each of the 4 layers"),
        ("deepseek4", {"attention.output_group_count": 4}, "a divisor of 6"),
        ("deepseek4", {"hyper_connection.count": 9}, "from 1 to 8"),
        ("deepseek4", {"embedding_length": 288}, "a multiple of 64"),
        ("deepseek4", {"hash_layer_count": 1}, "blk.1.exp_probs_b.bias is missing"),
        ("qwen35", {"rope.dimension_sections": [16, 8, 8, 0]}, "needs [11, 11, 10, 0]"),
        ("qwen35", {"ssm.state_size": 48}, "a power of two from 16 to 256"),
        ("qwen35", {"ssm.time_step_rank": 5}, "a multiple of 2"),
        ("qwen35", {"ssm.inner_size": 256}, "where 192 is expected"),
        ("qwen35", {"ssm.conv_kernel": None}, "conv_kernel is missing"),
        ("qwen35", {"attention.value_length": 64}, "the head size, 96,"),
        ("afmoe", {"expert_gating_func": 3}, "expert_gating_func holds 3"),
        ("afmoe", {"expert_shared_count": 0}, "ffn_gate_shexp.weight' (and 8 more) has no use"),
        ("afmoe", {"rope.dimension_count": 15}, "a multiple of 2"),
        ("step35", {"rope.dimension_count": 128}, "from 1 to 64"),
        ("step35", {"attention.head_count": [4, 6]}, "each of the 5 blocks"),
        ("step35", {"attention.sliding_window": None}, "sliding_window is missing"),
        ("step35", {"attention.sliding_window": [16, 16, 32, 16, 16]}, "where an integer"),
        ("step35", {"attention.sliding_window_pattern": None}, "pattern is missing"),
    ],
)
def test_bad_keys(header, name, keys, cause):
    assert cause in refusal(header(name, keys))


@pytest.mark.parametrize("name", CASES)
def test_no_key_takes_an_absurd_value(header, name):
    file = header(name)
    keys = {key: value for key, value in CASES[name].keys.items() if value is not None}
    if not keys.pop("leading_dense_block_count", None) and "expert_count" in keys:
        keys.pop("feed_forward_length", None)  # unused, as no layer is dense
    if name == "step35-old":
        del keys["rope.freq_base"]  # overridden
    if "attention.recurrent_layers" in keys:
        del keys["full_attention_interval"]  # likewise
    if name.startswith("llama"):
        keys.pop("attention.sliding_window", None)
    if "latent" in CASES[name].features:  # it reads none of these
        del keys["attention.head_count_kv"]
        if "attention.key_length_mla" in keys:
            del keys["attention.key_length"], keys["attention.value_length"]
    if "compressed" in CASES[name].features:  # likewise
        del keys["attention.head_count_kv"], keys["attention.value_length"], keys["expert_shared_count"]
    for key, good in keys.items():
        for bad in (-1, 2**63, math.nan, math.inf, "7", [], [[1]] * 5):
            value = [bad] * len(good) if isinstance(good, list) else bad
            assert key in refusal(edited(file, {key: value}))


@pytest.mark.parametrize(
    ("name", "shapes", "cause"),
    [
        ("llama", {"rope_freqs.weight": (16,)}, "(16,) where (32,) is expected"),
        ("llama", {"blk.0.attn_q.scale": (1,)}, "'blk.0.attn_q.scale' has no use"),
        ("llama", {"x\n" * 500: (1,)}, "has no use"),
        ("llama", {"token_embd.bias": (VOCABULARY,)}, "has no use"),
        ("llama-moe", {"blk.0.ffn_up_exps.bias": (64,)}, "(64,) where (8, 64) is expected"),
        ("llama-moe", {"blk.0.ffn_down_exps.weight": None, "blk.0.ffn_down.0.weight": (256, 64)}, "is missing"),
        ("qwen2", {"rope_freqs.weight": (16,)}, "has no use"),
        ("qwen2-fused", {"blk.0.attn_q.bias": (256,)}, "has no use"),
        ("step35-fused", {"blk.0.attn_q.weight": (256, 256)}, "has no use"),
        ("step35-draft", {"blk.6.attn_norm.weight": (256,)}, "has no use"),
    ],
)
def test_bad_tensors(header, name, shapes, cause):
    assert cause in refusal(header(name, shapes=shapes))


@pytest.mark.parametrize(
    "name", ["step35", "afmoe", "llama-biases", "qwen2-fused", "qwen3moe", "granitemoe-shared", "qwen35moe"]
)
def test_each_tensor_is_checked(header, name):
    file = header(name)
    for tensor, info in file.tensors.items():
        for shape in ((2, *info.shape), (info.shape[0] // 4, *info.shape[1:])):
            assert f"{tensor} has the shape" in refusal(edited(file, shapes={tensor: shape}))
        optional = tensor in ("output.weight", "rope_freqs.weight") or (tensor.endswith("bias") and "exp" not in tensor)
        if not optional and "attn_qkv" not in tensor:
            assert f"{tensor} is missing" in refusal(edited(file, shapes={tensor: None}))
