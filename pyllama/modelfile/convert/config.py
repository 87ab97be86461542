"""A checkpoint's config.json, and the GGUF keys that mean the same in every architecture."""

import math
from typing import Annotated, Any

import msgspec
import numpy as np

from pyllama.modelfile.convert.checkpoint import Floats

Size = Annotated[int, msgspec.Meta(gt=0, le=1 << 20)]
Count = Annotated[int, msgspec.Meta(ge=0, lt=1 << 32)]
Length = Annotated[int, msgspec.Meta(gt=0, lt=1 << 32)]
Positive = Annotated[float, msgspec.Meta(gt=0, lt=1e38)]
Keys = dict[str, Any]  # a Python int is written as u32, a float as f32


class Rope(msgspec.Struct, frozen=True):
    """`rope_scaling`, which transformers 5 calls `rope_parameters` and which then includes the base."""

    rope_type: str | None = None
    type: str | None = None  # the older spelling
    rope_theta: Positive | None = None
    partial_rotary_factor: Positive = 1.0
    factor: Positive = 1.0
    original_max_position_embeddings: Length | None = None
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0
    attention_factor: float | None = None
    mscale: float | None = None
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    truncate: bool = True

    @property
    def kind(self) -> str:
        return self.rope_type or self.type or "default"


class Config(msgspec.Struct, frozen=True):
    """The fields that any supported architecture reads, under the names that transformers gives them."""

    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    max_position_embeddings: Length
    rms_norm_eps: Positive
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    hidden_act: str = "silu"
    tie_word_embeddings: bool = False
    quantization_config: object = None
    rope_theta: Positive = 10000.0
    partial_rotary_factor: Positive = 1.0
    rope_scaling: Rope | None = None
    rope_parameters: Rope | None = None
    num_local_experts: Size | None = None
    num_experts: Size | None = None  # the same, in other families
    num_experts_per_tok: Size | None = None
    moe_intermediate_size: Size | None = None
    num_shared_experts: Count | None = None
    num_dense_layers: Count | None = None  # the first layers, which have no experts
    decoder_sparse_step: Size = 1
    mlp_only_layers: list[int] | None = None
    norm_topk_prob: bool = False
    score_func: str = "sigmoid"
    route_norm: bool = True
    route_scale: Positive = 1.0
    n_group: Count = 1
    mup_enabled: bool = False
    sliding_window: Count | None = None
    use_sliding_window: bool = False
    global_attn_every_n_layers: Size = 4
    layer_types: list[str] | None = None
    attention_multiplier: Positive = 1.0
    embedding_multiplier: Positive = 1.0
    residual_multiplier: Positive = 1.0
    logits_scaling: Positive = 1.0
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None
    pad_token_id: int | None = None

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def rope(self) -> Rope:
        return self.rope_scaling or self.rope_parameters or Rope()

    @property
    def rope_base(self) -> float:
        return self.rope.rope_theta or self.rope_theta

    @property
    def trained_context(self) -> int:
        """The context length before RoPE scaling stretched it."""
        return self.rope.original_max_position_embeddings or self.max_position_embeddings

    def unsupported(self) -> dict[str, bool]:
        """What a converted file could not express and would silently get wrong, and whether this model has each."""
        rope = self.rope
        yarn_tuning = (rope.attention_factor, rope.mscale, rope.beta_fast, rope.beta_slow, rope.truncate)
        return {
            "weights that are quantized already": self.quantization_config is not None,
            f"the activation {self.hidden_act!r}": self.hidden_act not in ("silu", "swish"),
            f"RoPE scaling of type {rope.kind!r}": rope.kind not in ("default", "linear", "yarn", "llama3"),
            "YaRN with its own ramp or scale": rope.kind == "yarn" and yarn_tuning != (None, None, 32, 1, True),
            "a partial_rotary_factor": self.partial_rotary_factor != 1 or rope.partial_rotary_factor != 1,
            f"heads of size {self.head_size}": self.head_size % 2 == 1 or self.head_size == 0,
        }

    def common_keys(self) -> Keys:
        keys: Keys = {
            "vocab_size": self.vocab_size,
            "block_count": self.num_hidden_layers,
            "context_length": self.max_position_embeddings,
            "embedding_length": self.hidden_size,
            "feed_forward_length": self.intermediate_size,
            "attention.head_count": self.num_attention_heads,
            "attention.head_count_kv": self.kv_heads,
            "attention.key_length": self.head_size,
            "attention.value_length": self.head_size,
            "attention.layer_norm_rms_epsilon": self.rms_norm_eps,
            "rope.dimension_count": self.head_size,
            "rope.freq_base": self.rope_base,
        }
        if self.rope.kind in ("linear", "yarn"):
            keys |= {"rope.scaling.type": self.rope.kind, "rope.scaling.factor": self.rope.factor}
        if self.rope.kind == "yarn":
            keys["rope.scaling.original_context_length"] = self.trained_context
        return keys

    def llama3_rope_factors(self) -> Floats:
        """What each frequency is divided by: 1 if it turns often within the trained context, `factor` if rarely."""
        rope = self.rope
        frequencies = self.rope_base ** -(np.arange(0, self.head_size, 2) / self.head_size)
        turns = self.trained_context * frequencies / math.tau
        kept = np.interp(turns, [rope.low_freq_factor, rope.high_freq_factor], [0, 1])
        return np.asarray(1 / (kept + (1 - kept) / rope.factor), np.float32)
