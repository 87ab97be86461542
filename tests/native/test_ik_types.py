"""ik_llama.cpp's own types, against that program's conversion to F32, as `tools.record_ik_types` recorded it."""

import numpy as np
import pytest

from pyllama.modelfile.weight_types import IkType
from pyllama.native.runtime import Isa
from tests.support.ik_types import GAINS, RECORD, dequantize

each_type = pytest.mark.parametrize("kind", IkType, ids=lambda kind: kind.name)


def assert_as_recorded(kind, dequantize_stored, roundings):
    with np.load(RECORD) as record:
        stored, expected = record[f"{kind.name} stored"], record[f"{kind.name} floats"]
    floats = dequantize_stored(stored, expected.shape[1])
    if kind == IkType.IQ6_K:
        # The conversion takes its values from a cubic, which the table rounds. One step is d times the group's scale.
        blocks = stored.reshape(-1, 212)
        steps = np.abs(blocks[:, :2].copy().view("<f2").astype(np.float32) * blocks[:, 4:20].view(np.int8))
        assert (np.abs(floats - expected).reshape(-1, 16, 16) <= 0.5 * steps[..., None]).all()
    else:
        roundings += 4 * (kind in GAINS)
        np.testing.assert_allclose(floats, expected * GAINS.get(kind, 1), rtol=roundings * 2**-24, atol=0)


@each_type
def test_the_plain_dequantizer(kind):
    assert_as_recorded(kind, lambda stored, _: dequantize(stored, kind), roundings=0)


@each_type
def test_the_kernels(isa, kind):
    """They round d * (scale * value) once, where the peer rounds (d * scale) * value twice."""

    def by_kernels(stored, columns):
        return Isa(isa).multiply(kind, stored, np.zeros((1, columns), np.float32))[1]

    assert_as_recorded(kind, by_kernels, roundings=3)


def test_interleaved_rows_come_in_fours(isa):
    with pytest.raises(ValueError, match="do not match their type"):
        Isa(isa).multiply(IkType.IQ4_K_R4, np.zeros((6, 144), np.uint8), np.zeros((1, 256), np.float32))
