"""Guesses a reply's next tokens with the model's MTP heads, for as long as the next guess is likely to pay."""

import time
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import numpy as np

from pyllama.engine.drafts.cost import WORTHWHILE, DraftCost, Guess
from pyllama.engine.drafts.head_runner import HeadRunner
from pyllama.engine.drafts.proposer import Proposal, outcomes
from pyllama.engine.sampling.stages import Logits
from pyllama.engine.task import Task

_CONFIDENCES = 5  # classes of the probability that a head gives its own guess
_LEARNING_RATE = 0.06
_PRIOR_ODDS = 0.8
_PRIOR_SECONDS = 0.1  # of a head, as a share of a plain step
_PROBE_BUDGET = 0.01  # the share of the time for guesses that only show whether the heads have become useful
_MAX_PATIENCE = 8  # each wrong one doubles the wait for the next, up to this factor


class _Odds:
    """How often something has lately been right. Its first observations count for more."""

    def __init__(self, prior: float) -> None:
        self.value = prior
        self._weight = 2

    def observe(self, right: bool, least_rate: float = _LEARNING_RATE) -> None:
        self._weight += 1
        self.value += max(least_rate, 1 / self._weight) * (right - self.value)


@dataclass(slots=True)
class _Chain:
    """One reply's guesses in one step."""

    position: int
    is_probe: bool
    guesses: list[Guess] = field(default_factory=list)
    confidences: list[int] = field(default_factory=list)

    @property
    def tokens(self) -> list[int]:
        return [token for token, _ in self.guesses]

    @property
    def chance(self) -> float:
        return self.guesses[-1][1] if self.guesses else 1.0


class Heads:
    def __init__(self, runner: HeadRunner, most: int, *, fixed: bool, least_probability: float) -> None:
        """With `fixed`, it makes `most` guesses whatever they cost."""
        self._runner = runner
        self._most = most
        self._fixed = fixed
        self._least_probability = least_probability
        # For the guess of each index, given that those before it are right: beforehand, and by its confidence.
        self._odds = [_Odds(_PRIOR_ODDS) for _ in range(most)]
        self._known_odds = [[_Odds((c + 0.5) / _CONFIDENCES) for c in range(_CONFIDENCES)] for _ in range(most)]
        self._seconds = 0.0  # of running one head
        self._last: WeakKeyDictionary[Task, _Chain] = WeakKeyDictionary()
        self._idle_steps = 0
        self._patience = 1

    def propose(self, proposals: list[Proposal], cost: DraftCost) -> None:
        for proposal in proposals:
            if chain := self._last.pop(proposal.task, None):
                self._learn(proposal.task, chain)
        # A free guess that is as likely needs no head.
        odds = self._odds[0].value
        proposals = [each for each in proposals if not (each.guesses and each.guesses[0][1] >= odds > 0.5)]
        head_cost = self._seconds / cost.plain_seconds if self._seconds and cost.plain_seconds else _PRIOR_SECONDS
        count = len(proposals)
        pays = self._fixed or cost.gain(count * odds, count, head_cost) > WORTHWHILE
        if not count or not (pays or self._is_probe_due(cost, count, head_cost)):
            return
        self._idle_steps = 0
        chains = [(proposal, _Chain(len(proposal.task.tokens), is_probe=not pays)) for proposal in proposals]
        active = self._extend(0, chains)
        for index in range(1, self._most if pays else 1):
            active = [(proposal, chain) for proposal, chain in active if proposal.most > index]
            if not (active and (self._fixed or self._pays(index, chains, active, cost, head_cost))):
                break
            active = self._extend(index, active)
        for proposal, chain in chains:
            self._last[proposal.task] = chain
            proposal.offer(chain.guesses)

    def _is_probe_due(self, cost: DraftCost, count: int, head_cost: float) -> bool:
        self._idle_steps += 1
        could_pay = cost.gain(count, count, head_cost) > WORTHWHILE
        return self._idle_steps * _PROBE_BUDGET >= head_cost * (self._patience if could_pay else _MAX_PATIENCE)

    def _pays(
        self,
        index: int,
        chains: list[tuple[Proposal, _Chain]],
        active: list[tuple[Proposal, _Chain]],
        cost: DraftCost,
        head_cost: float,
    ) -> bool:
        chances = [chance for _, chain in chains for _, chance in chain.guesses]
        expected, more = sum(chances), self._odds[index].value * sum(chain.chance for _, chain in active)
        with_more = cost.gain(expected + more, len(chances) + len(active), (index + 1) * head_cost)
        return with_more > cost.gain(expected, len(chances), index * head_cost)

    def _extend(self, index: int, chains: list[tuple[Proposal, _Chain]]) -> list[tuple[Proposal, _Chain]]:
        """Adds a guess to each, and gives those that may go on."""
        runner = self._runner
        ready = [
            (proposal, chain)
            for proposal, chain in chains
            if runner.catch_up(index, proposal.lease, proposal.task.tokens, len(chains), patiently=self._fixed)
        ]
        if not ready:
            return []
        started = time.perf_counter()
        rows = runner.logits(index, [(proposal.lease, proposal.task.tokens, chain.tokens) for proposal, chain in ready])
        going_on = []
        for row, (proposal, chain) in enumerate(ready):
            token, probability = _likeliest(rows[row])
            if probability >= self._least_probability:  # not NaN, as damaged heads give
                confidence = min(int(probability * _CONFIDENCES), _CONFIDENCES - 1)
                chain.guesses.append((token, chain.chance * self._known_odds[index][confidence].value))
                chain.confidences.append(confidence)
                going_on.append((proposal, chain))
            else:
                self._odds[index].observe(False)
        seconds = time.perf_counter() - started
        before = self._seconds or seconds
        self._seconds = before + (0.5 if seconds < before else 0.1) * (min(seconds, 2 * before) - before)
        return going_on

    def _learn(self, task: Task, chain: _Chain) -> None:
        seen = outcomes(task, chain.position, chain.tokens)
        for index, right in enumerate(seen):
            # Probes are rare, so each must count for more.
            rate = 4 * _LEARNING_RATE if chain.is_probe else _LEARNING_RATE
            self._odds[index].observe(right, rate)
            self._known_odds[index][chain.confidences[index]].observe(right, rate)
        if seen:
            self._patience = 1 if seen[0] else min(_MAX_PATIENCE, self._patience * (2 if chain.is_probe else 1))
        # A later guess that has stopped paying is never seen again, so its odds slowly return to those of the first.
        for odds in self._odds[len(chain.guesses) :]:
            odds.value += 0.01 * (self._odds[0].value - odds.value)


def _likeliest(logits: Logits) -> tuple[int, float]:
    """A token and its probability."""
    token = int(logits.argmax())
    with np.errstate(all="ignore"):
        return token, float(1 / np.exp(logits - logits[token]).sum())
