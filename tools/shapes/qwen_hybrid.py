"""Qwen3.5-397B-A17B at Q4_K_S."""

from gguf import GGMLQuantizationType as Q

from tools.shapes.parts import Shape, Tensor, attention, ends, ffn, in_layer, norms

WIDTH = 4096
KEY_HEADS, VALUE_HEADS, STATE_SIZE = 16, 64, 128


def flagship() -> Shape:
    return _shape(experts=512, layers=60, vocabulary=248320)


def four_layers(experts: int = 512) -> Shape:
    return _shape(experts, layers=4, vocabulary=16384)  # the output head keeps its share of the work


def _shape(experts: int, layers: int, vocabulary: int) -> Shape:
    keys = {
        "block_count": layers, "embedding_length": WIDTH, "context_length": 262144, "full_attention_interval": 4,
        "attention.head_count": 32, "attention.head_count_kv": 2, "attention.layer_norm_rms_epsilon": 1e-6,
        "attention.key_length": 256, "attention.value_length": 256,
        "rope.freq_base": 1e7, "rope.dimension_count": 64, "rope.dimension_sections": [11, 11, 10, 0],
        "expert_count": experts, "expert_used_count": 10,
        "expert_feed_forward_length": 1024, "expert_shared_feed_forward_length": 1024,
        "ssm.state_size": STATE_SIZE, "ssm.conv_kernel": 4, "ssm.group_count": KEY_HEADS,
        "ssm.time_step_rank": VALUE_HEADS, "ssm.inner_size": VALUE_HEADS * STATE_SIZE,
    }  # fmt: skip
    tensors = ends(WIDTH, vocabulary, Q.Q4_K, 1.0)
    for i in range(layers):
        layer = [
            *norms(WIDTH, "attn", "post_attention"),
            *(_recurrence() if (i + 1) % 4 else _attention()),
            Tensor("ffn_gate_inp.weight", (experts, WIDTH)),
            Tensor("ffn_gate_inp_shexp.weight", (WIDTH,)),
            *ffn("_exps", (experts,), WIDTH, 1024, Q.Q4_K, Q.Q4_K),
            *ffn("_shexp", (), WIDTH, 1024, Q.Q4_K, Q.Q4_K),
        ]
        tensors += in_layer(i, layer)
    return Shape("qwen35moe", "qwen35", keys, tensors)


def _attention() -> list[Tensor]:
    q, *others = attention(WIDTH, 32, 2, (256, 256), [Q.Q4_K] * 4)
    return [Tensor(q.name, (2 * q.shape[0], WIDTH), q.type), *others, *norms(256, "attn_q", "attn_k")]


def _recurrence() -> list[Tensor]:
    values = VALUE_HEADS * STATE_SIZE
    channels = 2 * KEY_HEADS * STATE_SIZE + values
    return [
        Tensor("attn_qkv.weight", (channels, WIDTH), Q.Q4_K),
        Tensor("attn_gate.weight", (values, WIDTH), Q.Q4_K),
        Tensor("ssm_beta.weight", (VALUE_HEADS, WIDTH), Q.Q4_K),
        Tensor("ssm_alpha.weight", (VALUE_HEADS, WIDTH), Q.Q4_K),
        Tensor("ssm_conv1d.weight", (channels, 4)),
        Tensor("ssm_a", (VALUE_HEADS,), std=0.01, mean=-0.1),
        Tensor("ssm_dt.bias", (VALUE_HEADS,)),
        *norms(STATE_SIZE, "ssm"),
        Tensor("ssm_out.weight", (WIDTH, values), Q.Q4_K),
    ]
