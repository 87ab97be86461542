"""Decides what each step computes.

A sequence is tokens known and tokens computed, and a step spends a budget on closing the gaps. A long prompt, a reply,
a cache hit and a preempted request differ only in the size of the gap.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Generic, Protocol, TypeVar

from pyllama.engine.kv.lease import Lease
from pyllama.engine.kv.prefix_cache import PrefixCache
from pyllama.engine.kv.prefix_tree import Match, common_prefix
from pyllama.engine.kv.resume import Miss
from pyllama.engine.kv.slots import Conversation, Slots
from pyllama.native.limits import FULL

# Prompt tokens in a step that also carries replies: each reply waits for them before every token.
MIXED_PROMPT_TOKENS = 128


@dataclass(frozen=True)
class Reuse:
    """Where the tokens come from that a sequence need not compute, and why there are no more."""

    known: int  # tokens that memory had, usable or not
    miss: Miss
    read_ahead: int
    from_disk: int = 0
    seconds: float = 0.0  # that the disk has taken


class Loading(Protocol):
    def abandon(self) -> None: ...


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
        self.loading: Loading | None = None  # set while it runs, but waits for the disk and is in no step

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

    def most_tokens(self, running: int) -> int:
        """In one step of so many sequences."""
        return self.gap

    def started(self, reuse: Reuse) -> None:
        """Called each time it is admitted."""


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
        self.on_start: Callable[[S, Reuse], None] | None = None  # it then has to call `started`, now or later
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
            if sequence.loading:
                sequence.loading.abandon()
                sequence.loading = None
            self.cache.release(sequence.lease)
            kept = sequence.tokens[: sequence.computed] if sequence.use_cache else []
            self.slots.give_back(sequence.slot, replace(sequence.conversation, tokens=kept))
            sequence.lease = None
        self._may_admit = True

    def restart(self, sequence: S) -> None:
        """A running sequence gives up its pages, and is the next to be admitted."""
        self.remove(sequence)
        self.waiting.appendleft(sequence)

    def plan(self) -> list[Work[S]]:
        """The next step, with its pages provided. It is empty only if no sequence runs, or all wait for the disk."""
        if not self._may_admit and (work := self._plan_plain_decode()):
            return work
        for sequence in self._ready():
            assert sequence.lease is not None
            self.cache.retract(sequence.lease)
            if sequence.gap < 1:  # it has taken tokens back, and needs the logits of its last one again
                sequence.lease = self.cache.rewind(sequence.lease, sequence.tokens, len(sequence.tokens) - 1)
                self._may_admit = True
        while self.spare_pages() < 0:
            self.restart(self.running[-1])
            self.preemptions += 1
        if self._may_admit:
            self._admit()

        ready = self._ready()
        replies = sum(sequence.gap == 1 for sequence in ready)
        budget = min(self._shape.step_tokens, replies + MIXED_PROMPT_TOKENS) if replies else self._shape.step_tokens
        work = []
        # Equal shares, with what the small gaps leave going to the large ones.
        for done, sequence in enumerate(sorted(ready, key=lambda sequence: sequence.gap)):
            count = min(sequence.gap, sequence.most_tokens(len(ready)), max(1, budget // (len(ready) - done)))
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

    def _ready(self) -> list[S]:
        return [sequence for sequence in self.running if not sequence.loading]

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
        reuse = Reuse(0, Miss.NEW, 0)
        if match:
            reuse = Reuse(match.known, self.cache.why_missed(match, sequence.tokens), _claim_read_ahead(match))
        self.waiting.remove(sequence)
        self.running.append(sequence)
        sequence.slot = self.slots.take(sequence.scope, sequence.tokens, sequence.wanted_slot)
        sequence.lease = self.cache.acquire(match, sequence.conversation)
        if self.on_start:
            self.on_start(sequence, reuse)
        else:
            sequence.started(reuse)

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


def _claim_read_ahead(match: Match) -> int:
    """How many of its usable tokens were read ahead. From now on they are cached ones like any other."""
    count = 0
    for node in match.nodes:
        if (ahead := node.read_ahead) and ahead.start < match.usable:
            count += min(ahead.stop, match.usable) - ahead.start
            node.read_ahead = range(match.usable, ahead.stop)
    return count
