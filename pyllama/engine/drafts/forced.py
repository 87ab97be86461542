"""Guesses the tokens of text that the model has no choice about, such as a tool call's tags."""

from weakref import WeakKeyDictionary

from pyllama.engine.drafts.cost import DraftCost
from pyllama.engine.drafts.proposer import Proposal, outcomes
from pyllama.engine.task import Task

_LEARNING_RATE = 0.03


class ForcedText:
    def __init__(self) -> None:
        self._odds = 0.9  # the model may still spell the text with other tokens
        self._last: WeakKeyDictionary[Task, tuple[int, list[int]]] = WeakKeyDictionary()

    def propose(self, proposals: list[Proposal], cost: DraftCost) -> None:
        for proposal in proposals:
            task = proposal.task
            if not (tokens := task.forced_tokens(proposal.most)):
                continue
            for right in outcomes(task, *self._last.get(task, (0, []))):
                self._odds += _LEARNING_RATE * (right - self._odds)
            self._last[task] = len(task.tokens), tokens
            proposal.offer([(token, self._odds**count) for count, token in enumerate(tokens, 1)])
