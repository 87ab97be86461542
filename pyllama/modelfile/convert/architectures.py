"""What each kind of checkpoint is called in GGUF: one small mapping per architecture."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from gguf import ExpertGatingFuncType

from pyllama.errors import ModelError
from pyllama.modelfile.convert.checkpoint import CONFIG, Floats, Stored, damaged, read_json, validated
from pyllama.modelfile.convert.config import Config, Keys


def unchanged(tensor: Stored, config: Config) -> Iterator[Floats]:
    return tensor.pieces(0, tensor.height)


def adjacent_pairs(tensor: Stored, config: Config) -> Iterator[Floats]:
    """Reorder each head's rows for RoPE: transformers turns the pairs (i, i + d/2), these GGUF models (2i, 2i + 1)."""
    size = config.head_size
    for start in range(0, tensor.height, size):
        yield tensor.rows(start, start + size).reshape(2, size // 2, -1).swapaxes(0, 1).reshape(size, -1)


def half_of_each(half: int, tensor: Stored, config: Config) -> Iterator[Floats]:
    """The first (0) or second (1) half of the rows of every expert's matrix."""
    rows = tensor.shape[-2] // 2
    for start in range(half * rows, tensor.height, 2 * rows):
        yield from tensor.pieces(start, start + rows)


@dataclass(frozen=True)
class Source:
    """Where a GGUF tensor comes from. Shapes are spelled in the letters of `dimensions`."""

    name: str  # without ".weight"; with "{expert}" in it, the experts' matrices are stacked
    shape: str  # in the GGUF file
    read: Callable[[Stored, Config], Iterator[Floats]] = unchanged
    stored_shape: str | None = None  # in the checkpoint, if it differs
    bare: bool = False  # both names are whole as they are, with no ".weight"


@dataclass(frozen=True)
class Architecture:
    name: str  # in GGUF
    layer: dict[str, Source]  # by the GGUF name after "blk.N."; a source's name follows "model.layers.N."
    keys: dict[str, str] = field(default_factory=dict)  # GGUF keys beyond the common ones, and the fields they copy
    constants: Keys = field(default_factory=dict)
    dense_layer: dict[str, Source] | None = None  # takes the place of `layer` in the first `num_dense_layers`
    # Options of this family that its GGUF form cannot express, and whether a checkpoint uses each.
    lacks: Callable[[Config], dict[str, bool]] = lambda config: {}

    def sources(self, layer: int, config: Config) -> dict[str, Source]:
        return self.dense_layer if self.dense_layer and layer < (config.num_dense_layers or 0) else self.layer

    def own_keys(self, config: Config) -> Keys:
        return {key: getattr(config, name) for key, name in self.keys.items()} | self.constants


def dimensions(config: Config) -> dict[str, int]:
    return {
        "V": config.vocab_size,
        "D": config.hidden_size,
        "Q": config.num_attention_heads * config.head_size,
        "K": config.kv_heads * config.head_size,
        "F": config.intermediate_size,
        "2F": 2 * config.intermediate_size,
        "E": config.num_experts or 0,
        "H": config.head_size,
        "X": config.moe_intermediate_size or 0,
        "S": (config.moe_intermediate_size or 0) * (config.num_shared_experts or 0),
    }


OUTSIDE_LAYERS = {
    "token_embd": Source("model.embed_tokens", "V D"),
    "output_norm": Source("model.norm", "D"),
    "output": Source("lm_head", "V D"),
}
_BLOCK = {
    "attn_norm": Source("input_layernorm", "D"),
    "attn_q": Source("self_attn.q_proj", "Q D"),
    "attn_k": Source("self_attn.k_proj", "K D"),
    "attn_v": Source("self_attn.v_proj", "K D"),
    "attn_output": Source("self_attn.o_proj", "D Q"),
    "ffn_norm": Source("post_attention_layernorm", "D"),
}
_LLAMA_BLOCK = _BLOCK | {name: replace(_BLOCK[name], read=adjacent_pairs) for name in ("attn_q", "attn_k")}
_QWEN3_BLOCK = _BLOCK | {"attn_q_norm": Source("self_attn.q_norm", "H"), "attn_k_norm": Source("self_attn.k_norm", "H")}
_AFMOE_BLOCK = _QWEN3_BLOCK | {
    "attn_gate": Source("self_attn.gate_proj", "Q D"),
    "post_attention_norm": Source("post_attention_layernorm", "D"),
    "ffn_norm": Source("pre_mlp_layernorm", "D"),
    "post_ffw_norm": Source("post_mlp_layernorm", "D"),
}
_MLP = {
    "ffn_gate": Source("mlp.gate_proj", "F D"),
    "ffn_up": Source("mlp.up_proj", "F D"),
    "ffn_down": Source("mlp.down_proj", "D F"),
}
_EXPERTS = {
    "ffn_gate_exps": Source("mlp.experts.{expert}.gate_proj", "E X D", stored_shape="X D"),
    "ffn_up_exps": Source("mlp.experts.{expert}.up_proj", "E X D", stored_shape="X D"),
    "ffn_down_exps": Source("mlp.experts.{expert}.down_proj", "E D X", stored_shape="D X"),
}
_EXPERT_KEYS = {"expert_count": "num_local_experts", "expert_used_count": "num_experts_per_tok"}
_SMALL_EXPERT_KEYS = _EXPERT_KEYS | {
    "expert_count": "num_experts",
    "expert_feed_forward_length": "moe_intermediate_size",
}
_GRANITE_KEYS = {
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}


def _qwen_lacks(config: Config) -> dict[str, bool]:
    return {"use_sliding_window": config.use_sliding_window}


def _qwen_moe_lacks(config: Config) -> dict[str, bool]:
    return _qwen_lacks(config) | {
        "norm_topk_prob off": not config.norm_topk_prob,
        "layers without experts": config.decoder_sparse_step != 1 or bool(config.mlp_only_layers),
    }


def _afmoe_lacks(config: Config) -> dict[str, bool]:
    layers = range(1, config.num_hidden_layers + 1)
    full = [kind == "full_attention" for kind in config.layer_types or ()]
    full = full or [layer % config.global_attn_every_n_layers == 0 for layer in layers]
    return {
        "mup_enabled off": not config.mup_enabled,
        f"the score_func {config.score_func!r}": config.score_func != "sigmoid",
        "groups of experts (n_group)": config.n_group > 1,
        "no shared expert": config.num_shared_experts == 0,
        "full attention elsewhere than in every fourth layer": full != [layer % 4 == 0 for layer in layers],
    }


_LLAMA = Architecture("llama", _LLAMA_BLOCK | _MLP)
_MIXTRAL = Architecture(
    "llama",
    {
        **_LLAMA_BLOCK,
        "ffn_gate_inp": Source("block_sparse_moe.gate", "E D"),
        "ffn_gate_exps": Source("block_sparse_moe.experts.{expert}.w1", "E F D", stored_shape="F D"),
        "ffn_up_exps": Source("block_sparse_moe.experts.{expert}.w3", "E F D", stored_shape="F D"),
        "ffn_down_exps": Source("block_sparse_moe.experts.{expert}.w2", "E D F", stored_shape="D F"),
    },
    _EXPERT_KEYS,
)
_GRANITE_MOE = Architecture(
    "granitemoe",
    {
        **_LLAMA_BLOCK,
        "ffn_gate_inp": Source("block_sparse_moe.router.layer", "E D"),
        "ffn_gate_exps": Source("block_sparse_moe.input_linear", "E F D", partial(half_of_each, 0), "E 2F D"),
        "ffn_up_exps": Source("block_sparse_moe.input_linear", "E F D", partial(half_of_each, 1), "E 2F D"),
        "ffn_down_exps": Source("block_sparse_moe.output_linear", "E D F"),
    },
    _EXPERT_KEYS | _GRANITE_KEYS,
)
_QWEN3_MOE = Architecture(
    "qwen3moe",
    {**_QWEN3_BLOCK, "ffn_gate_inp": Source("mlp.gate", "E D"), **_EXPERTS},
    _SMALL_EXPERT_KEYS,
    lacks=_qwen_moe_lacks,
)
_AFMOE = Architecture(
    "afmoe",
    {
        **_AFMOE_BLOCK,
        "ffn_gate_inp": Source("mlp.router.gate", "E D"),
        "exp_probs_b.bias": Source("mlp.expert_bias", "E", bare=True),
        **_EXPERTS,
        "ffn_gate_shexp": Source("mlp.shared_experts.gate_proj", "S D"),
        "ffn_up_shexp": Source("mlp.shared_experts.up_proj", "S D"),
        "ffn_down_shexp": Source("mlp.shared_experts.down_proj", "D S"),
    },
    {
        **_SMALL_EXPERT_KEYS,
        "expert_shared_count": "num_shared_experts",
        "expert_weights_norm": "route_norm",
        "expert_weights_scale": "route_scale",
        "leading_dense_block_count": "num_dense_layers",
        "attention.sliding_window": "sliding_window",
    },
    constants={"expert_gating_func": int(ExpertGatingFuncType.SIGMOID)},
    dense_layer=_AFMOE_BLOCK | _MLP,
    lacks=_afmoe_lacks,
)

# By config.json's model_type.
ARCHITECTURES = {
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "mixtral": _MIXTRAL,
    "granite": Architecture("granite", _LLAMA_BLOCK | _MLP, _GRANITE_KEYS),
    "granitemoe": _GRANITE_MOE,
    "qwen2": Architecture("qwen2", _BLOCK | _MLP, lacks=_qwen_lacks),
    "qwen3": Architecture("qwen3", _QWEN3_BLOCK | _MLP, lacks=_qwen_lacks),
    "qwen3_moe": _QWEN3_MOE,
    "afmoe": _AFMOE,
}


def read_architecture(folder: Path) -> tuple[Architecture, Config]:
    """Read config.json, and refuse a model that cannot be converted."""
    path = folder / CONFIG
    fields = read_json(path, dict[str, Any])
    model_type = str(fields.get("model_type"))
    if model_type not in ARCHITECTURES:
        raise ModelError(
            f"{path} describes a model of type {model_type!r}, and only {', '.join(ARCHITECTURES)} can be converted; "
            "use a GGUF file of this model"
        )
    fields.setdefault("num_experts", fields.get("num_local_experts"))  # transformers 5 saves Qwen's under that name
    architecture, config = ARCHITECTURES[model_type], validated(path, fields, Config)
    checks = config.unsupported() | architecture.lacks(config)
    if feature := next((feature for feature, present in checks.items() if present), None):
        raise ModelError(f"{path} describes a model with {feature}, which cannot be converted; use a GGUF file of it")
    for name in architecture.keys.values():
        if getattr(config, name) is None:
            raise damaged(path, f"it lacks {name}")
    return architecture, config
