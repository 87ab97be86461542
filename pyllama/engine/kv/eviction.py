"""The order in which cached pages and resume data are evicted.

1. Resume data from the middle of messages, the oldest first. Few prompts branch off there.
2. Then whole conversations, the least recently used first. Each loses the resume data at its message boundaries,
   and then its nodes from the last one backwards. Its vital resume data goes only together with its nodes.
3. The vital resume data of running sequences, from their ends backwards.
"""

import heapq
import itertools
import math
from collections import OrderedDict
from enum import IntEnum
from typing import NamedTuple

from pyllama.engine.kv.prefix_tree import Node, State, extend_hash
from pyllama.native.limits import FULL

_STALE_ENTRIES = 64  # that the heap may always hold, so that a small one is not rebuilt at every change
_REMEMBERED_EVICTIONS = 2**15  # pages: two million tokens, for a few MiB


class Rank(IntEnum):
    """Of pages that were last used at the same time, the lowest rank goes first."""

    PLAIN = 0  # resume data that no boundary needs
    BOUNDARY = 1  # what is needed to go on from a boundary, such as a message's end
    LEAF = 2  # a whole node that has no children
    VITAL = 3  # what is needed where the next request most likely goes on, such as after the last reply


class Boundary(NamedTuple):
    """A place in a conversation from which a later prompt is likely to go on."""

    position: int
    rank: Rank


Ranks = dict[int, Rank]  # of a conversation's resume data. What is left out is PLAIN


class Limit(NamedTuple):
    """How far eviction may go: through the earlier stages of the order above, and in this one up to that last use."""

    stage: int
    last_used: float = math.inf


ONLY_PLAIN, NOT_RUNNING, ANYTHING = Limit(1), Limit(2), Limit(3)


class Victim(NamedTuple):
    item: Node | State
    kind: int  # FULL: a whole node. WINDOW: only its window page. STATE: a snapshot


class _Entry(NamedTuple):
    """The fields are compared in this order, and the least entry is evicted first."""

    stage: int
    last_used: int
    rank: int
    place: int  # the `index` of its item
    serial: int  # is unique, so the comparison ends here
    victim: Victim


class EvictionQueue:
    """Holds exactly what may be evicted now: unused leaves, and resume data that no sequence holds."""

    def __init__(self) -> None:
        # A heap cannot drop an entry from its middle. So those that have left `_live` stay, and `pop` skips them.
        self._heap: list[_Entry] = []
        self._live: dict[Victim, _Entry] = {}
        self._serial = itertools.count()

    def add(self, item: Node | State, kind: int) -> None:
        """Add it again whenever its rank or its last use changes."""
        victim = Victim(item, kind)
        rank = Rank.LEAF if kind == FULL else item.rank
        if rank == Rank.VITAL and item.running:
            depth = item.position if isinstance(item, State) else item.index
            entry = _Entry(ANYTHING.stage, 0, rank, -depth, next(self._serial), victim)
        else:
            stage = ONLY_PLAIN.stage if rank == Rank.PLAIN else NOT_RUNNING.stage
            entry = _Entry(stage, item.last_used, rank, item.index, next(self._serial), victim)
        self._live[victim] = entry
        heapq.heappush(self._heap, entry)
        if len(self._heap) > 2 * len(self._live) + _STALE_ENTRIES:
            self._heap = list(self._live.values())
            heapq.heapify(self._heap)

    def discard(self, item: Node | State, kind: int) -> None:
        self._live.pop(Victim(item, kind), None)

    def pop(self, limit: Limit) -> Victim | None:
        """None if there is nothing within the limit."""
        while self._heap and (self._heap[0].stage, self._heap[0].last_used) <= limit:
            entry = heapq.heappop(self._heap)
            if self._live.get(entry.victim) is entry:
                del self._live[entry.victim]
                return entry.victim
        return None


class EvictionHistory:
    """Hashes of the nodes that were evicted last, so that the log can tell an evicted text from a changed one."""

    def __init__(self) -> None:
        self._hashes: OrderedDict[int, None] = OrderedDict()

    def add(self, node: Node) -> None:
        self._hashes[node.text_hash] = None
        self._hashes.move_to_end(node.text_hash)
        if len(self._hashes) > _REMEMBERED_EVICTIONS:
            self._hashes.popitem(last=False)

    def had_child(self, parent: Node, tokens: list[int], longer_than: int) -> bool:
        """Whether an evicted child of `parent` held a start of `tokens`, of more than that many."""
        if not self._hashes:
            return False
        before = parent.text_hash
        lengths = range(longer_than + 1, len(tokens) + 1)
        return any(extend_hash(before, tokens[:length]) in self._hashes for length in lengths)
