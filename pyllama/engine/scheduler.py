"""Decides what each step computes.

A sequence is tokens known and tokens computed, and a step spends a budget on closing the gaps. A long prompt, a reply,
a cache hit and a preempted request differ only in the size of the gap.
"""

from collections import deque
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

from pyllama.engine.kv.lease import Lease
from pyllama.engine.kv.prefix_cache import PrefixCache
from pyllama.engine.kv.prefix_tree import Match, common_prefix
from pyllama.engine.kv.resume import Miss
from pyllama.engine.kv.slots import Conversation, Slots
from pyllama.native.limits import FULL

# Prompt tokens in a step that also carries replies: each reply waits for them before every token.
MIXED_PROMPT_TOKENS = 128


class Sequence:
    def __init__(self, conversation: Conversation, use_cache: bool, wanted_slot: int | None) -> None:
        self.conversation = conversation
        self.tokens = conversation.tokens  # the reply is added to them
        self.prompt_length = conversation.prompt_length
        self.scope = conversation.scope
        self.use_cache = use_cache
        self.wanted_slot = wanted_slot
        self.lease: Lease | None = None  # set while it runs
        self.slot = -1  # where it runs, or last ran
        self.awaits: tuple[Lease, int] | None = None  # it waits until that lease has computed so many tokens, or ends

    @property
    def computed(self) -> int:
        return lease.computed if (lease := self.lease) else 0

    @property
    def gap(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def rewindable(self) -> int:
        """How many computed positions it may give up, by taking tokens off its end. The next plan then follows suit."""
        return 0

    def started(self, match: Match | None, miss: Miss) -> None:
        """Called each time it is admitted, with what the cache had of it. None if it bypasses the cache."""


S = TypeVar("S", bound=Sequence)


@dataclass(slots=True)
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
        self.slots = Slots(cache.shape.parallel)
        self._shape = cache.shape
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
            kept = sequence.tokens[: sequence.computed] if sequence.use_cache else []
            self.slots.give_back(sequence.slot, replace(sequence.conversation, tokens=kept))
            sequence.lease = None
        self._may_admit = True

    def plan(self) -> list[Work[S]]:
        """The next step, with its pages provided. It is empty only when there are no sequences."""
        if not self._may_admit and (work := self._plan_plain_decode()):
            return work
        for sequence in self.running:
            assert sequence.lease is not None
            self.cache.retract(sequence.lease)
            if sequence.gap < 1:  # it has taken tokens back, and needs the logits of its last one again
                sequence.lease = self.cache.rewind(sequence.lease, sequence.tokens, len(sequence.tokens) - 1)
                self._may_admit = True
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
        self.cache.advance(sequence.lease, sequence.tokens, sequence.computed + count, sequence.rewindable)

    def spare_pages(self) -> int:
        """What is left once every running sequence has pages for all its known tokens."""
        promised = sum(
            max(0, self._shape.pages_for(len(s.tokens)) - len(s.lease.nodes)) for s in self.running if s.lease
        )
        return self._shape.running_pages[FULL] - self.cache.held[FULL] - promised

    def _plan_plain_decode(self) -> list[Work[S]] | None:
        """A short cut for most steps: each sequence needs one token computed, and its last page has room for it."""
        work = []
        for sequence in self.running:
            lease = sequence.lease
            assert lease is not None
            room = len(lease.nodes) * self._shape.page_tokens - lease.computed
            if len(sequence.tokens) != lease.computed + 1 or not 0 < room < self._shape.page_tokens:
                return None
            work.append(Work(sequence, lease, 1))
        return work

    def _admit(self) -> None:
        self._may_admit = False
        for sequence in list(self.waiting):
            if not self.slots.free:
                return
            if self._must_wait(sequence):
                continue
            match = None
            if sequence.use_cache:
                # The last token is always computed, since its logits are not kept.
                match = self.cache.find(sequence.scope, sequence.tokens, len(sequence.tokens) - 1)
                sequence.awaits = self._worth_waiting_for(sequence, match)
                if sequence.awaits:
                    self.cache.expect_fork(*sequence.awaits)
                    continue
            if self.cache.new_pages(match, len(sequence.tokens)) > self.spare_pages():
                return  # and nobody overtakes it, or a long prompt might wait for ever
            self._start(sequence, match)

    def _start(self, sequence: S, match: Match | None) -> None:
        miss = self.cache.why_missed(match, sequence.tokens) if match else Miss.NEW
        self.waiting.remove(sequence)
        self.running.append(sequence)
        sequence.slot = self.slots.take(sequence.scope, sequence.tokens, sequence.wanted_slot)
        sequence.lease = self.cache.acquire(match, sequence.conversation)
        sequence.started(match, miss)

    def _must_wait(self, sequence: S) -> bool:
        if sequence.wanted_slot is not None and sequence.wanted_slot not in self.slots.free:
            return True
        if sequence.awaits is None:
            return False
        lease, shared = sequence.awaits
        return lease.computed < shared and any(other.lease is lease for other in self.running)

    def _worth_waiting_for(self, sequence: S, match: Match) -> tuple[Lease, int] | None:
        """A running prompt that is about to compute more of this one, and how much."""
        for other in self.running:
            shares_cache = other.use_cache and other.scope == sequence.scope
            if other.lease and shares_cache and other.computed < other.prompt_length:
                common = common_prefix(other.tokens, sequence.tokens)
                shared = min(common, other.prompt_length, len(sequence.tokens) - 1)
                if shared > max(other.computed, match.usable):
                    return other.lease, shared
        return None
