"""A model's shape, and the groups of tensors that several families share."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import gguf
from gguf import GGMLQuantizationType as Q

from pyllama.modelfile import ModelFile, TensorInfo

SLICE_VOCABULARY = 12288  # shrunk with the depth, which keeps the output head's share of the work

USUAL_KEYS = {
    "context_length": 262144, "attention.layer_norm_rms_epsilon": 1e-5,
    "attention.key_length": 128, "attention.value_length": 128,
    "expert_gating_func": 2, "expert_weights_norm": True,
}  # fmt: skip


@dataclass
class Tensor:
    name: str
    shape: tuple[int, ...]  # NumPy order: the input width comes last
    type: Q = Q.F32
    std: float | None = None  # default: 1 / sqrt(input width)
    mean: float = 0.0  # of an F32 tensor; a norm's is 1 more
    bound: int = 0  # of an I32 tensor, whose rows hold different numbers below it

    @property
    def nbytes(self) -> int:
        return math.prod(gguf.quant_shape_to_byte_shape(self.shape, self.type))


@dataclass
class Shape:
    architecture: str
    pre_tokenizer: str
    keys: dict[str, Any]  # without the architecture's prefix
    tensors: list[Tensor]  # the embedding comes first

    @property
    def vocabulary(self) -> int:
        return self.tensors[0].shape[0]

    def headers(self) -> ModelFile:
        """What opening such a file would give. There is no data behind it."""
        path = Path(f"{self.architecture}.gguf")
        metadata = {f"{self.architecture}.{key}": value for key, value in self.keys.items()}
        metadata |= {"general.architecture": self.architecture, "tokenizer.ggml.tokens": [""] * self.vocabulary}
        tensors = {t.name: TensorInfo(t.name, t.type, t.shape, path, 0, t.nbytes) for t in self.tensors}
        return ModelFile(path, (path,), metadata, tensors)


def ffn(suffix: str, lead: tuple[int, ...], width: int, hidden: int, up: Q, down: Q) -> list[Tensor]:
    return [
        Tensor(f"ffn_gate{suffix}.weight", (*lead, hidden, width), up),
        Tensor(f"ffn_up{suffix}.weight", (*lead, hidden, width), up),
        Tensor(f"ffn_down{suffix}.weight", (*lead, width, hidden), down, 0.3 * hidden**-0.5),
    ]


def norms(size: int, *names: str) -> list[Tensor]:
    return [Tensor(f"{name}_norm.weight", (size,)) for name in names]


def attention(width: int, heads: int, kv_heads: int, sizes: tuple[int, int], types: Sequence[Q]) -> list[Tensor]:
    """`sizes` are those of a key and a value, and `types` those of Q, K, V and the output."""
    key, value = sizes
    shapes = (heads * key, width), (kv_heads * key, width), (kv_heads * value, width), (width, heads * value)
    parts = zip(("q", "k", "v", "output"), shapes, types, strict=True)
    return [Tensor(f"attn_{name}.weight", shape, kind) for name, shape, kind in parts]


def router(width: int, experts: int) -> list[Tensor]:
    return [Tensor("ffn_gate_inp.weight", (experts, width)), Tensor("exp_probs_b.bias", (experts,), std=0.002)]


def biases(matrices: list[Tensor]) -> list[Tensor]:
    return [Tensor(t.name.replace(".weight", ".bias"), t.shape[:-1], std=0.02) for t in matrices]


def common(width: int, heads: int, experts: int, q: Q, k: Q, v: Q, out: Q) -> list[Tensor]:
    return [
        *norms(width, "attn", "ffn"),
        *norms(128, "attn_q", "attn_k"),
        *attention(width, heads, 8, (128, 128), (q, k, v, out)),
        *(router(width, experts) if experts else []),
    ]


def ends(width: int, vocabulary: int, embedding: Q, std: float) -> list[Tensor]:
    return [
        Tensor("token_embd.weight", (vocabulary, width), embedding, std),
        Tensor("output_norm.weight", (width,)),
        Tensor("output.weight", (vocabulary, width), Q.Q6_K),
    ]


def in_layer(index: int, tensors: list[Tensor]) -> list[Tensor]:
    return [replace(t, name=f"blk.{index}.{t.name}") for t in tensors]
