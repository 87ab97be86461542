"""Owns every KV page: those of running sequences, and those kept for later ones.

A running sequence writes straight into the tree, so others can use its pages at once. Equal tokens give equal bits,
so two sequences that have computed the same page simply go on with one copy.

Between any two calls, these hold; `audit` in tests/support/fake_model.py checks them.
- Each page belongs to one node, or else is free in the allocator.
- A page is "held" while a running sequence needs it, and otherwise "idle". Only idle pages are evicted.
- A lease holds the FULL pages of all its nodes, and the resume data for its next token.
- Idle pages take at most `shape.cache_bytes`. So the allocator always has what the scheduler has promised.
- Only leaves are removed, so every node can be reached from its root.
- A text can go on from within every idle leaf, except where a slot file is still being restored.
"""

from collections.abc import Sequence
from typing import Protocol
from weakref import WeakSet, WeakValueDictionary

from pyllama.engine.kv import prefix_tree
from pyllama.engine.kv.eviction import ANYTHING, Boundary, EvictionHistory, Limit, Rank, Ranks
from pyllama.engine.kv.fallbacks import Fallbacks
from pyllama.engine.kv.lease import Lease
from pyllama.engine.kv.ledger import Ledger
from pyllama.engine.kv.pages import KvShape, PageStore, SavedPage
from pyllama.engine.kv.prefix_tree import NO_PAGE, CacheScope, Match, Node
from pyllama.engine.kv.resume import Miss, ResumeData, States
from pyllama.engine.kv.slots import Conversation
from pyllama.engine.kv.snapshots import Snapshots
from pyllama.engine.kv.windows import Windows
from pyllama.native.limits import FULL


class Listener(Protocol):
    """The disk cache. It hears of pages before any of them is evicted, and never of a private lease."""

    def advanced(self, lease: Lease, start: int) -> None: ...
    def releasing(self, lease: Lease, ranks: Ranks) -> None: ...
    def freeing(self, kind: int, number: int) -> None: ...
    def forgot(self, conversation: Conversation, keep: int) -> None: ...
    def restoring(self, scope: CacheScope, key: str) -> None: ...


