"""Seeded tiny GGUF models with random weights, in which every option of every architecture changes the result.

After changing a case or the weights, record llama.cpp's values again with tools/record_fixtures.py.
"""

import itertools
import math
import zlib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType
from numpy.typing import NDArray

from pyllama.modelfile.weight_types import WeightType, storage
from tests.support.compressed_cases import COMPRESSED_CASES, add_compressed_attention, add_connections_and_hashes
from tests.support.hybrid_cases import HYBRID_CASES, add_recurrence, is_recurrent
from tests.support.latent_cases import LATENT_CASES, add_latent_attention
from tests.support.ordinary_cases import ORDINARY_CASES
from tests.support.tiny_case import BASE, QKV, WINDOW, Case, head_keys

F32, Q8_0, Q4_0 = GGMLQuantizationType.F32, GGMLQuantizationType.Q8_0, GGMLQuantizationType.Q4_0

VOCABULARY = 387  # no multiple of a panel's rows
CONTROL_TOKENS = ("<|begin_of_text|>", "<|im_start|>", "<|im_end|>")  # byte b is token 3 + b; pairs of letters follow
BOS, EOS = 0, 2
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
LOGIT_SPREAD = 2.5

Weights = dict[str, NDArray[Any]]


# fmt: off
_EXPERTS = {"expert_count": 8, "expert_used_count": 2, "feed_forward_length": 64}
_SIGMOID_EXPERTS = {
    "block_count": 5, "leading_dense_block_count": 2, "attention.sliding_window": WINDOW,
    "expert_count": 10, "expert_used_count": 3, "expert_feed_forward_length": 64,
    "expert_gating_func": 2, "expert_weights_norm": True, "expert_weights_scale": 2.5,
}

_STEP35 = BASE.but(_SIGMOID_EXPERTS | head_keys([4, 6, 6, 6, 4], 2, 64) | {
    "attention.sliding_window_pattern": [False, True, True, True, False], "rope.freq_base_swa": 500.0,
    "expert_shared_feed_forward_length": 96,
    "swiglu_clamp_exp": [0.0, 0.0, 0.75, 0.0, 1.25], "swiglu_clamp_shexp": [0.0, 1.0, 0.0, 0.5, 1.5],
}, "qk_norm", "head_gate", "selection_bias", "rope_freqs", architecture="step35", seed=28)
_AFMOE = BASE.but(_SIGMOID_EXPERTS | head_keys(12, 2, 32) | {"expert_shared_count": 1, "rope.dimension_count": 32},
                   "qk_norm", "element_gate", "post_norms", "selection_bias", architecture="afmoe", seed=34)
_AFMOE_PERIOD = _AFMOE.but({
    "attention.sliding_window_pattern": 3, "rope.freq_base_swa": 500.0, "rope.dimension_count": 16,
    "rope.scaling.type": "linear", "rope.scaling.factor": 2.0, "expert_shared_count": 2, "expert_gating_func": None,
}, seed=17)
_QWEN2 = BASE.but(head_keys(8, 2, 32), "tied", architecture="qwen2", biases=QKV)
_QWEN3 = BASE.but(head_keys(6, 3, 64), "qk_norm", architecture="qwen3")
_GRANITE = BASE.but({"embedding_scale": 12.0, "residual_scale": 0.6, "attention.scale": 0.1, "logit_scale": 6.0},
                     architecture="granite")
_GRANITEMOE = _GRANITE.but(_EXPERTS | {"expert_used_count": 4}, "tied", architecture="granitemoe")

