"""Every weight type on every instruction set, against a plain dequantization: the gguf package's if it has one."""

import functools

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Q

from pyllama.modelfile.weight_types import IkType, storage
from pyllama.native.runtime import Isa
from tests.support.blocks import TYPES, dequantize, random_weights
from tests.support.ik_types import set_d

each_type = pytest.mark.parametrize("kind", TYPES, ids=lambda kind: kind.name)


def widths(kind):
    return {1: [1, 37, 256, 579], 32: [32, 96, 256, 576], 256: [256, 768]}[storage(kind).block_weights]


def height(kind, rows):
    """The next that the type allows."""
    return rows + -rows % storage(kind).unit_rows


def exact_inputs(kind, tokens, columns, rng):
    """Whole numbers that reach 127 in every block of 32, so that quantizing them loses nothing."""
    inputs = rng.integers(-100, 101, (tokens, columns))
    inputs[:, ::32] = 127
    if isinstance(kind, IkType):  # for some of these, a pair whose sum is beyond 128 would make the step larger too
        inputs[:, 1::2] *= np.where(abs(inputs[:, ::2] + inputs[:, 1::2]) > 128, -1, 1)
    return inputs.astype(np.float32)


def assert_product(products, inputs, weights, tolerance):
    """Against the sum of the terms' sizes. Offsets are multiplied apart, so a row's largest weight sets the scale."""
    expected = inputs.astype(np.float64) @ weights.T
    bound = np.abs(inputs).sum(axis=1)[:, None] * np.abs(weights).max(axis=1)
    assert (np.abs(products - expected) <= tolerance * bound).all()


@each_type
@pytest.mark.parametrize("rows", [1, 15, 33, 67])
def test_against_plain_floats(isa, kind, rows):
    rng = np.random.default_rng(rows)
    for columns in widths(kind):
        stored = random_weights(kind, height(kind, rows), columns, rng)
        weights = dequantize(stored, kind)
        inputs = exact_inputs(kind, 29, columns, rng)
        products, dequantized = Isa(isa).multiply(kind, stored, inputs)
        np.testing.assert_allclose(dequantized, weights, rtol=1e-6, atol=1e-6)
        assert_product(products, inputs, weights, 1e-6)


@each_type
def test_a_panel_is_as_large_as_its_rows(isa, kind):
    lanes = Isa(isa).lanes
    assert (
        Isa(isa).panel_bytes(kind, 768) == Isa(isa).file_bytes(kind, lanes, 768) == storage(kind).nbytes((lanes, 768))
    )


@each_type
def test_any_number_of_tokens_gives_the_same_bits(isa, kind):
    rng = np.random.default_rng(0)
    columns = widths(kind)[-1]
    stored = random_weights(kind, height(kind, 43), columns, rng)
    inputs = rng.standard_normal((140, columns), np.float32)
    together, weights = Isa(isa).multiply(kind, stored, inputs)
    assert_product(together, inputs, weights, 2e-3)
    for tokens in range(1, 27):
        np.testing.assert_array_equal(Isa(isa).multiply(kind, stored, inputs[-tokens:])[0], together[-tokens:])


@functools.cache
def extreme_weights(kind):
    """The first rows have one value in as many bytes as leaves their weights moderate."""
    stored = random_weights(kind, 32, 256, np.random.default_rng(1))
    if storage(kind).block_weights == 1:
        return stored
    if isinstance(kind, IkType):
        stored[:16] = np.repeat([0xFF, 0x80, 0x7F, 0x00], 4)[:, None]
        set_d(stored, kind, lambda shape: np.full(shape, 0.01))
        return stored
    for row, byte in enumerate([0xFF, 0x80, 0x7F, 0x00]):
        for at in range(stored.shape[1]):
            trial = stored[row].copy()
            trial[at] = byte
            with np.errstate(all="ignore"):
                if np.abs(dequantize(trial, kind)).max() < 1000:
                    stored[row] = trial
    return stored


@each_type
@pytest.mark.parametrize("size", [1e-12, 1.0, 1e12])
def test_extremes_do_not_overflow(isa, kind, size):
    """Equal inputs against equal weights are the worst case for the 16-bit sums; 1e12 is beyond an fp16 scale."""
    stored = extreme_weights(kind)
    inputs = np.array([[size] * 256, [-size] * 256, [size, -size] * 128, [0] * 256], np.float32)
    assert_product(Isa(isa).multiply(kind, stored, inputs)[0], inputs, dequantize(stored, kind), 1e-5)


@pytest.mark.parametrize("kind", IkType, ids=lambda kind: kind.name)
def test_the_largest_pairs_do_not_saturate(isa, kind):
    """Without VNNI, two products with unsigned bytes share 16 bits. These inputs reach the bound that allows it."""
    stored = extreme_weights(kind)
    exact = np.array([[127, 1] * 128, [-1, -127] * 128, [127, 0, 64, 64] * 64], np.float32)
    exact *= np.arange(256) % 32 < 16  # which keeps a sub-block's sum within its own bound
    assert_product(Isa(isa).multiply(kind, stored, exact)[0], exact, dequantize(stored, kind), 1e-5)


@pytest.mark.parametrize("kind", [Q.F16, Q.Q8_0, Q.Q4_K, IkType.IQ4_K], ids=lambda kind: kind.name)
@pytest.mark.parametrize("fault", [np.nan, np.inf])
def test_a_faulty_input_is_not_quantized_away(isa, kind, fault):
    inputs = np.ones((2, 256), np.float32)
    inputs[1, 77] = fault
    products, _ = Isa(isa).multiply(kind, random_weights(kind, 5, 256, np.random.default_rng(2)), inputs)
    assert np.isfinite(products[0]).all()
    assert not np.isfinite(products[1]).any()


def test_every_fp16_number(isa):
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16).reshape(256, 256)
    _, floats = Isa(isa).multiply(Q.F16, halves.view(np.uint8), np.zeros((1, 256), np.float32))
    np.testing.assert_array_equal(floats, halves.astype(np.float32))
