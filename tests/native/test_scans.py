"""The native passes against plain NumPy and Python."""

import numpy as np
import pytest

from pyllama.native import scans

SIZES = [1, 2, 31, 32, 33, 65, 1000]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("size", SIZES)
def test_ranking_with_ties_and_bans(size, dtype):
    rng = np.random.default_rng(size)
    tied = rng.choice([-np.inf, -1, 0, 2.5], size)
    for values in (rng.standard_normal(size), tied, np.arange(size), np.full(size, -np.inf)):
        values = values.astype(dtype)
        for count in (0, 1, 7, 40, size + 1):
            np.testing.assert_array_equal(scans.ranked(values, count), np.argsort(-values, kind="stable")[:count])


@pytest.mark.parametrize("size", SIZES[:-1])
def test_a_fault_is_found_anywhere(size):
    values = np.full(size, np.finfo(np.float32).max, np.float32)
    assert scans.all_finite(values)
    for place in range(size):
        for fault in (np.nan, np.inf, -np.inf):
            assert not scans.all_finite(np.where(np.arange(size) == place, np.float32(fault), values))


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("alphabet", [1, 2, 5, 200])
def test_finding_the_ending(size, alphabet):
    for seed in range(10):
        text = np.random.default_rng(seed).integers(0, alphabet, size).tolist()
        found = [(n, end) for end in range(size) for n in range(1, min(end, 8) + 1) if text[end - n : end] == text[-n:]]
        assert scans.find_ending(np.array(text, np.int32), 8) == max(found, default=(0, 0))[::-1]
