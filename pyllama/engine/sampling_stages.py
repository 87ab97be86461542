"""The stages of the sampling chain. Each sees only the survivors of the one before, and changes nothing in place."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pyllama.errors import EngineError

Logits = NDArray[np.floating[Any]]
Indices = NDArray[np.intp]

_COLUMNS = 1024  # of the grid in `_contenders`: a row stays in the first-level cache


class Candidates(NamedTuple):
    ids: Indices  # always ascending, so that a tie goes to the lower id at any point of the chain
    logits: Logits

    def keep(self, indices: Indices) -> "Candidates":
        """The candidates at these ascending indices."""
        return Candidates(self.ids[indices], self.logits[indices])

    def gaps(self) -> NDArray[np.float64]:
        """Each logit less the highest."""
        return _less(self.logits, self.logits[self.logits.argmax()])  # on a few dozen values, quicker than max()

    def draw(self, uniform: float) -> int:
        """The token on which a number in [0, 1) falls, along the running sum of the probabilities."""
        running = _cumulative(self.gaps())
        return int(self.ids[running.searchsorted(uniform * running[-1], side="right")])


Stage = Callable[[Candidates, Sequence[int]], Candidates]  # (survivors, history) -> survivors


def top_k(count: int) -> Stage:
    return lambda candidates, _: candidates.keep(np.sort(ranked(candidates.logits, count)))


def top_p(share: float) -> Stage:
    """Keeps the likeliest tokens, up to and including the one at which their probabilities reach `share`."""

    def stage(candidates: Candidates, _: Sequence[int]) -> Candidates:
        # Sorting values is many times quicker than ranking indices, which counts when top-k is off.
        logits = candidates.logits
        falling = np.sort(logits)[::-1]
        running = _cumulative(_less(falling, falling[0]))
        last = running.searchsorted(share * running[-1])
        kept = (logits >= falling[last]).nonzero()[0]
        if surplus := len(kept) - 1 - int(last):  # tokens that tie with the last one
            kept = np.delete(kept, (logits[kept] == falling[last]).nonzero()[0][-surplus:])
        return candidates.keep(kept)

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
    indices = _contenders(logits, count)
    order: Indices = indices[(-logits[indices]).argsort(kind="stable")[:count]]
    return order


def _contenders(logits: Logits, count: int) -> Indices:
    """Ascending indices that include the `count` highest logits, and few others.

    Seen as a grid, the logits give their column maxima in one vector pass. At least `count` logits reach the count-th
    highest of those, and only the columns that reach it need a second look. Partitioning all would cost far more.
    """
    if count > _COLUMNS // 2:
        return np.flatnonzero(logits >= np.partition(logits, -count)[-count])
    whole = len(logits) // _COLUMNS * _COLUMNS
    grid = logits[:whole].reshape(-1, _COLUMNS)
    maxima = grid.max(axis=0)
    floor = np.sort(maxima)[-count]
    columns = (maxima >= floor).nonzero()[0]
    rows, places = divmod((grid.take(columns, axis=1) >= floor).ravel().nonzero()[0], len(columns))
    return np.concatenate((rows * _COLUMNS + columns[places], whole + (logits[whole:] >= floor).nonzero()[0]))


def _less(logits: Logits, peak: float) -> NDArray[np.float64]:
    if peak == -math.inf:
        raise EngineError("every token that the model could choose is banned")
    gaps = logits.astype(np.float64)
    gaps -= float(peak)
    return gaps


def _cumulative(gaps: NDArray[np.float64]) -> NDArray[np.float64]:
    """Overwrites `gaps` with the running sum of the probabilities, scaled so that the highest probability is 1."""
    return np.add.accumulate(np.exp(gaps, out=gaps), out=gaps)
