"""Tiny models with recurrent layers."""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from tests.support.tiny_case import BASE, Case, head_keys

if TYPE_CHECKING:
    from tests.support.tiny_models import _Maker

# fmt: off
_QWEN35 = BASE.but(head_keys(4, 2, 96) | {
    "block_count": 4, "full_attention_interval": 4, "rope.dimension_count": 64,
    "rope.dimension_sections": [11, 11, 10, 0], "attention.layer_norm_rms_epsilon": 1e-6,
    "ssm.state_size": 32, "ssm.conv_kernel": 4, "ssm.group_count": 2, "ssm.time_step_rank": 6, "ssm.inner_size": 192,
}, "recurrent", "qk_norm", "gates_in_q", "ffn_norm_after_attention", architecture="qwen35")
_QWEN35MOE = _QWEN35.but({
    "feed_forward_length": None, "expert_count": 12, "expert_used_count": 3,
    "expert_feed_forward_length": 64, "expert_shared_feed_forward_length": 96,
}, "shared_gate", architecture="qwen35moe")
# The last layer is recurrent.
_QWEN3NEXT = _QWEN35MOE.but({
    "block_count": 3, "full_attention_interval": 2, "rope.dimension_sections": None, "rope.dimension_count": 32,
    "ssm.state_size": 64, "ssm.conv_kernel": 3, "ssm.group_count": 3, "ssm.inner_size": 384,
}, architecture="qwen3next")

HYBRID_CASES: dict[str, Case] = {
    "qwen35": _QWEN35.but({}, "tied"),
    "qwen35moe": _QWEN35MOE,
    "qwen35moe-fused": _QWEN35MOE.but({}, "fused_qkv", "fused_experts", twin="qwen35moe"),
    "qwen35moe-listed": _QWEN35MOE.but({
        "full_attention_interval": 2, "attention.recurrent_layers": [True, True, True, False],
    }, twin="qwen35moe"),
    "qwen35moe-draft": _QWEN35MOE.but({"block_count": 5, "nextn_predict_layers": 1}, twin="qwen35moe"),
    "qwen35moe-wide": _QWEN35MOE.but(head_keys(2, 1, 256) | {
        "block_count": 2, "full_attention_interval": 2, "ssm.state_size": 128, "ssm.time_step_rank": 4,
        "ssm.inner_size": 512,
    }),
    "qwen3next": _QWEN3NEXT,
    "qwen3next-early": replace(_QWEN3NEXT.but({}, "ssm_in"), twin="qwen3next"),
}
# fmt: on


def is_recurrent(make: "_Maker", index: int) -> bool:
    if "recurrent" not in make.case.features or index >= make.key("block_count") - make.key("nextn_predict_layers", 0):
        return False
    if listed := make.case.keys.get("attention.recurrent_layers"):
        return bool(listed[index])
    return bool((index + 1) % make.key("full_attention_interval"))


def add_recurrence(make: "_Maker", index: int) -> None:
    block, weights = f"blk.{index}", make.weights
    size, key_heads, heads = (make.key(f"ssm.{key}") for key in ("state_size", "group_count", "time_step_rank"))
    channels = (2 * key_heads + heads) * size
    make.norm(f"{block}.attn_norm")
    make.matrix(f"{block}.attn_qkv", channels, make.width)
    make.matrix(f"{block}.attn_gate", heads * size, make.width)
    if "ssm_in" in make.case.features:
        parts = np.split(weights.pop(f"{block}.attn_qkv.weight"), [key_heads * size, 2 * key_heads * size])
        parts.append(weights.pop(f"{block}.attn_gate.weight"))
        by_key_head = np.concatenate([part.reshape(key_heads, -1, make.width) for part in parts], axis=1)
        weights[f"{block}.ssm_in.weight"] = by_key_head.reshape(-1, make.width)
    if make.case.architecture == "qwen3next":
        make.matrix(f"{block}.ssm_ba", 2 * heads, make.width)
    else:
        make.matrix(f"{block}.ssm_beta", heads, make.width)
        make.matrix(f"{block}.ssm_alpha", heads, make.width)
    make.add(f"{block}.ssm_conv1d.weight", (channels, make.key("ssm.conv_kernel")), 0.6)
    make.add(f"{block}.ssm_dt.bias", (heads,), 0.5)
    weights[f"{block}.ssm_a"] = -np.float32(0.004) * np.roll(3 ** np.arange(heads), index).astype(np.float32)
    make.norm(f"{block}.ssm_norm", size)
    make.matrix(f"{block}.ssm_out", make.width, heads * size, gain=1.5)
