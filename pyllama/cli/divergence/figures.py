"""The figures of `--kl-divergence`. They are labelled and laid out as llama-perplexity's, which scripts read."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pyllama.cli.divergence.base_file import DEPTH, LogProbs

HEADING = (
    "chunk             PPL               ln(PPL(Q)/PPL(base))          KL Divergence              "
    "Δp RMS            Same top p"
)


class Comparison(NamedTuple):
    """At one token of the text. A loss is its negative log-probability."""

    loss: float
    base_loss: float
    divergence: float
    same_top: bool


def compare(log_probs: LogProbs, base: LogProbs, token: int) -> Comparison:
    kept = base > -DEPTH  # the others may have been raised to the file's floor
    divergence = (np.exp(base[kept]) * (base[kept] - log_probs[kept])).sum(dtype=np.float64)
    return Comparison(-float(log_probs[token]), -float(base[token]), divergence, log_probs.argmax() == base.argmax())


class _Estimate(NamedTuple):
    value: float
    error: float

    def exp(self) -> "_Estimate":
        return _Estimate(float(np.exp(self.value)), float(np.exp(self.value)) * self.error)

    def text(self, width: int, digits: int, error_width: int | None = None, times: int = 1) -> str:
        return f"{self.value * times:{width}.{digits}f} ± {self.error * times:{error_width or width}.{digits}f}"


def _mean(samples: NDArray[np.float64]) -> _Estimate:
    return _Estimate(float(samples.mean()), float(samples.std()) / math.sqrt(max(1, len(samples) - 1)))


class Figures:
    def __init__(self, comparisons: NDArray[np.float64]) -> None:
        """A row for each token, with the columns of a Comparison."""
        self._losses, self._base_losses, self._divergences, same_top = comparisons.T
        self._changes = np.exp(-self._losses) - np.exp(-self._base_losses)  # of the right token's probability
        self._perplexity = _mean(self._losses).exp()
        self._log_ratio = _mean(self._losses - self._base_losses)
        self._divergence, self._same_top = _mean(self._divergences), _mean(same_top)
        square = _mean(self._changes**2)
        root = math.sqrt(square.value)
        self._rms_change = _Estimate(root, square.error / (2 * root) if root else 0)

    def line(self, chunks: int) -> str:
        cells = (
            f"{chunks:4}", self._perplexity.text(9, 4), self._log_ratio.text(10, 5), self._divergence.text(10, 5),
            f"{self._rms_change.text(6, 3, times=100)} %", f"{self._same_top.text(6, 3, times=100)} %",
        )  # fmt: skip
        return "    ".join(cells)

    def summary(self) -> Iterator[str]:
        ours, base = self._perplexity, _mean(self._base_losses).exp()
        # To first order, a perplexity moves by itself times the move of its mean loss.
        gap = _Estimate(
            ours.value - base.value, _mean(ours.value * self._losses - base.value * self._base_losses).error
        )
        varied = self._losses.std() and self._base_losses.std()
        correlation = np.corrcoef(self._losses, self._base_losses)[0, 1] if varied else math.nan
        yield "\n====== Perplexity statistics ======"
        yield f"Mean PPL(Q)                   : {ours.text(10, 6)}"
        yield f"Mean PPL(base)                : {base.text(10, 6)}"
        yield f"Cor(ln(PPL(Q)), ln(PPL(base))): {100 * correlation:6.2f}%"
        yield f"Mean ln(PPL(Q)/PPL(base))     : {self._log_ratio.text(10, 6)}"
        yield f"Mean PPL(Q)/PPL(base)         : {self._log_ratio.exp().text(10, 6)}"
        yield f"Mean PPL(Q)-PPL(base)         : {gap.text(10, 6)}"
        yield "\n====== KL divergence statistics ======"
        yield f"Mean    KLD: {self._divergence.text(10, 6)}"
        for label, value in _percentiles(self._divergences, (99.9, 99, 95, 90, 50, 10, 5, 1, 0.1)):
            yield f"{label} KLD: {value:10.6f}"
        yield "\n====== Token probability statistics ======"
        yield f"Mean    Δp: {_mean(self._changes).text(6, 3, 5, times=100)} %"
        for label, value in _percentiles(self._changes, (99.9, 99, 95, 90, 75, 50, 25, 10, 5, 1, 0.1)):
            yield f"{label} Δp: {100 * value:6.3f}%"
        yield f"RMS Δp    : {self._rms_change.text(6, 3, 5, times=100)} %"
        yield f"Same top p: {self._same_top.text(6, 3, 5, times=100)} %"


def _percentiles(samples: NDArray[np.float64], between: Sequence[float]) -> Iterator[tuple[str, float]]:
    names: dict[float, str] = {100: "Maximum", 50: "Median ", 0: "Minimum"}
    for percent in (100, *between, 0):
        yield names.get(percent, f"{percent:4.1f}%  "), float(np.percentile(samples, percent))