CASES: dict[str, Case] = {
    "step35": _STEP35,
    "step35-old": _STEP35.but({
        "attention.sliding_window_pattern": [0, 1, 1, 1, 0], "rope.scaling.apply_mask": 1,
        "rope.dimension_count_per_layer": [32, 64, 64, 64, 32], "rope.freq_base_swa": None,
        "rope.freq_base_per_layer": [50000.0, 500.0, 500.0, 500.0, 50000.0],
        "swiglu_limits": _STEP35.keys["swiglu_clamp_exp"], "swiglu_clamp_exp": None,
        "swiglu_limits_shared": _STEP35.keys["swiglu_clamp_shexp"], "swiglu_clamp_shexp": None,
    }, twin="step35"),
    "step35-draft": _STEP35.but(
        {key: [*value, value[1]] for key, value in _STEP35.keys.items() if isinstance(value, list)}
        | {"block_count": 6, "nextn_predict_layers": 1}, twin="step35"),
    "step35-fused": _STEP35.but({}, "fused_qkv", "fused_experts", twin="step35"),
    "step35-softmax": _STEP35.but(head_keys([4, 3, 9, 8, 4], [2, 1, 3, 1, 4], 64) | {
        "expert_gating_func": 1, "expert_weights_norm": None, "rope.dimension_count": 32, "rope.freq_base_swa": None,
        "rope.scaling.type": "linear", "rope.scaling.factor": 4.0, "swiglu_clamp_exp": None, "swiglu_clamp_shexp": None,
    }, seed=39),
    "step35-window-rope": replace(_STEP35.but({"rope.dimension_count_swa": 16}),
                                  features=_STEP35.features - {"rope_freqs"}),
    "afmoe": _AFMOE,
    "afmoe-window-rope": _AFMOE_PERIOD.but({"rope.dimension_count_swa": 8}),
    "afmoe-period": _AFMOE_PERIOD,
    "afmoe-pattern": _AFMOE_PERIOD.but({"attention.sliding_window_pattern": [True, True, False, True, True]},
                                       twin="afmoe-period"),
    "llama": BASE.but({}, "rope_freqs"),
    "llama-biases": BASE.but({
        "attention.head_count": 8, "attention.head_count_kv": None, "attention.sliding_window": WINDOW,
        "rope.freq_base": None, "rope.scale_linear": 2.0, "rope.scaling.attn_factor": 1.125,
    }, biases=(*QKV, "attn_output", "ffn_gate", "ffn_up", "ffn_down")),
    "llama-moe": BASE.but(_EXPERTS | {"rope.scaling.type": "linear", "rope.scaling.factor": 4.0}, seed=40),
    "qwen2": _QWEN2,
    "qwen2-fused": _QWEN2.but({}, "fused_qkv", "fused_bias"),
    "qwen2-fused-weights": _QWEN2.but({}, "fused_qkv", twin="qwen2"),
    "qwen3": _QWEN3,
    "qwen3-yarn": _QWEN3.but(head_keys(4, 1, 128) | {
        "rope.scaling.type": "yarn", "rope.scaling.factor": 4.0, "rope.scaling.original_context_length": 1024,
    }),
    "qwen3moe": _QWEN3.but({"expert_count": 16, "expert_used_count": 4, "expert_feed_forward_length": 32},
                           architecture="qwen3moe", seed=37),
    "granite": _GRANITE.but({}, "rope_freqs"),
    "granite-no-rope": _GRANITE.but({"rope.scaling.finetuned": False}),
    "granitemoe": _GRANITEMOE,
    "granitemoe-shared": _GRANITEMOE.but({"expert_shared_feed_forward_length": 96, "rope.scaling.finetuned": False}),
    **ORDINARY_CASES,
    **LATENT_CASES,
    **COMPRESSED_CASES,
    **HYBRID_CASES,
}
# fmt: on


def write_model(
    name: str | Case,
    path: Path,
    weight_type: GGMLQuantizationType = F32,
    *,
    shard_tensors: int = 0,
    metadata: Mapping[str, Any] | None = None,
    tensors: Mapping[str, NDArray[Any] | None] | None = None,
    stored: Mapping[str, tuple[NDArray[Any], WeightType]] | None = None,
) -> Path:
    """Write a case, with at most `shard_tensors` tensors in a file if that is set, and return the first file.

    `metadata` and `tensors` add or replace entries by their full names; None removes one. `stored` replaces
    tensors by data that is in a type's own form already.
    """
    case = CASES[name] if isinstance(name, str) else name
    writer = gguf.GGUFWriter(path, case.architecture, split_max_tensors=shard_tensors)
    keys = {f"{case.architecture}.{key}": value for key, value in case.keys.items()}
    add: dict[type, Any] = {
        bool: writer.add_bool,
        int: writer.add_uint32,
        float: writer.add_float32,
        str: writer.add_string,
        list: writer.add_array,
    }
    for key, value in {**keys, **_tokenizer(), **(metadata or {})}.items():
        if value is not None:
            add[type(value)](key, value)
    for tensor, values in {**weights_of(case), **(tensors or {})}.items():
        if stored and tensor in stored:
            add_stored(writer, tensor, *stored[tensor])
        elif values is not None and values.dtype == np.int32:
            writer.add_tensor(tensor, values)
        elif values is not None:
            is_small = values.ndim == 1 or tensor.endswith((".bias", "conv1d.weight")) or "ffn_gate_inp" in tensor
            stored_as = F32 if is_small else weight_type
            writer.add_tensor(tensor, gguf.quants.quantize(values, stored_as), raw_dtype=stored_as)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)[0]


def add_stored(writer: gguf.GGUFWriter, name: str, data: NDArray[Any], kind: Any) -> None:
    """The writer would work out the shape of unsigned bytes, which it cannot for ik_llama.cpp's types."""
    sizes, rows = storage(kind), data.view(np.int8)
    columns = (rows.shape[-1] - sizes.head_bytes) // sizes.block_bytes * sizes.block_weights
    writer.add_tensor(name, rows, raw_shape=(*rows.shape[:-1], columns), raw_dtype=kind)


