"""What each kind of checkpoint is called in GGUF: one small mapping per architecture."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from pyllama.errors import ModelError
from pyllama.modelfile.convert.checkpoint import CONFIG, Floats, Stored, damaged, read_json, validated
from pyllama.modelfile.convert.config import Config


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


@dataclass(frozen=True)
class Architecture:
    name: str  # in GGUF
    layer: dict[str, Source]  # by the GGUF name after "blk.N."; a source's name follows "model.layers.N."
    keys: dict[str, str] = field(default_factory=dict)  # GGUF keys beyond the common ones, and the fields they copy


def dimensions(config: Config) -> dict[str, int]:
    return {
        "V": config.vocab_size,
        "D": config.hidden_size,
        "Q": config.num_attention_heads * config.head_size,
        "K": config.kv_heads * config.head_size,
        "F": config.intermediate_size,
        "2F": 2 * config.intermediate_size,
        "E": config.num_local_experts or 0,
    }


OUTSIDE_LAYERS = {
    "token_embd": Source("model.embed_tokens", "V D"),
    "output_norm": Source("model.norm", "D"),
    "output": Source("lm_head", "V D"),
}
_LLAMA_BLOCK = {
    "attn_norm": Source("input_layernorm", "D"),
    "attn_q": Source("self_attn.q_proj", "Q D", adjacent_pairs),
    "attn_k": Source("self_attn.k_proj", "K D", adjacent_pairs),
    "attn_v": Source("self_attn.v_proj", "K D"),
    "attn_output": Source("self_attn.o_proj", "D Q"),
    "ffn_norm": Source("post_attention_layernorm", "D"),
}
_EXPERT_KEYS = {"expert_count": "num_local_experts", "expert_used_count": "num_experts_per_tok"}

_LLAMA = Architecture(
    "llama",
    {
        **_LLAMA_BLOCK,
        "ffn_gate": Source("mlp.gate_proj", "F D"),
        "ffn_up": Source("mlp.up_proj", "F D"),
        "ffn_down": Source("mlp.down_proj", "D F"),
    },
)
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
    {
        **_EXPERT_KEYS,
        "attention.scale": "attention_multiplier",
        "embedding_scale": "embedding_multiplier",
        "residual_scale": "residual_multiplier",
        "logit_scale": "logits_scaling",
    },
)

# By config.json's model_type.
ARCHITECTURES = {"llama": _LLAMA, "mistral": _LLAMA, "mixtral": _MIXTRAL, "granitemoe": _GRANITE_MOE}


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
    architecture, config = ARCHITECTURES[model_type], validated(path, fields, Config)
    if feature := config.unsupported():
        raise ModelError(f"{path} describes a model with {feature}, which cannot be converted; use a GGUF file of it")
    for name in architecture.keys.values():
        if getattr(config, name) is None:
            raise damaged(path, f"it lacks {name}")
    return architecture, config
