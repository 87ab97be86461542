"""The interface of whatever guesses a reply's next tokens."""

from dataclasses import dataclass, field
from typing import Protocol

from pyllama.engine.drafts.cost import DraftCost, Guess
from pyllama.engine.kv.lease import Lease
from pyllama.engine.task import Task


@dataclass(slots=True)
class Proposal:
    """The best guesses so far for one reply, whose last known token is about to be computed."""

    task: Task
    lease: Lease
    most: int  # tokens, at least 1
    guesses: list[Guess] = field(default_factory=list)

    def offer(self, guesses: list[Guess]) -> None:
        """They replace the present ones if more of them are likely to be right."""
        if not self.guesses or _expected(guesses) > _expected(self.guesses):
            self.guesses = guesses


class Proposer(Protocol):
    def propose(self, proposals: list[Proposal], cost: DraftCost) -> None:
        """Offer guesses to any of a step's replies. One whose guesses take time asks `cost` whether that pays."""


def outcomes(task: Task, position: int, guessed: list[int]) -> list[bool]:
    """Whether guesses for the tokens from `position` on were right, as far as the first wrong one and as is known yet.

    Proposers learn from these. They need no step to have checked the guesses.
    """
    found = []
    for guess, token in zip(guessed, task.tokens[position : position + len(guessed)], strict=False):
        found.append(guess == token)
        if guess != token:
            break
    return found


def _expected(guesses: list[Guess]) -> float:
    return sum(chance for _, chance in guesses)
