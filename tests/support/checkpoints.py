"""Tiny seeded Hugging Face checkpoints, written without torch."""

import json

import numpy as np

D, F, HEADS, KV_HEADS, HEAD, EXPERTS, LAYERS, VOCAB = 64, 96, 4, 2, 8, 3, 2, 12
EXPERT_F = 32  # where it is not F
OWN_CONFIG = {
    "mixtral": {"num_local_experts": EXPERTS, "num_experts_per_tok": 2},
    "granitemoe": {"num_local_experts": EXPERTS, "num_experts_per_tok": 2},
    "qwen3_moe": {
        "num_experts": EXPERTS, "num_experts_per_tok": 2, "moe_intermediate_size": EXPERT_F, "norm_topk_prob": True,
    },
    "afmoe": {
        "num_experts": EXPERTS, "num_experts_per_tok": 2, "moe_intermediate_size": EXPERT_F, "num_shared_experts": 2,
        "num_dense_layers": 1, "sliding_window": 16, "mup_enabled": True, "route_scale": 2.5,
    },
}  # fmt: skip
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}
TOKENIZER = {
    "added_tokens": [
        {"id": 0, "content": "<end>", "special": True},
        {"id": 8, "content": "<think>", "special": False},
        {"id": 9, "content": "<|turn|>", "special": False},
    ],
    "pre_tokenizer": BYTE_LEVEL,
    "model": {
        "type": "BPE",
        "vocab": {"<end>": 0, "a": 1, "b": 2, "Ġ": 3, "1": 4, "ab": 5, "Ġab": 6, "11": 7},
        "merges": [["a", "b"], ["Ġ", "ab"], ["1", "1"]],
    },
}


def make_weights(model_type="llama", width=D, head=HEAD):
    """Values that F16 and BF16 both hold exactly."""
    shapes = {"model.embed_tokens": (VOCAB, width), "model.norm": (width,), "lm_head": (VOCAB, width)}
    for layer in range(LAYERS):
        block = _attention(model_type, width, head) | _feed_forward(model_type, width, layer)
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in block.items()}
    rng = np.random.default_rng(0)
    return {
        name if name.endswith("bias") else f"{name}.weight": rng.integers(-127, 128, shape).astype(np.float32) / 64
        for name, shape in shapes.items()
    }


def _attention(model_type, width, head):
    """With all of a layer's norms."""
    rows = {"q": HEADS * head, "k": KV_HEADS * head, "v": KV_HEADS * head}
    block = {"input_layernorm": (width,), "post_attention_layernorm": (width,)}
    block |= {f"self_attn.{part}_proj": (count, width) for part, count in rows.items()}
    block["self_attn.o_proj"] = (width, rows["q"])
    if model_type == "qwen2":
        block |= {f"self_attn.{part}_proj.bias": (count,) for part, count in rows.items()}
    if model_type in ("qwen3", "qwen3_moe", "afmoe"):
        block |= {"self_attn.q_norm": (head,), "self_attn.k_norm": (head,)}
    if model_type == "afmoe":
        block |= {
            "self_attn.gate_proj": (rows["q"], width),
            "pre_mlp_layernorm": (width,),
            "post_mlp_layernorm": (width,),
        }
    return block


def _feed_forward(model_type, width, layer):
    def mlp(prefix, hidden, parts=("gate_proj", "up_proj", "down_proj")):
        shapes = (hidden, width), (hidden, width), (width, hidden)
        return {f"{prefix}.{part}": shape for part, shape in zip(parts, shapes, strict=True)}

    def experts(prefix, *options):
        return {name: shape for i in range(EXPERTS) for name, shape in mlp(f"{prefix}.experts.{i}", *options).items()}

    if model_type == "mixtral":
        return {"block_sparse_moe.gate": (EXPERTS, width)} | experts("block_sparse_moe", F, ("w1", "w3", "w2"))
    if model_type == "granitemoe":
        return {
            "block_sparse_moe.router.layer": (EXPERTS, width),
            "block_sparse_moe.input_linear": (EXPERTS, 2 * F, width),
            "block_sparse_moe.output_linear": (EXPERTS, width, F),
        }
    if model_type == "qwen3_moe":
        return {"mlp.gate": (EXPERTS, width)} | experts("mlp", EXPERT_F)
    if model_type == "afmoe" and layer > 0:
        router = {"mlp.router.gate": (EXPERTS, width), "mlp.expert_bias": (EXPERTS,)}
        return router | experts("mlp", EXPERT_F) | mlp("mlp.shared_experts", 2 * EXPERT_F)
    return mlp("mlp", F)


def safetensors_bytes(weights, dtype="BF16"):
    table, data = {"__metadata__": {"format": "pt"}}, b""
    for name, values in weights.items():
        stored = values.view("<u2")[..., 1::2] if dtype == "BF16" else values.astype("<f2" if dtype == "F16" else "<f4")
        table[name] = {"dtype": dtype, "shape": values.shape, "data_offsets": [len(data), len(data) + stored.nbytes]}
        data += stored.tobytes()
    header = json.dumps(table).encode()
    return len(header).to_bytes(8, "little") + header + data


def write_json(path, value):
    path.write_text(json.dumps(value, indent=1))


def write_checkpoint(folder, model_type="llama", *, weights=None, dtype="BF16", shards=1, **config):
    """A field of config.json that is given as `...` is left out."""
    folder.mkdir(parents=True, exist_ok=True)
    weights = weights or make_weights(model_type)
    defaults = {
        "model_type": model_type, "vocab_size": VOCAB, "hidden_size": D, "intermediate_size": F, "head_dim": HEAD,
        "num_hidden_layers": LAYERS, "num_attention_heads": HEADS, "num_key_value_heads": KV_HEADS,
        "max_position_embeddings": 256, "rms_norm_eps": 2**-16, "rope_theta": 5000, "rope_scaling": None,
    }  # fmt: skip
    fields = defaults | OWN_CONFIG.get(model_type, {}) | config
    write_json(folder / "config.json", {name: value for name, value in fields.items() if value is not ...})
    write_json(folder / "tokenizer.json", TOKENIZER)
    write_json(folder / "tokenizer_config.json", {"eos_token": "<end>", "chat_template": "{{ messages }}\n"})
    files = [f"model-{i + 1:05}-of-{shards:05}.safetensors" for i in range(shards)]
    homes = {name: files[i % shards] if shards > 1 else "model.safetensors" for i, name in enumerate(weights)}
    for file in set(homes.values()):
        (folder / file).write_bytes(safetensors_bytes({n: w for n, w in weights.items() if homes[n] == file}, dtype))
    if shards > 1:
        write_json(folder / "model.safetensors.index.json", {"weight_map": homes})
    return folder
