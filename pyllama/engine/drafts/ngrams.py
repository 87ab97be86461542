"""Guesses a reply's next tokens from earlier text that ended the same way."""

from array import array
from weakref import WeakKeyDictionary

from pyllama.engine.drafts.cost import DraftCost, Guess
from pyllama.engine.drafts.proposer import Proposal
from pyllama.engine.task import Task
from pyllama.native.scans import find_ending

_LONGEST_MATCH = 8  # longer ones count as this
_LEARNING_RATE = 0.15


class Ngrams:
    def __init__(self) -> None:
        self._followers: WeakKeyDictionary[Task, tuple[int, Follower]] = WeakKeyDictionary()

    def propose(self, proposals: list[Proposal], cost: DraftCost) -> None:
        for proposal in proposals:
            task = proposal.task
            revision, follower = self._followers.get(task, (0, None))
            if follower is None or revision != task.revision:  # it follows a text that only grows
                follower = Follower()
                self._followers[task] = task.revision, follower
            proposal.offer(follower.guess(task.tokens, proposal.most))


class Follower:
    """For one sequence. It learns how often a match of each length predicts well by watching, which costs no step."""

    def __init__(self) -> None:
        self._tokens = array("i")
        self._source = 0  # where the earlier text goes on; 0: nowhere
        self._matched = 0
        self._odds = [min(0.8, 0.1 * length) for length in range(_LONGEST_MATCH + 1)]

    def guess(self, tokens: list[int], most: int) -> list[Guess]:
        """Up to `most` tokens, each with the chance that it and all before it are right."""
        self._follow(tokens)
        if self._matched < _LONGEST_MATCH:
            self._source, self._matched = find_ending(self._tokens, _LONGEST_MATCH)
        guesses: list[Guess] = []
        chance, period = 1.0, len(tokens) - self._source
        for ahead in range(most if self._source else 0):
            chance *= self._odds[min(self._matched + ahead, _LONGEST_MATCH)]
            guesses.append((tokens[self._source + ahead % period], chance))
        return guesses

    def _follow(self, tokens: list[int]) -> None:
        new = tokens[len(self._tokens) :]
        self._tokens.fromlist(new)
        for token in new:
            if not self._source:
                break
            right = token == tokens[self._source]
            self._odds[self._matched] += _LEARNING_RATE * (right - self._odds[self._matched])
            self._source, self._matched = (
                (self._source + 1, min(self._matched + 1, _LONGEST_MATCH)) if right else (0, 0)
            )
