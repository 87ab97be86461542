"""Ordinary attention, read from a file. An architecture picks its options."""

from typing import Literal

from pyllama.models.faults import damaged, unsupported
from pyllama.models.rope import make_rope, read_base
from pyllama.models.spec import Attention, Rope
from pyllama.models.spec_builder import SpecBuilder

# The native step's limits.
HEAD_SIZE_STEP = 16
MAX_HEAD_SIZE = 256


class OrdinaryBuilder:
    def __init__(self, builder: SpecBuilder) -> None:
        self._builder = builder
        self._path = builder.keys.path
        self.keys = keys = builder.keys
        self.tensors = builder.tensors
        self.width = builder.width
        self._heads = keys.integers("attention.head_count")
        self._kv_heads = keys.integers(keys.first_of("attention.head_count_kv", "attention.head_count"))
        # Without a whole quotient there is no default, and the key is required.
        quotient = None if self.width % self._heads[0] else self.width // self._heads[0]
        self.head_size = self._size("attention.key_length", quotient, "head size")
        self._value_size = self._size("attention.value_length", self.head_size, "value size")

    def rope_size(self, name: str = "rope.dimension_count", multiple: int = 2) -> list[int]:
        """For each layer, how many elements of a head are rotated."""
        sizes = self.keys.integers(name, self.head_size, high=self.head_size)
        for size in sizes:
            if size % multiple:
                raise self.keys.wrong(name, size, f"a multiple of {multiple}")
        return sizes

    def window_rope_size(self) -> list[int]:
        """The same for sliding-window layers, which may have a key of their own."""
        return self.rope_size(self.keys.first_of("rope.dimension_count_swa", "rope.dimension_count"))

    def whole_head_rope(self, *, adjacent: bool, factors: bool) -> Rope:
        size = self.head_size
        if (declared := self.keys.integer("rope.dimension_count", size)) != size:
            raise self.keys.wrong("rope.dimension_count", declared, f"the head size, {size},")
        vector = self.tensors.leading("rope_freqs", size // 2) if factors else None
        return make_rope(size, read_base(self.keys), self._builder.scaling, vector, adjacent=adjacent)

    def partial_ropes(self) -> list[Rope]:
        """For each layer, the file's RoPE in the half style, on as much of a head as the file says."""
        base, scaling = read_base(self.keys), self._builder.scaling
        return [make_rope(size, base, scaling, None, adjacent=False) for size in self.rope_size()]

    def listed_windows(self) -> list[int]:
        """For each layer its window or 0, from a list of flags."""
        flags = self.keys.integers("attention.sliding_window_pattern", low=0)
        return [self.keys.integer("attention.sliding_window") if slides else 0 for slides in flags]

    def attention(
        self,
        layer: int,
        rope: Rope | None,
        *,
        window: int = 0,
        score_scale: float | None = None,
        qk_norm: bool = False,
        norms_span_heads: bool = False,
        gate: Literal["head", "element", "in q"] | None = None,
        post_norm: bool = False,
        sinks: bool = False,
        output_scale: float = 1.0,
    ) -> Attention:
        tensors, block, width, size = self.tensors, f"blk.{layer}", self.width, self.head_size
        heads, kv_heads, value_size = self._heads[layer], self._kv_heads[layer], self._value_size
        if window:
            self._require_on_window_layers("attention.key_length_swa", size)
            self._require_on_window_layers("attention.value_length_swa", value_size)
        if heads % kv_heads:
            raise damaged(self._path, f"layer {layer} has {heads} heads, which its {kv_heads} KV heads do not divide")
        q_rows, k_rows, v_rows = heads * size, kv_heads * size, kv_heads * value_size
        if gate == "in q":
            if value_size != size:
                raise self.keys.wrong("attention.value_length", value_size, f"the head size, {size},")
            q_rows *= 2
        parts = {f"{block}.attn_q": q_rows, f"{block}.attn_k": k_rows, f"{block}.attn_v": v_rows}
        if f"{block}.attn_qkv" in tensors:
            q, k, v = tensors.fused(f"{block}.attn_qkv", parts, width)
        else:
            q, k, v = (tensors.projection(name, rows, width) for name, rows in parts.items())
        gate_rows = heads if gate == "head" else heads * value_size
        q_norm_size, k_norm_size = (q_rows, k_rows) if norms_span_heads else (size, size)
        return Attention(
            norm=tensors.vector(f"{block}.attn_norm", width),
            heads=heads,
            kv_heads=kv_heads,
            head_size=size,
            value_size=value_size,
            window=window,
            score_scale=score_scale or size**-0.5,
            q=q,
            k=k,
            v=v,
            output=tensors.projection(f"{block}.attn_output", width, heads * value_size),
            q_norm=tensors.vector(f"{block}.attn_q_norm", q_norm_size) if qk_norm else None,
            k_norm=tensors.vector(f"{block}.attn_k_norm", k_norm_size) if qk_norm else None,
            rope=rope,
            gate=tensors.projection(f"{block}.attn_gate", gate_rows, width) if gate in ("head", "element") else None,
            post_norm=tensors.vector(f"{block}.post_attention_norm", width) if post_norm else None,
            norms_span_heads=norms_span_heads,
            sinks=tensors.vector(f"{block}.attn_sinks", heads) if sinks else None,
            output_scale=output_scale,
            gates_in_q=gate == "in q",
        )

    def _size(self, key: str, default: int | None, what: str) -> int:
        size = self.keys.integer(key, default)
        if size % HEAD_SIZE_STEP or size > MAX_HEAD_SIZE:
            cause = f"its {what} is {size}, but pyllama needs a multiple of {HEAD_SIZE_STEP} up to {MAX_HEAD_SIZE}"
            raise unsupported(self._path, cause)
        return size

    def _require_on_window_layers(self, key: str, size: int) -> None:
        if (declared := self.keys.integer(key, size)) != size:
            raise unsupported(self._path, f"its {key} is {declared}, but pyllama needs {size}, as on full layers")
