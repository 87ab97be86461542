"""Decides what each step computes.

A sequence is tokens known and tokens computed, and a step spends a budget on closing the gaps. A long prompt, a reply,
a cache hit and a preempted request differ only in the size of the gap.
"""

from collections import deque
from dataclasses import dataclass
from typing import Generic, TypeVar

from pyllama.engine.prefix_cache import Lease, PrefixCache
from pyllama.engine.prefix_tree import Match, common_prefix
from pyllama.native.limits import FULL

# Prompt tokens in a step that also carries replies: each reply waits for them before every token.
MIXED_PROMPT_TOKENS = 128


class Sequence:
    def __init__(self, tokens: list[int], message_ends: list[int], use_cache: bool) -> None:
        self.tokens = tokens
        self.prompt_length = len(tokens)
        self.message_ends = message_ends
        self.use_cache = use_cache
        self.lease: Lease | None = None  # set while it runs
        self.slot = -1

    @property
    def computed(self) -> int:
        return self.lease.computed if self.lease else 0

    @property
    def gap(self) -> int:
        return len(self.tokens) - self.computed

    def started(self, match: Match) -> None:
        """Called each time it is admitted, with what the cache had of it."""


S = TypeVar("S", bound=Sequence)


@dataclass(frozen=True)
class Work(Generic[S]):
    sequence: S
    lease: Lease
    count: int  # tokens to compute, from lease.computed on


class Scheduler(Generic[S]):
    def __init__(self, cache: PrefixCache) -> None:
        self.cache = cache
        self.waiting: deque[S] = deque()
        self.running: list[S] = []  # oldest first
        self.preemptions = 0
        self._shape = cache.shape
        self._free_slots = list(range(cache.shape.parallel))
        self._may_admit = False  # something has changed since admission last failed

    def add(self, sequence: S) -> None:
        self.waiting.append(sequence)
        self._may_admit = True

    def remove(self, sequence: S) -> None:
        """End a sequence, running or not. What it computed stays in the cache."""
        if sequence.lease is None:
            self.waiting.remove(sequence)
        else:
            self.running.remove(sequence)
            self.cache.release(sequence.lease)
            self._free_slots.append(sequence.slot)
            sequence.lease = None
        self._may_admit = True

    def plan(self) -> list[Work[S]]:
        """The next step, with its pages provided. It is empty only when there are no sequences."""
        while self.spare_pages() < 0:
            youngest = self.running[-1]
            self.remove(youngest)
            self.waiting.appendleft(youngest)
            self.preemptions += 1
        if self._may_admit:
            self._admit()

        replies = sum(sequence.gap == 1 for sequence in self.running)
        budget = min(self._shape.step_tokens, replies + MIXED_PROMPT_TOKENS) if replies else self._shape.step_tokens
        work = []
        # Equal shares, with what the small gaps leave going to the large ones.
        for done, sequence in enumerate(sorted(self.running, key=lambda sequence: sequence.gap)):
            count = min(sequence.gap, max(1, budget // (len(self.running) - done)))
            budget -= count
            assert sequence.lease is not None
            self.cache.extend(sequence.lease, sequence.computed + count)
            work.append(Work(sequence, sequence.lease, count))
        return work

    def advance(self, sequence: S, count: int) -> None:
        """Record that `count` more of its known tokens are computed."""
        assert sequence.lease is not None
        self._may_admit |= sequence.computed < sequence.prompt_length
        self.cache.advance(sequence.lease, sequence.tokens, sequence.computed + count)

    def spare_pages(self) -> int:
        """What is left once every running sequence has pages for all its known tokens."""
        promised = sum(
            max(0, self._shape.pages_for(len(s.tokens)) - len(s.lease.nodes)) for s in self.running if s.lease
        )
        return self._shape.running_pages[FULL] - self.cache.held[FULL] - promised

    def _admit(self) -> None:
        self._may_admit = False
        for sequence in list(self.waiting):
            if not self._free_slots:
                return
            # The last token is always computed, since its logits are not kept.
            match = self.cache.find(sequence.tokens, len(sequence.tokens) - 1) if sequence.use_cache else Match()
            if self._gains_by_waiting(sequence, match):
                continue
            if self.cache.new_pages(match, len(sequence.tokens)) > self.spare_pages():
                return  # and nobody overtakes it, or a long prompt might wait for ever
            self.waiting.remove(sequence)
            self.running.append(sequence)
            sequence.slot = self._free_slots.pop(self._free_slots.index(min(self._free_slots)))
            sequence.lease = self.cache.acquire(
                match if sequence.use_cache else None, sequence.message_ends, sequence.prompt_length
            )
            sequence.started(match)

    def _gains_by_waiting(self, sequence: S, match: Match) -> bool:
        """Whether a running prompt is about to compute more of this one."""
        return sequence.use_cache and any(
            min(common_prefix(other.tokens, sequence.tokens), other.prompt_length, len(sequence.tokens) - 1)
            > max(other.computed, match.usable)
            for other in self.running
            if other.use_cache and other.computed < other.prompt_length
        )
