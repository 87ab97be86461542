"""A plain dequantizer for ik_llama.cpp's own types. tests/native/test_ik_types.py holds it to that program's results.

In every type, weight = (d * scale) * value. The functions here take an array of blocks and give scales and values.
"""

from pathlib import Path

import numpy as np
from gguf import quants

from pyllama.modelfile.weight_types import IkType, storage

RECORD = Path(__file__).parents[1] / "fixtures" / "ik_types.npz"
# That program's kernels enlarge these types, and its conversion to F32 does not.
GAINS = {IkType.IQ2_KT: 1.05, IkType.IQ3_KT: 1.01}


def _numbers(text):
    return np.array(text.split(), np.int32)


TABLES = {
    2: _numbers("-31 -13 1 17"),
    3: _numbers("-63 -40 -23 -10 1 13 28 47"),
    4: np.array(quants.IQ4_NL.kvalues, np.int32),
    5: _numbers("-126 -114 -103 -92 -83 -74 -65 -57 -50 -43 -36 -30 -24 -18 -12 -6 -1 5 11 17 23 29 36 43 51 59 68 77 "
                "87 97 109 121"),
    6: np.round(np.polyval([0.0011972, -0.11218, 6.2568, -127], np.arange(64))).astype(np.int32),
}  # fmt: skip
SHIFTS = {2: 5, 3: 4, 4: 4, 5: 2, 6: 1}
PAIRS = _numbers("02 05 10 13 15 17 21 22 24 25 26 30 34 35 37 42 43 44 45 46 51 52 53 54 55 60 62 64 66 67 72 75")

WEIGHT = np.arange(256)
GROUP, SUB = WEIGHT // 16, WEIGHT // 32


