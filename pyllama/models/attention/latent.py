"""Latent attention and its indexer, read from a file."""

import math
from dataclasses import replace

from gguf import GGMLQuantizationType

from pyllama.modelfile.weight_types import storage
from pyllama.models.faults import unsupported
from pyllama.models.keys import MAX_SCALE, Keys
from pyllama.models.rope import MAGNITUDE, make_rope, read_base
from pyllama.models.spec import Indexer, IndexKey, LatentAttention, Matrix, Rope
from pyllama.models.spec_builder import SpecBuilder
from pyllama.models.tensors import transposed

# The native step's limits.
MAX_HEADS = 4096
MAX_LATENT_SIZE = 1024  # also of a head's value, and of the part of its key that is not rotated
MAX_HEAD_SIZE = 256  # of the rotated part, and of an indexer's head
MAX_CHOSEN = 1 << 16
ROW_STEP = 32  # cached rows are whole blocks of Q8_0
VALUE_STEP = 16  # a head's value is whole panels

LOG_MULTIPLIER = "rope.scaling.yarn_log_multiplier"
USUAL_LOG_MULTIPLIER = 0.1
INDEXER_EPSILON = 1e-6  # no key holds it


class LatentBuilder:
    def __init__(self, builder: SpecBuilder, *, any_log_multiplier: bool = False) -> None:
        self._builder = builder
        self._keys = keys = builder.keys
        self._tensors = builder.tensors
        self._width = builder.width
        self._heads = keys.integers("attention.head_count", high=MAX_HEADS)
        self._q_rank = keys.integer("attention.q_lora_rank", 0, low=0)
        self._latent_size = read_size(keys, "attention.kv_lora_rank", ROW_STEP, MAX_LATENT_SIZE)
        self._rotated_size = rotated = read_size(keys, "rope.dimension_count", 2, MAX_HEAD_SIZE)
        # Newer files keep the size of a cached row under the usual keys.
        key_size = keys.first_of("attention.key_length_mla", "attention.key_length")
        self._plain_size = keys.integer(key_size, low=rotated + 1, high=rotated + MAX_LATENT_SIZE) - rotated
        value_size = keys.first_of("attention.value_length_mla", "attention.value_length")
        self._value_size = read_size(keys, value_size, VALUE_STEP, MAX_LATENT_SIZE)
        # YaRN's magnitude is not in the rotation, but in the scale of the whole score.
        self._rope = replace(make_rope(rotated, read_base(keys), builder.scaling, None, adjacent=True), magnitude=1.0)
        magnitude = _yarn_magnitude(builder, any_log_multiplier)
        self._score_scale = magnitude**2 / math.sqrt(self._plain_size + rotated)

    def attention(self, layer: int) -> LatentAttention:
        keys, tensors, block, width = self._keys, self._tensors, f"blk.{layer}", self._width
        heads, latent_size, rank = self._heads[layer], self._latent_size, self._q_rank
        q_rows = heads * (self._plain_size + self._rotated_size)
        head_keys, head_values = self._expansions(block, heads)
        temperature = keys.number("attention.temperature_scale", 0.0, low=0, high=MAX_SCALE)
        return LatentAttention(
            norm=tensors.vector(f"{block}.attn_norm", width),
            heads=heads,
            latent_size=latent_size,
            plain_size=self._plain_size,
            rotated_size=self._rotated_size,
            score_scale=self._score_scale,
            temperature=temperature,
            temperature_length=keys.integer("attention.temperature_length") if temperature else 1,
            compress_q=tensors.table(f"{block}.attn_q_a", rank, width) if rank else None,
            q_norm=tensors.vector(f"{block}.attn_q_a_norm", rank) if rank else None,
            q=tensors.table(f"{block}.attn_q_b" if rank else f"{block}.attn_q", q_rows, rank or width),
            kv=tensors.table(f"{block}.attn_kv_a_mqa", latent_size + self._rotated_size, width),
            kv_norm=tensors.vector(f"{block}.attn_kv_a_norm", latent_size),
            keys=head_keys,
            values=head_values,
            output=tensors.table(f"{block}.attn_output", width, heads * self._value_size),
            rope=self._rope,
        )

    def sparse_attention(self, layer: int, *, chooses: bool, adjacent: bool) -> LatentAttention:
        """A layer that does not choose uses the last choice again. `adjacent` is the style of the indexer's RoPE."""
        keys, tensors, name = self._keys, self._tensors, f"blk.{layer}.indexer"
        attention = replace(self.attention(layer), chosen=keys.integer("attention.indexer.top_k", high=MAX_CHOSEN))
        if not chooses:
            tensors.skip(name)
            return attention
        indexer = read_indexer(self._builder, layer, replace(self._rope, adjacent=adjacent))
        size = indexer.head_size
        key = IndexKey(
            k=tensors.table(f"{name}.attn_k", size, self._width),
            norm=tensors.vector(f"{name}.k_norm", size),
            bias=tensors.vector(f"{name}.k_norm", size, "bias"),
            epsilon=INDEXER_EPSILON,
        )
        return replace(attention, indexer=indexer, index_key=key)

    def _expansions(self, block: str, heads: int) -> tuple[Matrix, Matrix]:
        """Each head's key matrix, transposed, and its value matrix."""
        tensors, latent, plain, value = self._tensors, self._latent_size, self._plain_size, self._value_size
        if f"{block}.attn_k_b" in tensors or f"{block}.attn_kv_b" not in tensors:
            tensors.skip(f"{block}.attn_kv_b")  # ik_llama.cpp's converter writes both forms
            keys = tensors.stack(f"{block}.attn_k_b", heads, latent, plain)
            return keys, tensors.stack(f"{block}.attn_v_b", heads, value, latent)
        both = tensors.stack(f"{block}.attn_kv_b", heads, plain + value, latent)
        return _absorbable(replace(both, rows=plain)), replace(both, first_row=plain, rows=value)


