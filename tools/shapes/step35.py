"""Step-3.5-Flash at Q4_K_S."""

from typing import Any

from gguf import GGMLQuantizationType as Q

from tools.shapes.parts import SLICE_VOCABULARY, USUAL_KEYS, Shape, Tensor, common, ends, ffn, in_layer


def flagship() -> Shape:
    return whole_depth(experts=288)


def whole_depth(experts: int = 18, draft_heads: int = 0) -> Shape:
    return _shape(experts, layers=45, dense_layers=3, vocabulary=128896, draft_heads=draft_heads)


def four_layers(experts: int = 288, draft_heads: int = 0) -> Shape:
    return _shape(experts, layers=4, dense_layers=1, vocabulary=SLICE_VOCABULARY, draft_heads=draft_heads)


def _shape(experts: int, layers: int, dense_layers: int, vocabulary: int, draft_heads: int) -> Shape:
    blocks = layers + draft_heads

    def by_kind(full: float, window: float) -> list[Any]:
        return [window if i % 4 else full for i in range(layers)] + [window] * draft_heads

    heads, no_clamp = by_kind(64, 96), [0.0] * blocks
    keys = {
        "block_count": blocks, "embedding_length": 4096, "feed_forward_length": 11264,
        "leading_dense_block_count": dense_layers,
        "attention.head_count": heads, "attention.head_count_kv": [8] * blocks,
        "attention.sliding_window": 512, "attention.sliding_window_pattern": by_kind(0, 1),
        "expert_count": experts, "expert_used_count": 8, "expert_weights_scale": 3.0,
        "expert_feed_forward_length": 1280, "expert_shared_feed_forward_length": 1280,
        "moe_every_n_layers": 1, "rope.freq_base": 5e6,
        # Both key dialects, so that llama.cpp and ik_llama.cpp read the same model.
        "rope.scaling.apply_mask": 1, "rope.dimension_count_per_layer": by_kind(64, 128),
        "rope.freq_base_per_layer": by_kind(5e6, 1e4), "rope.freq_base_swa": 1e4,
        "swiglu_limits": no_clamp, "swiglu_limits_shared": no_clamp,
        "swiglu_clamp_exp": no_clamp, "swiglu_clamp_shexp": no_clamp,
    }  # fmt: skip
    tensors = ends(4096, vocabulary, Q.Q4_K, 1.0)
    for i, n in enumerate(heads):
        routed = dense_layers <= i < layers
        layer = common(4096, n, experts if routed else 0, Q.Q4_K, Q.Q4_K, Q.Q4_K if routed else Q.Q5_K, Q.Q4_K)
        layer.append(Tensor("attn_gate.weight", (n, 4096), Q.Q4_K))
        if routed:
            layer += ffn("_exps", (experts,), 4096, 1280, Q.Q4_K, Q.Q4_K)
            layer += ffn("_shexp", (), 4096, 1280, Q.Q4_K, Q.Q4_K)
        else:
            layer += ffn("", (), 4096, 11264, Q.Q4_K, Q.Q5_K)
        if i >= layers:
            keys["nextn_predict_layers"] = draft_heads
            layer += [Tensor(f"nextn.{name}.weight", (4096,)) for name in ("enorm", "hnorm", "shared_head_norm")]
            layer.append(Tensor("nextn.eh_proj.weight", (4096, 2 * 4096), Q.Q4_K))
            layer.append(Tensor("nextn.shared_head_head.weight", (vocabulary, 4096), Q.Q6_K))
        tensors += in_layer(i, layer)
    return Shape("step35", "deepseek-v3", USUAL_KEYS | keys, tensors)
