"""Tiny seeded Hugging Face checkpoints, written without torch."""

import json

import numpy as np

D, F, HEADS, KV_HEADS, HEAD, EXPERTS, LAYERS, VOCAB = 64, 96, 4, 2, 8, 3, 2, 12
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


def make_weights(model_type="llama", width=D):
    """Values that F16 and BF16 both hold exactly."""
    shapes = {"model.embed_tokens": (VOCAB, width), "model.norm": (width,), "lm_head": (VOCAB, width)}
    block = {
        "input_layernorm": (width,),
        "post_attention_layernorm": (width,),
        "self_attn.q_proj": (HEADS * HEAD, width),
        "self_attn.k_proj": (KV_HEADS * HEAD, width),
        "self_attn.v_proj": (KV_HEADS * HEAD, width),
        "self_attn.o_proj": (width, HEADS * HEAD),
    }
    if model_type == "mixtral":
        block["block_sparse_moe.gate"] = (EXPERTS, width)
        for expert in range(EXPERTS):
            for name, shape in {"w1": (F, width), "w2": (width, F), "w3": (F, width)}.items():
                block[f"block_sparse_moe.experts.{expert}.{name}"] = shape
    elif model_type == "granitemoe":
        block["block_sparse_moe.router.layer"] = (EXPERTS, width)
        block["block_sparse_moe.input_linear"] = (EXPERTS, 2 * F, width)
        block["block_sparse_moe.output_linear"] = (EXPERTS, width, F)
    else:
        block |= {"mlp.gate_proj": (F, width), "mlp.up_proj": (F, width), "mlp.down_proj": (width, F)}
    shapes |= {f"model.layers.{layer}.{name}": shape for layer in range(LAYERS) for name, shape in block.items()}
    rng = np.random.default_rng(0)
    return {f"{name}.weight": rng.integers(-127, 128, shape).astype(np.float32) / 64 for name, shape in shapes.items()}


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
    folder.mkdir(parents=True, exist_ok=True)
    weights = weights or make_weights(model_type)
    defaults = {
        "model_type": model_type, "vocab_size": VOCAB, "hidden_size": D, "intermediate_size": F, "head_dim": HEAD,
        "num_hidden_layers": LAYERS, "num_attention_heads": HEADS, "num_key_value_heads": KV_HEADS,
        "max_position_embeddings": 256, "rms_norm_eps": 2**-16, "rope_theta": 5000, "rope_scaling": None,
    }  # fmt: skip
    if model_type in ("mixtral", "granitemoe"):
        defaults |= {"num_local_experts": EXPERTS, "num_experts_per_tok": 2}
    write_json(folder / "config.json", defaults | config)
    write_json(folder / "tokenizer.json", TOKENIZER)
    write_json(folder / "tokenizer_config.json", {"eos_token": "<end>", "chat_template": "{{ messages }}\n"})
    files = [f"model-{i + 1:05}-of-{shards:05}.safetensors" for i in range(shards)]
    homes = {name: files[i % shards] if shards > 1 else "model.safetensors" for i, name in enumerate(weights)}
    for file in set(homes.values()):
        (folder / file).write_bytes(safetensors_bytes({n: w for n, w in weights.items() if homes[n] == file}, dtype))
    if shards > 1:
        write_json(folder / "model.safetensors.index.json", {"weight_map": homes})
    return folder
