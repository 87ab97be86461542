"""Slots: the numbered places where requests run. A slot owns no memory; it remembers which text last ran in it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from pyllama.engine.kv.prefix_tree import CacheScope, common_prefix


@dataclass(eq=False)
class Sequel:
    """The history as the next turn will render it, once that is read ahead. It is erased with its conversation."""

    tokens: list[int] = field(default_factory=list)
    erased: bool = False


@dataclass(frozen=True)
class Conversation:
    """Computed tokens, and the places in them that a later request is likely to go on from."""

    tokens: list[int] = field(default_factory=list)
    prompt_length: int = 0
    message_ends: Sequence[int] = ()
    scope: CacheScope = field(default_factory=CacheScope)
    resume_points: Sequence[int] = ()  # as in Request
    sequel: Sequel = field(default_factory=Sequel, compare=False)


class Slots:
    def __init__(self, count: int) -> None:
        self.conversations = [Conversation()] * count
        self.free = list(range(count))  # the least recently used first

    def take(self, scope: CacheScope, tokens: list[int], wanted: int | None) -> int:
        """Unless one is wanted: the free slot whose conversation `tokens` continue, or else the longest unused."""
        slot = max(self.free, key=lambda slot: self._shared_prefix(slot, scope, tokens)) if wanted is None else wanted
        self.free.remove(slot)
        return slot

    def give_back(self, slot: int, conversation: Conversation) -> None:
        self.free.append(slot)
        self.assign(slot, conversation)

    def assign(self, slot: int, conversation: Conversation) -> None:
        """To a free slot. One that is left empty is the first to be taken."""
        self.conversations[slot] = conversation
        self.free.remove(slot)
        self.free.insert(len(self.free) if conversation.tokens else 0, slot)

    def longest_start(self, scope: CacheScope, tokens: list[int]) -> int:
        """The length of the longest conversation that `tokens` start with."""
        texts = (conversation.tokens for conversation in self.conversations if conversation.scope == scope)
        return max((len(text) for text in texts if tokens[: len(text)] == text), default=0)

    def _shared_prefix(self, slot: int, scope: CacheScope, tokens: list[int]) -> int:
        """0 unless it covers most of the slot's prompt: a common system prompt does not make one conversation."""
        conversation = self.conversations[slot]
        shared = common_prefix(conversation.tokens, tokens) if conversation.scope == scope else 0
        return shared if 2 * shared > conversation.prompt_length else 0
