"""The resume data of sliding-window layers: the WINDOW pages that the next token's window reaches.

Each node may have one, which can be evicted alone. A lease holds them only as far back as its next token attends, or up
to a page further if it may go back.
"""

import itertools
from dataclasses import replace

from pyllama.engine.kv.eviction import Boundary, Rank, Ranks, Victim
from pyllama.engine.kv.lease import Lease
from pyllama.engine.kv.pages import INTERVAL_TOKENS, SavedPage
from pyllama.engine.kv.prefix_tree import NO_PAGE, Match, Node
from pyllama.engine.kv.resume import Miss, Part, ResumeData
from pyllama.engine.kv.slots import Conversation
from pyllama.native.limits import WINDOW

# Regular boundaries keep at most one window page in eight. Small windows are spaced by tokens instead, since each also
# pays for its partial pages.
_INTERVAL_WINDOWS = 8


class Windows(ResumeData):
    kind = WINDOW
    miss = Miss.WINDOW_EVICTED

    def complete(self, match: Match, tokens: list[int]) -> Match:
        usable = 0
        windows_from = 0  # from this index on, all the nodes so far have their window pages
        for node in match.nodes:
            end = min(match.known, (node.index + 1) * self._shape.page_tokens)
            if not node.has_window:
                windows_from = node.index + 1
            elif self._shape.first_window_page(end) >= windows_from:
                usable = end
        return replace(match, usable=usable)

    def is_usable(self, node: Node) -> bool:
        first = self._shape.first_window_page(node.index * self._shape.page_tokens + len(node.tokens))
        while node.has_window and node.index > first and node.parent:
            node = node.parent
        return node.has_window

    def boundaries(self, conversation: Conversation) -> list[Boundary]:
        """The first message counts as the system prompt."""
        length = conversation.prompt_length
        ends = [Boundary(end, Rank.BOUNDARY if i else Rank.VITAL) for i, end in enumerate(conversation.message_ends)]
        regenerate = Boundary(length - 1, Rank.VITAL)  # the same prompt again, whose last token is computed
        return [*ends, regenerate, Boundary(length, Rank.VITAL)]

    def ranks(self, boundaries: list[Boundary], length: int) -> Ranks:
        """By page index. Each page gets the highest rank among the boundaries whose window reaches it."""
        interval = max(_INTERVAL_WINDOWS * self._shape.window, INTERVAL_TOKENS)
        regular = (Boundary(position, Rank.BOUNDARY) for position in range(interval, length, interval))
        # A prompt of many short messages has the same span over and over.
        spans = {
            (boundary.rank, self._shape.first_window_page(boundary.position), self._shape.pages_for(boundary.position))
            for boundary in itertools.chain(boundaries, regular)
        }
        ranks: Ranks = {}
        for rank, first_page, end_page in sorted(spans):  # so higher ranks overwrite lower ones
            ranks.update(dict.fromkeys(range(first_page, end_page), rank))
        return ranks

    def start(self, lease: Lease, match: Match) -> None:
        lease.window_from = self._shape.first_window_page(match.usable)

    def equip(self, node: Node) -> None:
        node.set_window_page(self._ledger.allocator.take(WINDOW, node.index))

    def hold(self, lease: Lease, node: Node) -> None:
        if node.index >= lease.window_from:
            lease.tables[WINDOW][node.index] = node.window_page
            if node.window_users == 0:
                self._ledger.held[WINDOW] += 1
            node.window_users += 1
            self._ledger.queue.discard(node, WINDOW)
        elif lease.ranks.get(node.index) == Rank.VITAL:
            self.touch(node, lease.ranks, running=True)

    def copy(self, source: Node, target: Node) -> None:
        self._ledger.store.copy_page(WINDOW, source.window_page, target.window_page)

    def advance(self, lease: Lease, rewindable: int) -> None:
        self._slide(lease, self._shape.first_window_page(lease.computed - min(rewindable, self._shape.page_tokens)))

    def stage(self, lease: Lease, position: int, logged: int) -> int:
        self._slide(lease, self._shape.first_window_page(position))
        for node in lease.nodes[lease.computed // self._shape.page_tokens : lease.window_from]:
            self._free(node)  # it is about to get more tokens, but not their window
        return NO_PAGE

    def _slide(self, lease: Lease, first: int) -> None:
        """Lets go of the pages before that index."""
        if first <= lease.window_from:
            return
        self._ledger.clock += 1
        for node in lease.nodes[lease.window_from : first]:
            self._let_go(node)
            node.last_used = self._ledger.clock
            self.touch(node, lease.ranks, running=True)
            if lease.private:
                self._free(node)
        lease.window_from = first

    def release(self, lease: Lease) -> None:
        for node in lease.nodes[lease.window_from :]:
            self._let_go(node)

    def touch(self, node: Node, ranks: Ranks, *, running: bool = False) -> None:
        # An earlier turn, or another conversation that shares the node, may have ranked it higher. A prompt may still
        # go on from there, so it stays a BOUNDARY. Only the latest use makes it VITAL, or every turn's end would be.
        earlier = min(node.rank, Rank.BOUNDARY)
        node.rank = max(ranks.get(node.index, Rank.PLAIN), earlier)
        node.running = running
        if node.has_window and node.window_users == 0:
            self._ledger.queue.add(node, WINDOW)

    def drop(self, node: Node, parent: Node | None) -> None:
        self._ledger.held[WINDOW] -= node.window_users  # only a lease's own node is removed while it is held
        self._free(node)

    def evict(self, victim: Victim) -> list[Node]:
        assert isinstance(victim.item, Node)
        self._free(victim.item)
        reach = victim.item.index + self._shape.pages_for(self._shape.window)
        dependents = [victim.item]
        for node in dependents:  # it grows as it is read
            if node.index < reach:
                dependents += node.children_with_window
        return dependents

    def parts(self, node: Node, ranks: Ranks) -> list[Part]:
        return [Part(WINDOW, len(node.tokens), node.window_page)]

    def save(self, node: Node, count: int, full: bytes | bytearray) -> SavedPage:
        window = self._ledger.store.read_page(WINDOW, node.window_page, 0, count) if node.has_window else None
        return SavedPage(full, window)

    def restore(self, node: Node, saved: SavedPage, ranks: Ranks) -> None:
        if saved.window is not None and not node.has_window:
            self.equip(node)
            self._ledger.store.write_page(WINDOW, node.window_page, 0, len(node.tokens), saved.window)

    def _let_go(self, node: Node) -> None:
        node.window_users -= 1
        if node.window_users == 0:
            self._ledger.held[WINDOW] -= 1
            self._ledger.queue.add(node, WINDOW)

    def _free(self, node: Node) -> None:
        self._ledger.queue.discard(node, WINDOW)
        if node.has_window:
            self._ledger.allocator.give_back(WINDOW, node.window_page)
            node.set_window_page(NO_PAGE)