class Blocks:
    """Offsets and field numbers are arrays with an entry for each weight of a block."""

    def __init__(self, data):
        self.data = data.astype(np.int32)

    def byte(self, at):
        return self.data[:, at]

    def short(self, at):
        return self.byte(at) | self.byte(at + 1) << 8

    def field(self, at, width, period, n):
        """The fields fill the lowest bits of `period` bytes in turn, then their next bits, then the next bytes."""
        return self.byte(at + n * width // (8 * period) * period + n % period) >> n // period * width % 8 & 2**width - 1


def _odd_scale_and_flag(code):
    return (code & 254) - 127, code & 1


def _plain_groups(name, b):
    """Scales and flags."""
    if name == "IQ2_KS":
        return b.field(2, 4, 1, SUB) + 16 * b.field(1, 1, 1, SUB) - 16, b.field(0, 1, 1, SUB)
    if name == "IQ3_KS":
        return b.field(2, 4, 4, SUB) + 16 * b.field(0, 1, 1, SUB) - 16, b.field(1, 1, 1, SUB)
    if name.endswith("_KS"):
        return _odd_scale_and_flag(b.byte(SUB))
    return _sixteen_groups(name, lambda at, width: b.field(at, width, 1, GROUP))


def _sixteen_groups(name, array):
    if name == "IQ2_K":
        return array(4, 4) - 8, array(2, 1)
    if name == "IQ3_K":
        return (2 * array(6, 4) + 1) * (1 - 2 * array(4, 1)), array(2, 1)
    if name == "IQ6_K":
        return array(4, 8).astype(np.int8), array(2, 1)
    return array(8, 4) + 16 * array(4, 2) - 32, array(2, 1)


def _table(name, b):
    bits = int(name[2])
    low, at = 2 if bits < 4 else 4, b.data.shape[1] - 32 * bits
    index = b.field(at, low, 16 if bits == 4 else 32, WEIGHT)
    if bits > low:
        index += b.field(at + 32 * low, bits - low, 32, WEIGHT) << low
    scale, flag = _plain_groups(name, b)
    return scale, TABLES[bits][index] + SHIFTS[bits] * flag


def _interleaved_table(name, b, row):
    bits, column = int(name[2]), WEIGHT % 32
    at, place = b.data.shape[1] - 128 * bits, 4 * row + column % 4
    if bits < 4:
        low, quad = 2, column // 4
        index = b.field(at + 16 * GROUP + 4 * row, 2, 4, WEIGHT % 16)
    else:
        low, quad = 4, column // 8 + column // 4 % 2 * 4
        index = b.byte(at + 64 * SUB + quad // 2 * 16 + place) >> quad % 2 * 4 & 15
    if bits > low:
        index += (b.byte(at + 128 * low + 16 * SUB + place) >> quad & 1) << low
    if name.endswith("_KS"):
        scale, flag = _odd_scale_and_flag(b.byte(4 * SUB + row))
    else:
        scale, flag = _sixteen_groups(name, lambda at, width: b.field(4 * at, width, 8 * width, 4 * GROUP + row))
    return scale, TABLES[bits][index] + SHIFTS[bits] * flag


def _iq4_kss(b):
    scale, flag = _odd_scale_and_flag(sum((b.byte(16 * SUB + 2 * i) & 1) << i for i in range(8)))
    words = b.short(np.arange(0, 128, 2)) & ~1
    decoded = Blocks(np.ascontiguousarray(words ^ words >> 1, "<u2").view(np.uint8))
    return scale, TABLES[4][decoded.field(0, 4, 16, WEIGHT)] + SHIFTS[4] * flag


def _iq2_kl(b):
    pair = PAIRS[b.field(6, 4, 16, WEIGHT // 2) + 16 * b.field(70, 1, 16, WEIGHT // 2)]
    scale = b.field(2, 4, 4, SUB) + 16 * b.field(0, 2, 1, SUB) - 32
    return scale, TABLES[3][np.where(WEIGHT % 2, pair % 10, pair // 10)]


def _q6_0(b):
    i = WEIGHT[:32]
    return 1, b.field(10, 4, 16, i) + 16 * (b.byte(2 + i % 8) >> i // 8 % 2 * 4 + i // 16 * 2 & 3) - 32


def _generate(seed, run_length):
    powers = np.array([pow(0xCBAC1FED, int(i) % run_length + 1, 2**32) for i in WEIGHT], np.uint32)
    state = (seed + 4096).astype(np.uint32) * powers
    return sum(state >> 8 * i & 63 for i in range(4)).astype(np.int32) - 126


def _trellis(name, b):
    run = WEIGHT // 8
    if name == "IQ1_KT":
        seed = b.byte(8 + run) + 256 * b.field(40, 4, 16, run) + 4096 * (b.byte(SUB) >> 4 + run % 4 & 1)
        return TABLES[4][b.byte(SUB) & 15], _generate(seed, 8)
    if name == "IQ4_KT":
        run, shared = WEIGHT // 4, b.short(4 * SUB) | b.short(4 * SUB + 2) << 16
        seed = b.byte(32 + run) + 256 * b.field(96, 4, 32, run) + 4096 * (shared >> 8 + run % 8 * 3 & 7)
        return (shared & 255) // 2 - 64, _generate(seed + 32768 * (shared & 1), 4)
    scale, value = b.field(0, 4, 4, SUB), _generate(b.short(4 + 2 * run), 8)
    if name == "IQ2_KT":
        return TABLES[4][scale], value
    return scale, np.abs(value) * (1 - 2 * b.field(68, 1, 32, WEIGHT))


def _iq1(name, b, row):
    quants.IQ1_S.init_grid()
    run, group = WEIGHT[:32] // 8, GROUP[:32]
    if name == "IQ1_S":
        code = b.short(np.full(32, 16 + 2 * row))
        scale, high, minus = 2 * (code >> 12 & 7) + 1, code >> 3 * run & 7, code >> 15
    else:
        code = b.field(16 + 4 * group + row, 4, 1, run % 2)
        scale, high, minus = b.field(24 + row, 4, 1, group), code & 7, code >> 3
    level = quants.IQ1_S.grid.reshape(-1, 8)[b.byte(4 * run + row) + 256 * high, WEIGHT[:32] % 8]
    return scale, level + (1 - 2 * minus) / 8


def _integers(name, b, row):
    if name.endswith("_R4"):
        return (_iq1 if name.startswith("IQ1") else _interleaved_table)(name.removesuffix("_R4"), b, row)
    if special := {"IQ4_KSS": _iq4_kss, "IQ2_KL": _iq2_kl, "Q6_0": _q6_0}.get(name):
        return special(b)
    return (_trellis if name.endswith("_KT") else _table)(name, b)


def dequantize(stored, kind):
    """The floats of an array of bytes with a row for each row of weights."""
    sizes = storage(kind)
    together, head = sizes.unit_rows, sizes.head_bytes
    units = stored.reshape(-1, together * stored.shape[-1])
    blocks = units[:, together * head :].reshape(-1, together * sizes.block_bytes)
    if head:
        d = units[:, : together * head].copy().view(f"<f{head}").repeat(len(blocks) // len(units), axis=0)
    else:
        d = blocks[:, : together * 2].copy().view("<f2")
    d = d.astype(np.float32) * np.float32(GAINS.get(kind, 1))
    rows = []
    for row in range(together):
        scale, value = _integers(kind.name, Blocks(blocks), row)
        rows.append((d[:, [row]] * np.float32(scale) * np.float32(value)).reshape(len(units), -1))
    return np.stack(rows, axis=1).reshape(*stored.shape[:-1], -1)


def set_d(stored, kind, d):
    """Gives all of a matrix's floats new values, from a function of their array's shape."""
    sizes = storage(kind)
    units = stored.reshape(-1, sizes.unit_rows * stored.shape[-1])
    holders = units if sizes.head_bytes else units.reshape(-1, sizes.unit_rows * sizes.block_bytes)
    width = sizes.head_bytes or 2
    holders[:, : sizes.unit_rows * width] = d((len(holders), sizes.unit_rows)).astype(f"<f{width}").view(np.uint8)
