"""A recurrent layer, read from a file."""

from pyllama.models.faults import unsupported
from pyllama.models.spec import Recurrence
from pyllama.models.spec_builder import SpecBuilder

# The native step's limits.
HEAD_SIZES = (16, 32, 64, 128, 256)
MAX_HEADS = 4096
MAX_CONV_SIZE = 8


class RecurrentBuilder:
    def __init__(self, builder: SpecBuilder, *, tiled: bool) -> None:
        keys = builder.keys
        self._tensors = builder.tensors
        self._width = builder.width
        self._tiled = tiled
        self._size = keys.integer("ssm.state_size")
        if self._size not in HEAD_SIZES:
            sizes = f"a power of two from {HEAD_SIZES[0]} to {HEAD_SIZES[-1]}"
            raise unsupported(keys.path, f"its ssm.state_size is {self._size}, but pyllama needs {sizes}")
        self._conv_size = keys.integer("ssm.conv_kernel", high=MAX_CONV_SIZE)
        self._key_heads = keys.integer("ssm.group_count", high=MAX_HEADS)
        self._value_heads = keys.integer("ssm.time_step_rank", high=MAX_HEADS)
        if self._value_heads % self._key_heads:
            raise keys.wrong("ssm.time_step_rank", self._value_heads, f"a multiple of {self._key_heads}")
        if (inner := keys.integer("ssm.inner_size")) != self._value_heads * self._size:
            raise keys.wrong("ssm.inner_size", inner, str(self._value_heads * self._size))

    def recurrence(self, layer: int) -> Recurrence:
        tensors, block, width, heads = self._tensors, f"blk.{layer}", self._width, self._value_heads
        values = heads * self._size
        channels = 2 * self._key_heads * self._size + values
        # Files whose value heads are tiled have each of the four projections apart. The others group some by key head.
        if not self._tiled and f"{block}.ssm_in" in tensors:
            qkv, gate = tensors.table(f"{block}.ssm_in", channels + values, width), None
        else:
            qkv = tensors.table(f"{block}.attn_qkv", channels, width)
            gate = tensors.table(f"{block}.attn_gate", values, width)
        return Recurrence(
            norm=tensors.vector(f"{block}.attn_norm", width),
            key_heads=self._key_heads,
            value_heads=heads,
            head_size=self._size,
            tiled=self._tiled,
            qkv=qkv,
            gate=gate,
            beta=tensors.table(f"{block}.ssm_beta", heads, width)
            if self._tiled
            else tensors.table(f"{block}.ssm_ba", 2 * heads, width),
            alpha=tensors.table(f"{block}.ssm_alpha", heads, width) if self._tiled else None,
            conv=tensors.columns(f"{block}.ssm_conv1d", self._conv_size, channels),
            decay=tensors.vector(f"{block}.ssm_a", heads, suffix=""),
            decay_bias=tensors.vector(f"{block}.ssm_dt", heads, "bias"),
            head_norm=tensors.vector(f"{block}.ssm_norm", self._size),
            output=tensors.table(f"{block}.ssm_out", width, values),
        )