class PrefixCache:
    def __init__(self, shape: KvShape, store: PageStore) -> None:
        self.shape = shape
        # A root lives only while it has children or a lease, so salts that clients make up cannot pile up here.
        self.roots: WeakValueDictionary[CacheScope, Node] = WeakValueDictionary()
        self.ledger = ledger = Ledger(shape, store)
        self.allocator = ledger.allocator
        self.held = ledger.held
        self.settled_bytes = 0  # the idle ones, for other threads, which must not see them in the middle of a change
        self._store = store
        self._queue = ledger.queue
        self._evicted = EvictionHistory()
        self.resume = ResumeData(ledger)
        if shape.window:
            self.resume = Windows(ledger)
        elif shape.state_bytes:
            self.resume = Snapshots(ledger, self._make_room)
        self._fallbacks = Fallbacks(shape, self.resume)
        self._restoring: WeakSet[Node] = WeakSet()  # the ends of restored texts of which more is to come
        self.listener: Listener | None = None

    def listen(self, listener: Listener | None) -> None:
        self.listener = listener
        self.allocator.on_free = listener.freeing if listener else None

    # Looking up

    def find(self, scope: CacheScope, tokens: list[int], limit: int | None = None) -> Match:
        """The longest cached start of `tokens[:limit]`."""
        root = self.roots.get(scope) or self.roots.setdefault(scope, Node.root(scope))
        limit = len(tokens) if limit is None else limit
        return self.resume.complete(prefix_tree.find(root, tokens, limit, self.shape.page_tokens), tokens)

    def why_missed(self, match: Match, tokens: list[int]) -> Miss:
        if match.usable < match.known:
            return self.resume.miss
        size = self.shape.page_tokens
        index, matched = divmod(match.known, size)  # the page in which the match ends, and its tokens that match
        parent = match.nodes[index - 1] if index else match.root
        if self._evicted.had_child(parent, tokens[index * size : (index + 1) * size], longer_than=matched):
            return Miss.EVICTED
        goes_on = len(match.nodes[index].tokens) > matched if matched else bool(parent.children)
        return Miss.CHANGED if goes_on else Miss.NEW

    def new_pages(self, match: Match | None, tokens: int) -> int:
        """How many more FULL pages would be held, if a sequence started from `match` and reached `tokens`."""
        shared = match.nodes[: match.usable // self.shape.page_tokens] if match else []
        held_already = sum(node.users > 0 for node in shared)
        return self.shape.pages_for(tokens) - held_already

    # A running sequence: acquire; then extend, prepare and advance for each step; then release

    def acquire(self, match: Match | None, conversation: Conversation) -> Lease:
        """Start from a fresh match. Without one the lease is private: it neither reads nor fills the cache."""
        shape = self.shape
        boundaries = self.resume.boundaries(conversation)
        boundaries += self._fallbacks.among(boundaries)
        ranks = self.resume.ranks(boundaries, shape.context)
        root = match.root if match else Node.root(CacheScope())
        lease = Lease(
            root, conversation.scope, shape.pages_for(shape.context), boundaries, ranks, private=match is None
        )
        if match is not None:
            self._hold_match(lease, match)
        return lease

    def rewind(self, old: Lease, tokens: list[int], computed: int) -> Lease:
        """A lease on `tokens[:computed]`, in place of one that has gone further. Without resume data it has fewer."""
        shape = self.shape
        self.retract(old)
        lease = Lease(
            old.root, old.scope, shape.pages_for(shape.context), old.boundaries, old.ranks, private=old.private
        )
        # The new lease comes first, so that the pages which the two share are never idle.
        match = prefix_tree.find(old.root, tokens, computed, shape.page_tokens)
        self._hold_match(lease, self.resume.complete_own(match, tokens, old))
        self._release(old, self._final_ranks(old, old.computed), listener=None)
        return lease

    def _hold_match(self, lease: Lease, match: Match) -> None:
        lease.computed = lease.started_at = match.usable
        self.resume.start(lease, match)
        whole_pages, rest = divmod(match.usable, self.shape.page_tokens)
        for node in match.nodes[:whole_pages]:
            self._hold(lease, node)
        if rest:
            self._hold_part(lease, match.nodes[whole_pages], rest)
        self._evict_excess()

    def extend(self, lease: Lease, tokens: int) -> None:
        """Provide pages for the first `tokens` positions."""
        for index in range(len(lease.nodes), self.shape.pages_for(tokens)):
            node = Node(index, self.allocator.take(FULL, index))
            if index >= lease.window_from:
                self.resume.equip(node)
            self._hold(lease, node)

    def stage(self, lease: Lease, tokens: int, logged: int) -> int:
        """Like `extend` and `prepare`, for contents that are read and not computed. Gives the buffer for a state.

        Resume data is provided only for the end. Unless `advance` follows, the lease is good only for `release`.
        """
        buffer = self.resume.stage(lease, tokens, logged)
        self._evict_excess()
        self.extend(lease, tokens)
        return buffer

    def reserve(self, lease: Lease, tokens: int, limit: Limit) -> bool:
        """Evict within the limit, so that nothing more has to go if the only lease is released with up to so many."""
        shape, resume = self.shape, self.resume
        size = shape.pages_for(tokens) * shape.charge(FULL)
        if resume.kind is not None:
            start, end = (resume.ranks([Boundary(place, Rank.VITAL)], 0) for place in (lease.computed, tokens))
            first, ranks = min(start, default=0), self._final_ranks(lease, tokens)
            kept = {*start, *(key for key, rank in ranks.items() if key >= first and rank > Rank.PLAIN)}
            size += (len(kept) + len(end)) * shape.charge(resume.kind)  # the latter for an end on the way
        fits = size <= shape.cache_bytes and self._make_room(size, limit)
        self.settled_bytes = self.ledger.idle_bytes
        return fits

    def prepare(self, lease: Lease, count: int, drafts: int = 0, rewindable: int = 0) -> States:
        """The recurrent states for a step over the next `count` known tokens and some drafts."""
        return self.resume.prepare(lease, count, drafts, rewindable)

    def expect_fork(self, lease: Lease, position: int) -> None:
        """Another sequence will go on from there, once the lease has computed it."""
        self.resume.expect_fork(lease, position)

    def retract(self, lease: Lease) -> None:
        """Take back the pages that were provided but not reached, as after wrong drafts or an abandoned step."""
        self.resume.retract(lease)
        while lease.nodes and not lease.nodes[-1].tokens:
            self._remove_own(lease.nodes.pop())

    def advance(self, lease: Lease, tokens: list[int], computed: int, rewindable: int = 0) -> None:
        """Record that the pages now hold `tokens[:computed]`. The lease may yet be rewound by `rewindable` tokens."""
        size, before = self.shape.page_tokens, lease.computed
        for index in range(before // size, self.shape.pages_for(computed)):
            node = lease.nodes[index]
            start = index * size + len(node.tokens)
            end = min(computed, (index + 1) * size)
            node.append(tokens[start:end])
            if node.parent is None:
                node.attach(lease.parent_at(index))
            if len(node.tokens) == size:
                self._merge_with_twin(lease, node)
        lease.computed = computed
        self.resume.advance(lease, rewindable)
        if self.listener and not lease.private:
            self.listener.advanced(lease, before)
        self._evict_excess()

    def release(self, lease: Lease) -> None:
        """Its pages become idle, unless other sequences hold them."""
        self.retract(lease)
        self._release(lease, self._final_ranks(lease, lease.computed), None if lease.private else self.listener)

    def _final_ranks(self, lease: Lease, length: int) -> Ranks:
        """Of its text, if that ends with so many tokens."""
        return self.resume.ranks([*lease.boundaries, Boundary(length, Rank.VITAL)], length)

    def _release(self, lease: Lease, ranks: Ranks, listener: Listener | None) -> None:
        self.ledger.clock += 1
        self.resume.release(lease)
        if listener:
            listener.releasing(lease, ranks)
        for node in reversed(lease.nodes):  # children first, since only a leaf can be removed
            self._unuse(node)
            if not lease.private:
                self._keep(node, ranks)
                self._trim(node)
            elif node.users == 0:  # else the lease that has replaced it goes on with this node
                self._remove(node)
        lease.nodes = []
        self._evict_excess()

    # A slot's conversation: erase, save and restore

    def forget(self, conversation: Conversation, keep: int = 0) -> None:
        """Drop its pages, but for those that other texts, running sequences or its first `keep` tokens need."""
        tokens = conversation.tokens
        if self.listener:
            self.listener.forgot(conversation, keep)
        for node in reversed(self.find(conversation.scope, tokens).nodes):
            start = node.index * self.shape.page_tokens
            has_other_text = node.tokens != tokens[start : start + len(node.tokens)]
            if start < keep or node.users or node.children or has_other_text:
                self._trim(node)
                break
            self._remove(node)
        self._evict_excess()

    def refresh(self, conversation: Conversation) -> Match:
        """Count a conversation as just used, and say how much of it is there."""
        self.ledger.clock += 1
        match = self.find(conversation.scope, conversation.tokens)
        ranks = self.ranks_of(conversation)
        for node in match.nodes:
            self._requeue(node, ranks)
        return match

    def ranks_of(self, conversation: Conversation) -> Ranks:
        length = len(conversation.tokens)
        boundaries = self.resume.boundaries(conversation)
        return self.resume.ranks([*boundaries, Boundary(length, Rank.VITAL)], length)

    def copy_out(self, conversation: Conversation, indices: range) -> list[SavedPage] | None:
        """The contents of those of its pages, or None if one is gone."""
        size = self.shape.page_tokens
        end = min(len(conversation.tokens), indices.stop * size)
        match = self.find(conversation.scope, conversation.tokens, end)
        if match.known < end:
            return None
        pages = []
        for node in match.nodes[indices.start :]:
            count = min(size, end - node.index * size)
            # If every layer has a window, FULL pages are numbered as ever, but have no bytes.
            full = self._store.read_page(FULL, node.page, 0, count) if self.shape.page_bytes[FULL] else b""
            pages.append(self.resume.save(node, count, full))
        return pages

    def copy_in(self, conversation: Conversation, first: int, pages: Sequence[SavedPage]) -> None:
        """Add a conversation's pages from index `first` on, as far as those before them are there."""
        size = self.shape.page_tokens
        ranks = self.ranks_of(conversation)
        match = self.refresh(conversation)
        if match.known < first * size:
            return
        parent = match.nodes[first - 1] if first else match.root
        for index, saved in enumerate(pages, first):
            if parent.parent is None and not parent.is_root:  # the cache is full, and evicted what was just added
                return
            self._restoring.discard(parent)
            node = self._restore_page(parent, conversation.tokens[index * size : (index + 1) * size], saved, ranks)
            if (index + 1) * size < len(conversation.tokens):
                self._restoring.add(node)
            self._keep(node, ranks)
            self._trim(node)
            self._evict_excess()
            parent = node

    def _restore_page(self, parent: Node, tokens: list[int], saved: SavedPage, ranks: Ranks) -> Node:
        """Only what the tree lacks is written."""
        index = parent.index + 1
        node = parent.child_with(tokens)
        if node is None:
            node = Node(index, self.allocator.take(FULL, index))
            node.append(tokens)
            node.attach(parent)
            self._queue.discard(parent, FULL)  # it is no longer a leaf
            if saved.full:
                self._store.write_page(FULL, node.page, 0, len(tokens), saved.full)
        # It is held meanwhile, since making room for its resume data could otherwise evict it.
        self._use(node)
        self.resume.restore(node, saved, ranks)
        self._unuse(node)
        return node

    # Holding pages

    def _hold(self, lease: Lease, node: Node) -> None:
        """Put the node at its index in the lease: after the last one, or in place of another."""
        lease.nodes[node.index : node.index + 1] = [node]
        lease.tables[FULL][node.index] = node.page
        self._use(node)
        self.resume.hold(lease, node)

    def _use(self, node: Node) -> None:
        if node.users == 0:
            self.held[FULL] += 1
        node.users += 1
        self._queue.discard(node, FULL)

    def _unuse(self, node: Node) -> None:
        node.users -= 1
        if node.users == 0:
            self.held[FULL] -= 1

    def _hold_part(self, lease: Lease, node: Node, count: int) -> None:
        """Go on after the first `count` tokens of a page: in place if that overwrites nothing, or else in a copy."""
        if node.users == 0 and len(node.tokens) == count:
            self._hold(lease, node)
            return
        self.extend(lease, lease.computed)
        copy = lease.nodes[-1]
        self._store.copy_page(FULL, node.page, copy.page)
        self.resume.copy(node, copy)
        copy.append(node.tokens[:count])
        copy.attach(lease.parent_at(copy.index))

    # Keeping one copy of each text

    def _merge_with_twin(self, lease: Lease, node: Node) -> None:
        """`node` has just become complete. If a sibling has the same tokens, the lease goes on with that one."""
        twin = node.extending_sibling(with_window=False)
        if twin is None:
            self._remove_redundant_prefixes(node)
            return
        if node.has_window and not twin.has_window:  # computing it again has made up for an eviction
            twin.set_window_page(node.window_page)
            node.set_window_page(NO_PAGE)
        start = node.index * self.shape.page_tokens
        lease.head_kv_until = {head: min(until, start) for head, until in lease.head_kv_until.items()}
        self._hold(lease, twin)
        self._remove_own(node)

    def _keep(self, node: Node, ranks: Ranks) -> None:
        """Queue a node that was just used. If it is incomplete and a sibling has all that it has, that one stays."""
        longer = None
        if node.users == 0 and len(node.tokens) < self.shape.page_tokens:
            longer = node.extending_sibling(with_window=node.has_window)
        if longer:
            self._remove(node)
            self._requeue(longer, ranks)
        else:
            self._remove_redundant_prefixes(node)
            self._requeue(node, ranks)

    def _remove_redundant_prefixes(self, node: Node) -> None:
        """Remove the idle, incomplete siblings that have nothing which `node` lacks. It inherits their rank."""
        for shorter in node.prefix_siblings():
            has_only_window = shorter.has_window and not node.has_window
            if shorter.users == 0 and len(shorter.tokens) < self.shape.page_tokens and not has_only_window:
                node.rank = max(node.rank, shorter.rank)
                self._remove(shorter)

    # Evicting

    def _requeue(self, node: Node, ranks: Ranks) -> None:
        """Count the node as just used by a conversation with these ranks."""
        node.last_used = self.ledger.clock
        self.resume.touch(node, ranks)
        self._queue_if_idle_leaf(node)

    def _queue_if_idle_leaf(self, node: Node) -> None:
        if node.parent is not None and node.users == 0 and not node.children:
            self._queue.add(node, FULL)

    def _remove(self, node: Node) -> None:
        """Free a leaf's pages. Its parent may become a leaf in turn."""
        parent = node.parent
        node.detach()
        self.resume.drop(node, parent)
        self._queue.discard(node, FULL)
        self.allocator.give_back(FULL, node.page)
        if parent is not None:
            self._queue_if_idle_leaf(parent)

    def _remove_own(self, node: Node) -> None:
        """Remove a node that a lease was writing, and so held alone."""
        self.held[FULL] -= 1
        self._remove(node)

    def _trim(self, node: Node | None) -> None:
        """Remove the end of a text, from this leaf back to the last place from which it can go on."""
        while node and node.parent and not (node.users or node.children):
            if self.resume.is_usable(node) or node in self._restoring:
                return
            parent = node.parent
            self._evicted.add(node)
            self._remove(node)
            node = parent

    def _make_room(self, size: int, limit: Limit) -> bool:
        """Evict until so many more idle bytes fit."""
        while self.ledger.idle_bytes + size > self.shape.cache_bytes:
            victim = self._queue.pop(limit)
            if victim is None:
                return False
            if isinstance(victim.item, Node) and victim.kind == FULL:
                affected = [victim.item.parent]
                self._evicted.add(victim.item)
                self._remove(victim.item)
            else:
                affected = [*self.resume.evict(victim)]
            for node in affected:
                self._trim(node)
        return True

    def _evict_excess(self) -> None:
        self._make_room(0, ANYTHING)
        self.settled_bytes = self.ledger.idle_bytes