def read_indexer(builder: SpecBuilder, layer: int, rope: Rope) -> Indexer:
    keys, name = builder.keys, f"blk.{layer}.indexer"
    heads = keys.integer("attention.indexer.head_count", high=MAX_HEADS)
    size = read_size(keys, "attention.indexer.key_length", ROW_STEP, MAX_HEAD_SIZE, low=2 * len(rope.frequencies))
    q = builder.tensors.table(f"{name}.attn_q_b", heads * size, keys.integer("attention.q_lora_rank"))
    return Indexer(heads, size, q, builder.tensors.table(f"{name}.proj", heads, builder.width), rope)


def read_size(keys: Keys, name: str, step: int, high: int, low: int = 1) -> int:
    size = keys.integer(name, low=low)
    if size % step or size > high:
        raise unsupported(keys.path, f"its {name} is {size}, but pyllama needs a multiple of {step} up to {high}")
    return size


def _absorbable(matrix: Matrix) -> Matrix:
    """Blocks of quantized weights run along the other axis afterwards, so it gets a type that loses next to nothing."""
    kind = matrix.tensor.type
    if storage(kind).block_weights > 1:
        kind = GGMLQuantizationType.F16 if matrix.rows % ROW_STEP else GGMLQuantizationType.Q8_0
    return transposed(matrix, (matrix.experts, matrix.columns, matrix.rows), kind)


def _yarn_magnitude(builder: SpecBuilder, any_log_multiplier: bool) -> float:
    """Refuses the cases in which llama.cpp and the makers' code differ, since it is not known which a file means."""
    keys, scaling = builder.keys, builder.scaling
    if scaling.magnitude != 1:
        raise unsupported(keys.path, f"its {MAGNITUDE} is {scaling.magnitude:g}, but latent attention needs 1")
    if scaling.factor == 1:
        return 1.0
    if not scaling.yarn:
        raise unsupported(keys.path, "its RoPE is scaled linearly, but latent attention allows only YaRN")
    multiplier = keys.number(LOG_MULTIPLIER, 0.0, low=0, high=1)
    if multiplier == 0:
        raise unsupported(keys.path, f"it has YaRN without {LOG_MULTIPLIER}, which latent attention needs")
    if not any_log_multiplier and not math.isclose(multiplier, USUAL_LOG_MULTIPLIER, rel_tol=1e-6):
        cause = f"its {LOG_MULTIPLIER} is {multiplier:g}, but this architecture needs {USUAL_LOG_MULTIPLIER}"
        raise unsupported(keys.path, cause)
    return 1 + multiplier * math.log(scaling.factor)
