import os
import shutil
import tracemalloc

import gguf
import numpy as np
import pytest

from pyllama.cli.convert import main
from pyllama.errors import ConfigError, ModelError
from pyllama.modelfile import open_model
from pyllama.modelfile.convert import checkpoint, convert
from pyllama.models import describe
from tests.support.checkpoints import EXPERTS, HEAD, D, F, make_weights, write_checkpoint
from tests.support.gguf_files import values_of

LAYER = "model.layers.1."


@pytest.fixture
def run(tmp_path):
    """Writes a checkpoint, converts it and opens the result."""

    def run(model_type="llama", quant="F16", **options):
        shutil.rmtree(tmp_path / "in", ignore_errors=True)
        convert(write_checkpoint(tmp_path / "in", model_type, **options), tmp_path / "out.gguf", quant, name="tiny")
        return open_model(tmp_path / "out.gguf")

    return run


def assert_holds(model, expected):
    for name, values in expected.items():
        np.testing.assert_array_equal(values_of(model.tensors[f"{name}.weight"]), values, err_msg=name)


@pytest.mark.parametrize(("dtype", "shards"), [("BF16", 1), ("F16", 3), ("F32", 2)])
def test_llama(run, monkeypatch, dtype, shards):
    monkeypatch.setattr(checkpoint, "PIECE_WEIGHTS", 7 * D)  # several pieces a tensor, the last one short
    model, weights = run(dtype=dtype, shards=shards), make_weights()
    sources = {
        "token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head",
        "blk.1.attn_norm": LAYER + "input_layernorm", "blk.1.ffn_norm": LAYER + "post_attention_layernorm",
        "blk.1.attn_v": LAYER + "self_attn.v_proj", "blk.1.attn_output": LAYER + "self_attn.o_proj",
        **{f"blk.1.ffn_{part}": f"{LAYER}mlp.{part}_proj" for part in ("gate", "up", "down")},
    }  # fmt: skip
    assert_holds(model, {name: weights[f"{source}.weight"] for name, source in sources.items()})
    assert len(gguf.GGUFReader(model.path).tensors) == len(weights)
    assert {key[6:]: value for key, value in model.metadata.items() if key.startswith("llama.")} == {
        "vocab_size": 12, "block_count": 2, "context_length": 256, "embedding_length": 64, "feed_forward_length": 96,
        "attention.head_count": 4, "attention.head_count_kv": 2, "attention.key_length": 8, "attention.value_length": 8,
        "attention.layer_norm_rms_epsilon": 2**-16, "rope.dimension_count": 8, "rope.freq_base": 5000,
    }  # fmt: skip


@pytest.mark.parametrize("part", ["q", "k"])
def test_rope_pairs_become_adjacent_in_weights_and_biases(run, part):
    weights, name = make_weights(), f"{LAYER}self_attn.{part}_proj"
    rows = len(weights[f"{name}.weight"])
    weights[f"{name}.bias"] = np.arange(rows, dtype=np.float32)
    model = run(weights=weights)
    order = [head + row for head in range(0, rows, HEAD) for row in (0, 4, 1, 5, 2, 6, 3, 7)]
    assert_holds(model, {f"blk.1.attn_{part}": weights[f"{name}.weight"][order]})
    assert values_of(model.tensors[f"blk.1.attn_{part}.bias"]).tolist() == order


def test_mixtral_experts_are_stacked(run):
    model, weights, moe = run("mixtral", shards=4), make_weights("mixtral"), LAYER + "block_sparse_moe."
    for part, source in {"gate": "w1", "up": "w3", "down": "w2"}.items():
        stack = [weights[f"{moe}experts.{expert}.{source}.weight"] for expert in range(EXPERTS)]
        assert_holds(model, {f"blk.1.ffn_{part}_exps": stack})
    assert_holds(model, {"blk.1.ffn_gate_inp": weights[moe + "gate.weight"]})
    assert (model.metadata["llama.expert_count"], model.metadata["llama.expert_used_count"]) == (EXPERTS, 2)


