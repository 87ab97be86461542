"""Tiny models with MTP heads, and llama.cpp's drafts for them as tools/record_drafts.py stores them."""

from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType

from tests.support.tiny_case import WIDTH, Case
from tests.support.tiny_models import CASES, F32, weights_of, write_model

RECORDED_DRAFTS = Path(__file__).parents[1] / "fixtures" / "llama_cpp_drafts.json"
_IN_THE_TRUNK = {"shared_head_head": "output", "shared_head_norm": "output_norm", "embed_tokens": "token_embd"}


def _with_heads(name: str, count: int, *features: str) -> Case:
    """Each head takes the second layer's entry of the lists that have one for each block."""
    case = CASES[name]
    blocks = case.keys["block_count"]
    lists = {key: value for key, value in case.keys.items() if isinstance(value, list) and "sections" not in key}
    keys: dict[str, Any] = {key: value + value[1:2] * count for key, value in lists.items()}
    return case.but(keys | {"block_count": blocks + count, "nextn_predict_layers": count}, *features)


DRAFT_CASES = {
    "step35": _with_heads("step35", 3, "dense_heads", "head_norms", "head_outputs"),
    "qwen35moe": _with_heads("qwen35moe", 1, "head_norms"),
    "qwen35": _with_heads("qwen35", 1, "head_norms"),
    "qwen3next": _with_heads("qwen3next", 1, "head_norms"),
    "glm4moe": _with_heads("glm4moe", 1, "head_norms", "head_outputs", "head_embeddings"),
    "deepseek2": _with_heads("deepseek2", 1, "head_norms"),
}


def write_with_heads(name: str, path: Path, weight_type: GGMLQuantizationType = F32) -> Path:
    return write_model(DRAFT_CASES[name], path, weight_type)


def write_only_heads(name: str, path: Path, weight_type: GGMLQuantizationType = F32) -> Path:
    """For the model that is the case of the same name in CASES."""
    trunk = tuple(f"blk.{index}." for index in range(CASES[name].keys["block_count"]))
    left_out = dict.fromkeys(tensor for tensor in weights_of(DRAFT_CASES[name]) if tensor.startswith(trunk))
    return write_model(DRAFT_CASES[name], path, weight_type, tensors=left_out)


def write_easy(name: str, path: Path, weight_type: GGMLQuantizationType = F32) -> Path:
    """The last token mostly decides the next, for the trunk and the heads alike, so many drafts are right."""
    weights = weights_of(DRAFT_CASES[name])
    for tensor, values in weights.items():
        part = tensor.rsplit(".", 2)[-2] if tensor.endswith(".weight") else ""
        if part in ("attn_output", "ssm_out") or part.startswith("ffn_down"):
            weights[tensor] = values * np.float32(0.08)
        elif part == "eh_proj":
            weights[tensor] = np.eye(WIDTH, 2 * WIDTH, dtype=np.float32) + values * np.float32(0.05)
        elif part == "enorm":
            weights[tensor] = np.ones_like(values)
        elif part in _IN_THE_TRUNK:
            weights[tensor] = weights[f"{_IN_THE_TRUNK[part]}.weight"]
    return write_model(DRAFT_CASES[name], path, weight_type, tensors=weights)
