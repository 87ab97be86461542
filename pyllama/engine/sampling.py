"""Sampling settings, and the choice of the next token."""

import hashlib
import logging
import math
import secrets
import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral, Real
from reprlib import repr as brief
from typing import Any

import numpy as np

from pyllama.engine.sampling_stages import Candidates, Logits, Stage, min_p, ranked, temperature, top_k, top_p
from pyllama.errors import EngineError, RequestError

logger = logging.getLogger(__name__)

_RANDOM_SEEDS = (None, -1, 2**32 - 1)  # llama-server's clients ask for a random seed with the last two
_MAX_BIAS = 1e30  # beyond any logit, yet the sum stays finite in float32
_FILE_KEYS = {"temperature": "temp", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """How tokens are chosen. The cuts come first, so the temperature does not affect which tokens survive them."""

    temperature: float = 0.8  # 0 or less: always the best token
    top_k: int = 40  # 0 or less: off
    top_p: float = 0.95  # 1: off
    min_p: float = 0.05  # 0: off
    seed: int | None = None  # None or -1: random
    logit_bias: Mapping[int, float] = field(default_factory=dict, hash=False)  # added to logits; -inf bans a token
    ignore_eos: bool = False  # ban every token that ends a reply

    def __post_init__(self) -> None:
        largest = sys.float_info.max
        _check("temperature", self.temperature, Real, -largest, largest, "a finite number")
        _check("top_k", self.top_k, Integral, -math.inf, math.inf, "a whole number")
        _check("top_p", self.top_p, Real, 0, 1, "a number from 0 to 1")
        _check("min_p", self.min_p, Real, 0, 1, "a number from 0 to 1")
        if self.seed is not None:
            _check("seed", self.seed, Integral, -(2**63), 2**64 - 1, "a whole number that fits in 64 bits")
        if not isinstance(self.ignore_eos, bool):
            raise RequestError(f"ignore_eos must be true or false, not {brief(self.ignore_eos)}")
        if not isinstance(self.logit_bias, Mapping):
            raise RequestError(f"logit_bias must map token ids to numbers, not {brief(self.logit_bias)}")
        for token, bias in self.logit_bias.items():
            _check("each key of logit_bias", token, Integral, 0, math.inf, "a token id")
            _check(f"logit_bias for token {token}", bias, Real, -math.inf, largest, "a finite number or -inf")
        object.__setattr__(self, "logit_bias", dict(self.logit_bias))  # the caller may go on to change its own


def _check(name: str, value: Any, kind: type, low: float, high: float, expected: str) -> None:
    plain = value.item() if isinstance(value, np.generic) else value
    if isinstance(plain, bool) or not isinstance(value, kind) or not low <= plain <= high:
        raise RequestError(f"{name} must be {expected}, not {brief(value)}")


def default_sampling(metadata: Mapping[str, Any]) -> Sampling:
    """The settings that a model file recommends, over the built-in ones."""
    sampling = Sampling()
    for name, key in _FILE_KEYS.items():
        value: Any = metadata.get(f"general.sampling.{key}")
        if isinstance(value, float):
            value = float(f"{value:.7g}")  # stored as float32, in which 0.8 is 0.800000012
        if value is not None:
            try:
                sampling = replace(sampling, **{name: value})
            except RequestError as error:
                logger.warning("ignoring the model's general.sampling.%s: %s", key, error)
    return sampling


class Sampler:
    """Chooses tokens for one request.

    Nothing here advances from one token to the next: the draw is keyed on (seed, position). So a request that is
    rewound, resumed or checked against drafts gets the same tokens as one that runs straight through.
    """

    def __init__(self, sampling: Sampling, vocabulary_size: int, end_ids: Collection[int]) -> None:
        self.seed = secrets.randbits(31) if sampling.seed in _RANDOM_SEEDS else int(sampling.seed or 0)
        self._chain = _chain(sampling)
        self._ids = np.arange(vocabulary_size)

        bias = {
            token: -math.inf if value < -_MAX_BIAS else min(float(value), _MAX_BIAS)
            for token, value in sampling.logit_bias.items()
        }
        if bias and max(bias) >= vocabulary_size:
            raise RequestError(f"logit_bias names token {max(bias)}, but token ids end at {vocabulary_size - 1}")
        if sampling.ignore_eos:
            bias.update(dict.fromkeys(end_ids, -math.inf))
        self._biased = np.array(list(bias), dtype=np.intp)
        self._bias = np.array(list(bias.values()), dtype=np.float32)
        if np.isneginf(self._bias).sum() == vocabulary_size:
            raise RequestError("logit_bias bans every token; leave at least one")

    def sample(self, logits: Logits, history: Sequence[int]) -> int:
        """The token that follows `history` (the prompt and the reply so far). `logits` is left as it is."""
        _peak(logits)
        if self._biased.size:
            logits = logits.copy()
            logits[self._biased] += self._bias
        candidates = Candidates(self._ids, logits)
        for stage in self._chain:
            candidates = stage(candidates, history)
        return candidates.draw(_uniform(self.seed, len(history)))


def _chain(sampling: Sampling) -> list[Stage]:
    """The stages in llama-server's order, without those that the settings leave neutral."""
    if sampling.temperature <= 0:
        return [top_k(1)]  # no cut can remove the best token
    stages = [
        top_k(sampling.top_k) if sampling.top_k > 0 else None,
        top_p(sampling.top_p) if sampling.top_p < 1 else None,
        min_p(sampling.min_p) if sampling.min_p > 0 else None,
        temperature(sampling.temperature) if sampling.temperature != 1 else None,
    ]
    return [stage for stage in stages if stage]


def _uniform(seed: int, position: int) -> float:
    """A number in [0, 1). A hash costs a microsecond; seeding a generator for each token would cost twenty."""
    digest = hashlib.blake2b(b"%d,%d" % (seed, position), digest_size=8).digest()
    return (int.from_bytes(digest, "little") >> 11) / 2**53


def _peak(logits: Logits) -> float:
    peak = float(logits.max())  # NaN if any logit is
    if not math.isfinite(peak):
        raise EngineError("the model computed logits that are not finite; its file may be damaged")
    return peak


def top_logprobs(logits: Logits, token: int, count: int) -> tuple[float, list[tuple[int, float]]]:
    """The log-probability of `token`, and the `count` likeliest tokens with theirs, before any bias or cut."""
    peak = _peak(logits)
    log_total = peak + math.log(np.exp(logits - np.float32(peak)).sum(dtype=np.float64))
    best = ranked(logits, count).tolist() if count > 0 else []
    return float(logits[token]) - log_total, [(other, float(logits[other]) - log_total) for other in best]