def test_granitemoe_is_unfused_and_keeps_its_scales(run):
    scales = {"attention_multiplier": 0.125, "embedding_multiplier": 12, "residual_multiplier": 0.25}
    model, weights = run("granitemoe", logits_scaling=6, **scales), make_weights("granitemoe")
    fused, down = (weights[f"{LAYER}block_sparse_moe.{name}_linear.weight"] for name in ("input", "output"))
    expected = {"gate": fused[:, :F], "up": fused[:, F:], "down": down}
    assert_holds(model, {f"blk.1.ffn_{part}_exps": values for part, values in expected.items()})
    keys = ("attention.scale", "embedding_scale", "residual_scale", "logit_scale")
    assert repr([model.metadata[f"granitemoe.{key}"] for key in keys]) == "[0.125, 12.0, 0.25, 6.0]"


@pytest.mark.parametrize(
    ("model_type", "name"),
    [("qwen2", "qwen2"), ("qwen3", "qwen3"), ("qwen3_moe", "qwen3moe"), ("granite", "granite"), ("afmoe", "afmoe")],
)
def test_a_sharded_checkpoint_becomes_a_model_that_loads(run, model_type, name):
    weights = make_weights(model_type, head=16)
    model = run(model_type, weights=weights, head_dim=16, shards=3)
    assert model.metadata["general.architecture"] == name
    assert len(describe(model).layers) == 2
    assert model.parameters == sum(values.size for values in weights.values())
    reordered = (values_of(model.tensors["blk.1.attn_q.weight"]) != weights[LAYER + "self_attn.q_proj.weight"]).any()
    assert reordered == (name == "granite")


def test_qwen2_keeps_its_biases(run):
    tensors, weights = run("qwen2").tensors, make_weights("qwen2")
    for part in "qkv":
        expected = weights[f"{LAYER}self_attn.{part}_proj.bias"]
        np.testing.assert_array_equal(values_of(tensors[f"blk.1.attn_{part}.bias"]), expected)


@pytest.mark.parametrize("count", [{}, {"num_experts": ..., "num_local_experts": EXPERTS}])
def test_qwen3_moe_with_either_name_for_its_expert_count(run, count):
    model, weights = run("qwen3_moe", **count), make_weights("qwen3_moe")
    for part in ("gate", "up", "down"):
        stack = [weights[f"{LAYER}mlp.experts.{expert}.{part}_proj.weight"] for expert in range(EXPERTS)]
        assert_holds(model, {f"blk.1.ffn_{part}_exps": stack})
    assert_holds(model, {f"blk.1.attn_{part}_norm": weights[f"{LAYER}self_attn.{part}_norm.weight"] for part in "qk"})
    assert model.metadata["qwen3moe.expert_count"] == EXPERTS


def test_afmoe(run):
    model, weights = run("afmoe"), make_weights("afmoe")
    sources = {
        "post_attention_norm": "post_attention_layernorm", "ffn_norm": "pre_mlp_layernorm",
        "post_ffw_norm": "post_mlp_layernorm", "attn_gate": "self_attn.gate_proj", "ffn_gate_inp": "mlp.router.gate",
        **{f"ffn_{part}_shexp": f"mlp.shared_experts.{part}_proj" for part in ("gate", "up", "down")},
    }  # fmt: skip
    assert_holds(model, {f"blk.1.{name}": weights[f"{LAYER}{source}.weight"] for name, source in sources.items()})
    assert_holds(model, {"blk.0.ffn_up": weights["model.layers.0.mlp.up_proj.weight"]})
    np.testing.assert_array_equal(
        values_of(model.tensors["blk.1.exp_probs_b.bias"]), weights[LAYER + "mlp.expert_bias"]
    )
    expected = {
        "expert_gating_func": 2, "expert_weights_norm": True, "expert_weights_scale": 2.5, "expert_shared_count": 2,
        "expert_feed_forward_length": 32, "leading_dense_block_count": 1, "attention.sliding_window": 16,
    }  # fmt: skip
    assert {key: model.metadata[f"afmoe.{key}"] for key in expected} == expected


@pytest.mark.parametrize(("quant", "step"), [("q8_0", 2 / 127), ("Q4_0", 2 / 8)])
def test_quantized_types(run, quant, step):
    model = run("mixtral", quant)
    names = ("token_embd", "output", "output_norm", "blk.0.ffn_gate_inp", "blk.0.ffn_up_exps")
    kind = quant.upper()
    assert [model.tensors[f"{name}.weight"].type.name for name in names] == [kind, "Q8_0", "F32", "F32", kind]
    error = values_of(model.tensors["token_embd.weight"]) - make_weights("mixtral")["model.embed_tokens.weight"]
    assert 0 < np.abs(error).max() <= step