def random_integers(label: str, count: int) -> NDArray[np.uint16]:
    """Raw bits are the only output of NumPy's generators that is promised to stay the same in later versions."""
    return np.random.PCG64(zlib.crc32(label.encode())).random_raw(-(-count // 4)).view(np.uint16)[:count]


def _tokenizer() -> dict[str, Any]:
    visible = {*range(33, 127), *range(161, 173), *range(174, 256)}
    stand_ins = itertools.count(256)
    alphabet = [chr(byte if byte in visible else next(stand_ins)) for byte in range(256)]
    pairs = list(itertools.product(alphabet[ord(" ")] + "etaoins", "etaoinshrdlucmwf"))
    tokens = [*CONTROL_TOKENS, *alphabet, *map("".join, pairs)]
    assert len(tokens) == VOCABULARY
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [
            int(gguf.TokenType.CONTROL if token in CONTROL_TOKENS else gguf.TokenType.NORMAL) for token in tokens
        ],
        "tokenizer.ggml.merges": [" ".join(pair) for pair in pairs],
        "tokenizer.ggml.bos_token_id": BOS,
        "tokenizer.ggml.eos_token_id": EOS,
        "tokenizer.chat_template": CHATML,
    }


class _Maker:
    """A tensor's values depend only on its name, its shape and the seed, so twins get the same ones."""

    def __init__(self, case: Case) -> None:
        self.case = case
        self.width: int = case.keys["embedding_length"]
        self.weights: Weights = {}

    def key(self, name: str, default: Any = None, block: int = 0) -> Any:
        value = self.case.keys.get(name)
        return value[block] if isinstance(value, list) else value or default

    def add(self, name: str, shape: tuple[int, ...], spread: float, mean: float = 0.0) -> None:
        uniform = random_integers(f"{self.case.seed} {name}", math.prod(shape)).astype(np.float32) / 32768 - 1
        values = uniform * np.float32(spread * math.sqrt(3)) + np.float32(mean)
        self.weights[name] = np.asarray(values, np.float32).reshape(shape)

    def norm(self, name: str, size: int = 0) -> None:
        self.add(f"{name}.weight", (size or self.width,), 0.2, mean=1.0)

    def matrix(self, name: str, *shape: int, gain: float = 1.0) -> None:
        self.add(f"{name}.weight", shape, gain / math.sqrt(shape[-1]))
        if name.rpartition(".")[2] in self.case.biases:
            self.add(f"{name}.bias", shape[:-1], 0.3)

    def mlp(self, block: str, suffix: str, hidden: int, *experts: int) -> None:
        gain = 4.0 if "mlp_reaches_clamp" in self.case.features else 1.0
        self.matrix(f"{block}.ffn_gate{suffix}", *experts, hidden, self.width, gain=gain)
        self.matrix(f"{block}.ffn_up{suffix}", *experts, hidden, self.width, gain=gain)
        self.matrix(f"{block}.ffn_down{suffix}", *experts, self.width, hidden, gain=(0.5 if experts else 1) / gain**2)

    def fuse(self, feature: str, name: str, parts: list[str], axis: int) -> None:
        if feature in self.case.features:
            self.weights[name] = np.concatenate([self.weights.pop(part) for part in parts], axis)


def weights_of(case: Case) -> Weights:
    make = _Maker(case)
    head_size = make.key("attention.key_length", make.width // make.key("attention.head_count"))
    logit_gain = LOGIT_SPREAD * make.key("logit_scale", 1.0)
    if "tied" in case.features:
        # A small table under a large norm, or each token would predict itself and nothing else.
        gain = 2.0 / make.key("embedding_scale", 1.0)
        make.matrix("token_embd", VOCABULARY, make.width, gain=gain)
        make.add("output_norm.weight", (make.width,), logit_gain / gain)
    else:
        scale = math.sqrt(make.width) if case.architecture == "afmoe" else make.key("embedding_scale", 1.0)
        make.add("token_embd.weight", (VOCABULARY, make.width), 1 / scale)
        make.norm("output_norm")
        make.matrix("output", VOCABULARY, make.width, gain=logit_gain)
    if "rope_freqs" in case.features:
        make.add("rope_freqs.weight", (make.key("rope.dimension_count", head_size) // 2,), 0.8, mean=2.5)
    blocks = make.key("block_count")
    for index in range(blocks):
        if "latent" in case.features:
            add_latent_attention(make, index)
        elif "compressed" in case.features:
            add_compressed_attention(make, index)
        elif is_recurrent(make, index):
            add_recurrence(make, index)
        else:
            _attention(make, index, head_size)
        _feed_forward(make, index)
        if index >= blocks - make.key("nextn_predict_layers", 0) and "false_draft" not in case.features:
            _draft_head(make, f"blk.{index}.nextn")
    if "compressed" in case.features:
        add_connections_and_hashes(make, VOCABULARY)
    return make.weights


def _draft_head(make: _Maker, name: str) -> None:
    make.matrix(f"{name}.eh_proj", make.width, 2 * make.width)
    make.norm(f"{name}.enorm")
    make.norm(f"{name}.hnorm")
    if "head_norms" in make.case.features:
        make.norm(f"{name}.shared_head_norm")
    if "head_outputs" in make.case.features:
        make.matrix(f"{name}.shared_head_head", VOCABULARY, make.width, gain=LOGIT_SPREAD)
    if "head_embeddings" in make.case.features:
        make.add(f"{name}.embed_tokens.weight", (VOCABULARY, make.width), 1.0)


def _attention(make: _Maker, index: int, size: int) -> None:
    block, features = f"blk.{index}", make.case.features
    heads = make.key("attention.head_count", block=index)
    kv_heads = make.key("attention.head_count_kv", heads, index)
    make.norm(f"{block}.attn_norm")
    value_size = make.key("attention.value_length", size)
    q_rows = heads * size * (2 if "gates_in_q" in features else 1)
    for name, rows in zip(QKV, (q_rows, kv_heads * size, kv_heads * value_size), strict=True):
        make.matrix(f"{block}.{name}", rows, make.width)
    make.fuse("fused_qkv", f"{block}.attn_qkv.weight", [f"{block}.{name}.weight" for name in QKV], axis=0)
    make.fuse("fused_bias", f"{block}.attn_qkv.bias", [f"{block}.{name}.bias" for name in QKV], axis=0)
    make.matrix(f"{block}.attn_output", make.width, heads * value_size, gain=1.5)
    if "qk_norm" in features:
        make.norm(f"{block}.attn_q_norm", size)
        make.norm(f"{block}.attn_k_norm", size)
    if "norms_span_heads" in features:
        make.norm(f"{block}.attn_q_norm", heads * size)
        make.norm(f"{block}.attn_k_norm", kv_heads * size)
    if "sinks" in features or (
        "window_sinks" in features and make.key("attention.sliding_window_pattern", block=index)
    ):
        make.add(f"{block}.attn_sinks.weight", (heads,), 1.5, mean=1.5)
    if make.key("attention.indexer.block_size") and index >= make.key("leading_dense_block_count", 0):
        index_size = make.key("attention.indexer.key_length")
        for name, count in (("q", kv_heads), ("k", 1)):
            make.matrix(f"{block}.indexer.{name}_proj", count * index_size, make.width)
            make.norm(f"{block}.indexer.{name}_norm", index_size)
    if features & {"head_gate", "element_gate"}:
        make.matrix(f"{block}.attn_gate", heads if "head_gate" in features else heads * value_size, make.width)
    if "post_norms" in features:
        make.norm(f"{block}.post_attention_norm")
        make.norm(f"{block}.post_ffw_norm")


def _feed_forward(make: _Maker, index: int) -> None:
    block, experts = f"blk.{index}", make.key("expert_count")
    make.norm(f"{block}.{'post_attention' if 'ffn_norm_after_attention' in make.case.features else 'ffn'}_norm")
    is_head = index >= make.key("block_count") - make.key("nextn_predict_layers", 0)
    if (
        not experts
        or index < make.key("leading_dense_block_count", 0)
        or (is_head and "dense_heads" in make.case.features)
    ):
        make.mlp(block, "", make.key("feed_forward_length"))
        return
    make.matrix(f"{block}.ffn_gate_inp", experts, make.width)
    if "selection_bias" in make.case.features:
        make.add(f"{block}.exp_probs_b.bias", (experts,), 0.1)
    hidden = make.key("expert_feed_forward_length", make.key("feed_forward_length"))
    make.mlp(block, "_exps", hidden, experts)
    halves = [f"{block}.ffn_{half}_exps.weight" for half in ("gate", "up")]
    make.fuse("fused_experts", f"{block}.ffn_gate_up_exps.weight", halves, axis=1)
    biases = [half.replace(".weight", ".bias") for half in halves]
    make.fuse("fused_expert_bias", f"{block}.ffn_gate_up_exps.bias", biases, axis=1)
    if shared := make.key("expert_shared_feed_forward_length", hidden * make.key("expert_shared_count", 0)):
        make.mlp(block, "_shexp", shared)
    if "shared_gate" in make.case.features:
        make.matrix(f"{block}.ffn_gate_inp_shexp", make.width)
