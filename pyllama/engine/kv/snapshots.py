"""The resume data of recurrent layers: a snapshot of their state at the very position.

No state is ever changed. A step reads its sequence's, and writes the next one and any snapshots to other buffers, which
count only once it has succeeded. So a sequence starts from a snapshot without copying it, and its last state becomes a
snapshot in turn. Drafts, and tokens that may be taken back, are left in the state's log.

A snapshot can weigh as much as thousands of tokens of KV, so they are taken only at a conversation's boundaries, where
it forks, and at regular intervals.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

from pyllama.engine.kv.eviction import NOT_RUNNING, ONLY_PLAIN, Boundary, Limit, Rank, Ranks, Victim
from pyllama.engine.kv.lease import Lease
from pyllama.engine.kv.ledger import Ledger
from pyllama.engine.kv.pages import SavedPage, SavedState
from pyllama.engine.kv.prefix_tree import NO_PAGE, Match, Node, State
from pyllama.engine.kv.resume import Miss, Part, ResumeData, States
from pyllama.engine.kv.slots import Conversation
from pyllama.native.limits import STATE

FORK_TOKENS = 16  # a fork gets a snapshot if that saves at least this many tokens

MakeRoom = Callable[[int, Limit], bool]  # evicts until so many more bytes fit, and gives whether they do


class Snapshots(ResumeData):
    kind = STATE
    miss = Miss.NO_SNAPSHOT

    def __init__(self, ledger: Ledger, make_room: MakeRoom) -> None:
        super().__init__(ledger)
        self._make_room = make_room
        self._unwritten = 0  # snapshots that have a buffer and wait for their step. They are idle, but not evictable

    # Where a text can go on

    def complete(self, match: Match, tokens: list[int]) -> Match:
        size = self._shape.page_tokens
        for anchor in reversed([match.root, *match.nodes[: match.known // size]]):
            start = (anchor.index + 1) * size
            for state in _snapshots_along(anchor, tokens[start : min(match.known, start + size)]):
                return replace(match, usable=state.position, state=state)
        return replace(match, usable=0)

    def complete_own(self, match: Match, tokens: list[int], lease: Lease) -> Match:
        if lease.state and lease.state.base <= match.known:
            return replace(match, state=lease.state)
        return self.complete(match, tokens)

    def is_usable(self, node: Node) -> bool:
        return bool(self._snapshots_in(node, len(node.tokens)))

    def boundaries(self, conversation: Conversation) -> list[Boundary]:
        """A prompt that no template has made may be sent again, and may still be a chat, by its end tokens."""
        ends, length = conversation.message_ends, conversation.prompt_length
        points = conversation.resume_points or [*ends[:1], *ends[-2:], length - 1]
        *earlier, last = sorted(point for point in points if point < length) or [0]
        return [*(Boundary(point, Rank.BOUNDARY) for point in earlier), Boundary(last, Rank.VITAL)]

    def ranks(self, boundaries: list[Boundary], length: int) -> Ranks:
        """By position. Those at regular intervals are PLAIN, and so are thinned out first."""
        interval = self._shape.snapshot_interval
        ranks = dict.fromkeys(range(interval, length, interval), Rank.PLAIN)
        for boundary in boundaries:
            ranks[boundary.position] = max(boundary.rank, ranks.get(boundary.position, Rank.PLAIN))
        return ranks

    def expect_fork(self, lease: Lease, position: int) -> None:
        nearest = max([lease.started_at, *(known for known in lease.ranks if known <= position)])
        if position - nearest >= FORK_TOKENS:
            lease.ranks[position] = Rank.BOUNDARY
            lease.forks.add(position)

    # A running sequence

    def start(self, lease: Lease, match: Match) -> None:
        lease.snapshots_until = match.usable
        lease.state = match.state
        if match.state:
            self._hold(match.state)
        self.expect_fork(lease, match.known)

    def hold(self, lease: Lease, node: Node) -> None:
        for state in self._snapshots_in(node, len(node.tokens)):
            if lease.ranks.get(state.position) == Rank.VITAL:
                self._touch(state, lease.ranks, running=True)

    def prepare(self, lease: Lease, count: int, drafts: int, rewindable: int) -> States:
        self.retract(lease)
        read = (lease.state.buffer, lease.state.base) if lease.state else (-1, 0)
        known = lease.computed + count
        # As early as the sequence may go back, if the log can still reach from there to the last draft.
        base = max(read[1], known - rewindable, known + drafts - self._shape.state_log)
        lease.next_state = own = self._new_state(base)
        self._hold(own)
        for position in self._due(lease, known):
            if position == base:
                lease.next_snapshots.append(own)
            elif self._reserve(lease.ranks[position]):
                lease.next_snapshots.append(self._new_state(position))
        return [read, *sorted({(s.buffer, s.base) for s in [own, *lease.next_snapshots]}, key=lambda state: state[1])]

    def stage(self, lease: Lease, position: int, logged: int) -> int:
        lease.next_state = state = self._new_state(position, logged)
        lease.next_snapshots = [state]
        self._hold(state)
        return state.buffer

    def retract(self, lease: Lease) -> None:
        for state in lease.next_snapshots:
            if state is not lease.next_state:
                self._unwritten -= 1
                self._ledger.allocator.give_back(STATE, state.buffer)
        if lease.next_state:
            self._let_go(lease.next_state)
        lease.next_state, lease.next_snapshots = None, []

    def advance(self, lease: Lease, rewindable: int) -> None:
        if lease.next_state is None:  # a draft was right, and is in the log already
            return
        for state in lease.next_snapshots:
            self._unwritten -= state is not lease.next_state
            self._keep(lease, state, state.position)
        if lease.state:
            self._let_go(lease.state)
        lease.state, lease.next_state, lease.next_snapshots = lease.next_state, None, []
        lease.snapshots_until = lease.computed

    def release(self, lease: Lease) -> None:
        if state := lease.state:
            if lease.computed and not lease.private and state.anchor is None and state.users == 1:
                self._keep(lease, state, lease.computed)
            self._let_go(state)
            lease.state = None

    def _new_state(self, position: int, logged: int = 0) -> State:
        return State(self._ledger.allocator.take(STATE, 0), position - logged, position=position)

    def _due(self, lease: Lease, known: int) -> list[int]:
        """The positions that want a snapshot in a step that ends at `known`, the most valuable first."""
        if lease.private:
            return []
        due = [position for position in range(known, lease.snapshots_until, -1) if position in lease.ranks]
        return sorted(due, key=lease.ranks.__getitem__, reverse=True)

    def _reserve(self, rank: Rank) -> bool:
        size, limit = self._shape.charge(STATE), ONLY_PLAIN if rank == Rank.PLAIN else NOT_RUNNING
        if (self._unwritten + 1) * size > self._shape.cache_bytes or not self._make_room(size, limit):
            return False
        self._unwritten += 1
        return True

    def _keep(self, lease: Lease, state: State, position: int) -> None:
        """Hangs one of the lease's states on the tree."""
        index, rest = divmod(position, self._shape.page_tokens)
        tail = tuple(lease.nodes[index].tokens[:rest]) if rest else ()
        kept = self._hang(lease.parent_at(index), tail, state)
        kept.at_fork |= position in lease.forks
        self._touch(kept, lease.ranks, running=True)

    def _hold(self, state: State) -> None:
        if state.users == 0:
            self._ledger.held[STATE] += 1
            self._ledger.queue.discard(state, STATE)
        state.users += 1

    def _let_go(self, state: State) -> None:
        state.users -= 1
        if state.users == 0:
            self._ledger.held[STATE] -= 1
            self._settle(state)

    def _settle(self, state: State) -> None:
        """One that no sequence holds waits for eviction if it is in the tree, and is otherwise freed."""
        if state.users:
            return
        if state.anchor:
            self._ledger.queue.add(state, STATE)
        else:
            self._ledger.queue.discard(state, STATE)
            self._ledger.allocator.give_back(STATE, state.buffer)

    # The tree

    def touch(self, node: Node, ranks: Ranks) -> None:
        for state in self._snapshots_in(node, len(node.tokens)):
            self._touch(state, ranks)

    def drop(self, node: Node, parent: Node | None) -> None:
        """A snapshot goes with the last node that has the KV of its tokens."""
        orphans = list(node.snapshots.values())
        if parent:
            orphans += [s for s in _snapshots_along(parent, node.tokens) if s.tail and not parent.leads_to(s.tail)]
        for state in orphans:
            self._take_down(state)

    def evict(self, victim: Victim) -> list[Node]:
        state = victim.item
        assert isinstance(state, State) and state.anchor is not None
        dependents = list(state.anchor.children_from(state.tail)) if state.tail else [state.anchor]
        self._take_down(state)
        return dependents

    def _snapshots_in(self, node: Node, count: int) -> list[State]:
        """Those at the positions after each of the node's first `count` tokens."""
        found = [state for state in _snapshots_along(node.parent, node.tokens[:count]) if state.tail]
        return [node.snapshots[()], *found] if count == self._shape.page_tokens and () in node.snapshots else found

    def _hang(self, anchor: Node, tail: tuple[int, ...], state: State) -> State:
        """Gives the one that stays, which is an older one if the tree has that."""
        kept = anchor.snapshots.setdefault(tail, state)
        if kept is state:
            state.anchor, state.tail = anchor, tail
            state.position = (anchor.index + 1) * self._shape.page_tokens + len(tail)
            # Every second regular one goes first, then every second of the rest, and so on.
            intervals, rest = divmod(state.position, self._shape.snapshot_interval)
            state.index = 0 if rest else (intervals & -intervals).bit_length()
        else:
            self._settle(state)
        return kept

    def _take_down(self, state: State) -> None:
        assert state.anchor is not None
        del state.anchor.snapshots[state.tail]
        state.anchor = None
        self._settle(state)

    def _touch(self, state: State, ranks: Ranks, *, running: bool = False) -> None:
        """The boundaries of earlier turns become PLAIN: a long chat would otherwise fill the cache with them."""
        state.last_used, state.running = self._ledger.clock, running
        state.rank = max(ranks.get(state.position, Rank.PLAIN), Rank.BOUNDARY if state.at_fork else Rank.PLAIN)
        self._settle(state)

    # Slot files and the disk cache

    def parts(self, node: Node, ranks: Ranks) -> list[Part]:
        start, count = node.index * self._shape.page_tokens, len(node.tokens)
        wanted = sorted(position for position in ranks if start < position <= start + count)
        found = {state.position: state for state in self._snapshots_in(node, count)} if wanted else {}
        return [
            Part(STATE, position - start, state.buffer, position - state.base)
            if (state := found.get(position))
            else Part(STATE, position - start, NO_PAGE)
            for position in wanted
        ]

    def save(self, node: Node, count: int, full: bytes | bytearray) -> SavedPage:
        states = []
        for state in reversed(self._snapshots_in(node, count)):
            logged = state.position - state.base
            states.append(SavedState(state.position, logged, self._ledger.store.read_state(state.buffer, logged)))
        return SavedPage(full, None, tuple(states))

    def restore(self, node: Node, saved: SavedPage, ranks: Ranks) -> None:
        assert node.parent is not None
        for position, logged, data in saved.states:
            rest = position % self._shape.page_tokens
            anchor, tail = (node.parent, tuple(node.tokens[:rest])) if rest else (node, ())
            if tail not in anchor.snapshots and self._reserve(ranks.get(position, Rank.PLAIN)):
                self._unwritten -= 1
                state = self._new_state(position, logged)
                self._ledger.store.write_state(state.buffer, logged, data)
                self._touch(self._hang(anchor, tail, state), ranks)


def _snapshots_along(anchor: Node | None, tokens: list[int]) -> Iterator[State]:
    """Those that hang on a node and whose tail the following tokens start with, the latest first."""
    if anchor and anchor.snapshots:
        for length in range(len(tokens), -1, -1):
            if state := anchor.snapshots.get(tuple(tokens[:length])):
                yield state