def test_a_tied_embedding_is_treated_as_the_output(run):
    weights = make_weights()
    del weights["lm_head.weight"]
    model = run(quant="Q4_0", weights=weights, tie_word_embeddings=True)
    assert "output.weight" not in model.tensors
    assert model.tensors["token_embd.weight"].type.name == "Q8_0"
    with pytest.raises(ModelError, match=r"lacks the tensor 'lm_head.weight'"):
        run(weights=weights)


def test_rows_that_do_not_fill_blocks_stay_f16(run):
    tensors = run(quant="Q8_0", weights=make_weights(width=40), hidden_size=40).tensors
    assert (tensors["blk.0.ffn_up.weight"].type.name, tensors["blk.0.ffn_down.weight"].type.name) == ("F16", "Q8_0")


@pytest.mark.parametrize("field", ["rope_scaling", "rope_parameters"])
def test_llama3_rope_factors(run, field):
    rope = {"rope_type": "llama3", "factor": 8, "original_max_position_embeddings": 128, "rope_theta": 10000}
    model = run(**{field: rope | {"low_freq_factor": 1, "high_freq_factor": 4}})
    # The frequencies 1, 0.1, 0.01 and 0.001 turn 20.4, 2.037, 0.2 and 0.02 times in 128 positions.
    np.testing.assert_allclose(values_of(model.tensors["rope_freqs.weight"]), [1, 2.3391, 8, 8], rtol=1e-4)
    assert model.metadata["llama.rope.freq_base"] == 10000
    assert "llama.rope.scaling.type" not in model.metadata


def test_yarn_keys(run):
    metadata = run(rope_scaling={"type": "yarn", "factor": 4, "original_max_position_embeddings": 64}).metadata
    keys = ("type", "factor", "original_context_length")
    assert [metadata[f"llama.rope.scaling.{key}"] for key in keys] == ["yarn", 4, 64]


def test_memory_does_not_grow_with_a_tensor(tmp_path):
    weights = {
        name: np.ones([1 << 17 if size == F else size for size in w.shape], np.float32) if "mlp" in name else w
        for name, w in make_weights().items()
        if LAYER not in name
    }
    folder = write_checkpoint(tmp_path / "in", weights=weights, intermediate_size=1 << 17, num_hidden_layers=1)
    tracemalloc.start()
    try:
        convert(folder, tmp_path / "out.gguf", "Q8_0", name="wide")
        assert tracemalloc.get_traced_memory()[1] < weights["model.layers.0.mlp.up_proj.weight"].nbytes / 2
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"model_type": "gpt2"}, "type 'gpt2', and only llama, .* can be converted"),
        ({"hidden_act": "gelu"}, "activation 'gelu'"),
        ({"quantization_config": {"bits": 4}}, "quantized already"),
        ({"rope_scaling": {"type": "longrope"}}, "'longrope'"),
        ({"rope_scaling": {"type": "yarn", "beta_fast": 16}}, "YaRN"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"num_attention_heads": 0}, "num_attention_heads"),
        ({"model_type": "mixtral", "num_local_experts": None}, "lacks num_local_experts"),
        ({"model_type": "qwen2", "use_sliding_window": True}, "use_sliding_window"),
        ({"model_type": "qwen3_moe", "norm_topk_prob": ...}, "norm_topk_prob off"),
        ({"model_type": "qwen3_moe", "mlp_only_layers": [0]}, "layers without experts"),
        ({"model_type": "qwen3_moe", "moe_intermediate_size": ...}, "lacks moe_intermediate_size"),
        ({"model_type": "afmoe", "mup_enabled": False}, "mup_enabled off"),
        ({"model_type": "afmoe", "score_func": "softmax"}, "score_func 'softmax'"),
        ({"model_type": "afmoe", "n_group": 2}, "groups of experts"),
        ({"model_type": "afmoe", "num_shared_experts": 0}, "no shared expert"),
        ({"model_type": "afmoe", "global_attn_every_n_layers": 2}, "every fourth layer"),
        ({"model_type": "afmoe", "layer_types": ["full_attention", "sliding_attention"]}, "every fourth layer"),
        ({"model_type": "afmoe", "num_dense_layers": 2}, "lacks the tensor 'model.layers.1.mlp.gate_proj"),
        ({"num_hidden_layers": 3}, "lacks the tensor 'model.layers.2"),
        ({"num_hidden_layers": 1}, "has the tensor 'model.layers.1"),
        ({"intermediate_size": 128}, r"shape \(96, 64\), but config.json implies \(128, 64\)"),
        ({"dtype": "I32"}, "as 'I32'"),
        ({"weights": make_weights() | {"model.norm.weight": np.full(D, np.nan, np.float32)}}, "nan in output_norm"),
        ({"weights": make_weights() | {"lm_head.weight": np.full((12, D), 1e6, np.float32)}}, "F16 cannot hold"),
    ],
)
def test_what_cannot_be_converted_is_named_and_leaves_nothing(run, tmp_path, options, cause):
    with pytest.raises(ModelError, match=cause):
        run(**options)
    assert os.listdir(tmp_path) == ["in"]


