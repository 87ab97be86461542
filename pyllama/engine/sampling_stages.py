"""The stages of the sampling chain. Each sees only the survivors of the one before, and changes nothing in place."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pyllama.errors import EngineError

Logits = NDArray[np.floating[Any]]
Indices = NDArray[np.intp]

_COLUMNS = 2048  # of the grid in `ranked`: a row stays in the first-level cache


class Candidates(NamedTuple):
    ids: Indices  # always ascending, so that a tie goes to the lower id at any point of the chain
    logits: Logits

    def keep(self, indices: Indices) -> "Candidates":
        indices = np.sort(indices)
        return Candidates(self.ids[indices], self.logits[indices])

    def gaps(self) -> NDArray[np.float64]:
        """Each logit less the highest."""
        peak = self.logits.max()
        if peak == -math.inf:
            raise EngineError("every token that the model could choose is banned")
        gaps: NDArray[np.float64] = np.subtract(self.logits, peak, dtype=np.float64)
        return gaps

    def weights(self) -> NDArray[np.float64]:
        """The probabilities, scaled so that the highest is 1."""
        return np.exp(self.gaps())


Stage = Callable[[Candidates, Sequence[int]], Candidates]  # (survivors, history) -> survivors


def top_k(count: int) -> Stage:
    return lambda candidates, _: candidates.keep(ranked(candidates.logits, count))


def top_p(share: float) -> Stage:
    """Keeps the likeliest tokens, up to and including the one at which their probabilities reach `share`."""

    def stage(candidates: Candidates, _: Sequence[int]) -> Candidates:
        weights = candidates.weights()
        wanted = share * weights.sum()
        count = 256  # a few tokens usually hold the mass, so rank no more than it takes
        while True:
            order = ranked(candidates.logits, count)
            last = weights[order].cumsum().searchsorted(wanted)
            if last < len(order) or len(order) == len(weights):
                return candidates.keep(order[: last + 1])
            count *= 16

    return stage


def min_p(ratio: float) -> Stage:
    """Keeps the tokens that are at least `ratio` times as likely as the best."""
    floor = math.log(ratio)
    return lambda candidates, _: candidates.keep((candidates.gaps() >= floor).nonzero()[0])


def temperature(value: float) -> Stage:
    divisor = max(float(value), 1e-200)  # any smaller could overflow, and would choose the same token
    return lambda candidates, _: Candidates(candidates.ids, candidates.gaps() / divisor)


def ranked(logits: Logits, count: int) -> Indices:
    """The indices of the `count` highest logits, highest first, and the lower index first among equals."""
    if count == 1:
        return np.array([logits.argmax()])
    if len(logits) <= max(count, _COLUMNS):
        return (-logits).argsort(kind="stable")[:count]
    # Seen as a grid, the logits give their column maxima in one vector pass. The count-th highest of those is a floor
    # that at least `count` logits reach and few others do, at a tenth of the cost of partitioning them all.
    pool = logits
    if count <= _COLUMNS // 2:
        pool = logits[: len(logits) // _COLUMNS * _COLUMNS].reshape(-1, _COLUMNS).max(axis=0)
    indices: Indices = (logits >= np.partition(pool, -count)[-count]).nonzero()[0]
    return indices[(-logits[indices]).argsort(kind="stable")[:count]]