@pytest.mark.parametrize(
    ("file", "change", "cause"),
    [
        ("config.json", None, "is missing"),
        ("config.json", lambda data: data[:-9], "invalid JSON"),
        ("config.json", lambda data: b"[" * 100_000, "invalid JSON"),
        ("config.json", lambda data: b"[]", "Expected `object`"),
        ("tokenizer.json", None, "has neither"),
        ("tokenizer.json", lambda data: b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        ("model-00002-of-00002.safetensors", None, "which is missing"),
        ("model-00002-of-00002.safetensors", lambda data: b"", "cut short"),
        ("model-00002-of-00002.safetensors", lambda data: data[:50], "cut short"),
        ("model-00002-of-00002.safetensors", lambda data: data[:-1], "cut short"),
        ("model-00002-of-00002.safetensors", lambda data: b"<!DOCTYPE html>", "not a safetensors file"),
        ("model-00002-of-00002.safetensors", lambda data: b"version https://git-lfs.github.com", "git lfs pull"),
        ("model-00002-of-00002.safetensors", lambda data: data.replace(b"[64]", b"[65]"), "does not fit its shape"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, file, change, cause):
    path = write_checkpoint(tmp_path / "in", shards=2) / file
    if change:
        path.write_bytes(change(path.read_bytes()))
    else:
        path.unlink()
    with pytest.raises(ModelError, match=cause) as caught:
        convert(path.parent, tmp_path / "out.gguf", name="tiny")
    assert file in str(caught.value)


def test_files_saved_on_windows_give_the_same_model(tmp_path):
    folder = write_checkpoint(tmp_path / "in", shards=2)
    (folder / "chat_template.jinja").write_text("one\ntwo")
    convert(folder, tmp_path / "clean.gguf", name="tiny")
    for path in (*folder.glob("*.json"), folder / "chat_template.jinja"):
        path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    convert(folder, tmp_path / "windows.gguf", name="tiny")
    assert (tmp_path / "windows.gguf").read_bytes() == (tmp_path / "clean.gguf").read_bytes()


def test_the_command_names_its_output_and_replaces_only_when_forced(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_checkpoint(tmp_path / "mon modèle")
    assert main(["mon modèle/"]) == 0
    assert capsys.readouterr().out == "mon modèle-Q8_0.gguf\n"
    again = ["mon modèle", "--outtype", "f16", "-o", "mon modèle-Q8_0.gguf"]
    with pytest.raises(ConfigError, match="--force"):
        main(again)
    assert open_model("mon modèle-Q8_0.gguf").tensors["output.weight"].type.name == "Q8_0"
    assert main([*again, "--force"]) == 0
    assert open_model("mon modèle-Q8_0.gguf").tensors["output.weight"].type.name == "F16"


@pytest.mark.parametrize(
    ("argv", "cause"),
    [
        (["in", "--outtype", "Q4_K_M"], "choose one of F16, Q8_0, Q4_0"),
        (["in", "-o", "absent/out.gguf"], "the folder absent does not exist"),
        (["in", "-o", "absent/"], "the folder absent does not exist"),
        (["in", "-o", "pipe", "--force"], "not a regular file"),
        (["in/model.safetensors"], "is not a folder"),
    ],
)
def test_the_command_refuses(tmp_path, monkeypatch, argv, cause):
    monkeypatch.chdir(tmp_path)
    write_checkpoint(tmp_path / "in")
    os.mkfifo("pipe")
    with pytest.raises((ConfigError, ModelError), match=cause):
        main(argv)
