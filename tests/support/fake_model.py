"""The real loop, scheduler and cache over a model whose pages record what was written to them.

A position's cell holds a hash of all the tokens up to it. A step reads every cell that attention would, so a wrong
hit, a missing window page or a page with two owners fails an assertion or changes the reply. A state buffer
holds its position and the hashes from there to the end of its log. Draft heads write cells of their own, which they
check in the same way.
"""

from collections import Counter, defaultdict, deque
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np

from pyllama.engine import read_ahead
from pyllama.engine.config import EngineConfig
from pyllama.engine.disk import disk_cache
from pyllama.engine.generation import Generation
from pyllama.engine.kv.pages import KINDS, KvShape
from pyllama.engine.kv.prefix_tree import NO_PAGE
from pyllama.engine.loop import Loop
from pyllama.engine.request import Done, Failed, Request, Token
from pyllama.engine.sampling.settings import Sampling
from pyllama.engine.startup.mapped_files import MappedFiles
from pyllama.native.limits import FULL, STATE, WINDOW

END = 7  # ends a message. The model itself writes only the tokens below WRITTEN
WRITTEN = 3
TOKENIZER = SimpleNamespace(size=8, end_ids=frozenset([END]), piece=lambda id, special: b"%d" % id)
PAGE_BYTES = (4096, 3 * 4096)
STATE_BYTES = 5 * 4096
SETTINGS = {"speculate": False, "draft_min": 0, "draft_max": None, "read_ahead": False}
_LOGITS = np.eye(TOKENIZER.size, dtype=np.float32)


def chain(cell, token):
    return (cell * 6364136223846793005 + token + 1) % (2**61 - 1)


def cells_of(tokens, cell=1):
    return [cell := chain(cell, token) for token in tokens]


def next_token(cell):
    """Mostly 0, so that drafts are often right."""
    return max(0, cell % 11 - (11 - WRITTEN))


def hidden_row(cell):
    return [cell % 1000]


def reply_to(prompt, length):
    """Without any pages."""
    cell, reply = cells_of(prompt)[-1], []
    for _ in range(length):
        reply.append(next_token(cell))
        cell = chain(cell, reply[-1])
    return reply


class FakeDecoder:
    def __init__(self, shape):
        self.shape = shape
        self.memory = [{}, {}, {}]  # the pages and states that take memory; a cell is (token, hash)
        self.head_cells = {}  # by kind, page, slot and head
        self.head_rows = 0
        self.steps = []  # the (position, count) of each sequence in each finished step
        self.during_step = lambda: None
        self.cancelled = False
        self.cancel = SimpleNamespace(set=lambda value: setattr(self, "cancelled", value))

    def page(self, kind, page):
        assert 0 <= page < self.shape.capacity[kind]
        return self.memory[kind].setdefault(int(page), [None] * self.shape.page_tokens)

    def step(self, sequences, team, hidden=False, draft_head=None):
        shape, size = self.shape, self.shape.page_tokens
        assert len(sequences) <= shape.parallel and sum(len(tokens) for tokens, *_ in sequences) <= shape.step_tokens
        if draft_head is not None:
            return np.array([row for sequence in sequences for row in self._draft(draft_head, *sequence)])
        self.during_step()
        buffers = [buffer for *_, states in sequences for buffer, _ in states[1:]]
        assert len(set(buffers)) == len(buffers) and not {s[4][0][0] for s in sequences if s[4]} & set(buffers)
        rows, written = [], set()
        for tokens, start, outputs, tables, states in sequences:
            assert tokens and start + len(tokens) <= shape.context
            past = self._read(FULL, tables, 0, start)
            assert [cell for _, cell in past] == cells_of([token for token, _ in past])
            if shape.window:
                first = max(0, start + 1 - shape.window)
                assert self._read(WINDOW, tables, first, start) == past[first:]
            cells = cells_of(tokens, past[-1][1] if past else 1)
            if shape.state_bytes:
                self._advance_states(states, [1, *(cell for _, cell in past)], cells)
            for position, cell in enumerate(zip(tokens, cells, strict=True), start):
                for kind in (FULL, WINDOW) if shape.window else (FULL,):
                    place = kind, tables[kind][position // size], position % size
                    assert place not in written
                    written.add(place)
                    self.page(*place[:2])[place[2]] = None if self.cancelled else cell
            rows += [hidden_row(c) if hidden else _LOGITS[next_token(c)] for c in cells[len(cells) - outputs :]]
        if self.cancelled:
            return None
        self.steps.append([(start, len(tokens)) for tokens, start, *_ in sequences])
        return np.array(rows, np.float32)

    def _advance_states(self, states, past, cells):
        """`past` has the hash before each position, up to the first new token."""
        (buffer, base), *wanted = states
        assert (base, len(past)) == (0, 1) if buffer < 0 else self.state_at(buffer, base, len(past) - 1) == past[-1]
        cells, log = past + cells, self.shape.state_log
        positions = [base] + [position for _, position in wanted]
        assert positions == sorted(positions) and len(cells) - 1 - log <= positions[-1] < len(cells)
        for buffer, position in wanted:
            assert 0 <= buffer < self.shape.capacity[STATE]
            self.memory[STATE][buffer] = None if self.cancelled else (position, cells[position : position + 1 + log])

    def state_at(self, buffer, base, position):
        found, cells = self.memory[STATE][buffer]
        assert found == base <= position
        return cells[position - base]

    def _draft(self, head, tokens, start, outputs, tables):
        """A head is right unless its cell is a multiple of 5. It leaves a wrong cell where its hidden state goes."""
        size, kind = self.shape.page_tokens, WINDOW if self.shape.window else FULL

        def place(position):
            return kind, tables[kind][position // size], position % size, head

        def hidden(position):
            return self._read(kind, tables, position, position + 1)[0][1] if position >= 0 else 1

        self.head_rows += len(tokens)
        end = start + len(tokens)
        for position, token in enumerate(tokens, start):
            self.head_cells[place(position)] = cell = chain(hidden(position - 1), token)
        if not outputs:
            return []
        self.page(kind, place(end - 1)[1])[(end - 1) % size] = (None, cell)
        first = max(0, end + 1 - self.shape.window) if self.shape.window else 0  # its own window is one shorter
        assert [self.head_cells[place(position)] for position in range(first, end)] == list(
            map(hidden, range(first, end))
        )
        return [5 * _LOGITS[(next_token(cell) + (cell % 5 == 0)) % WRITTEN]]

    def _read(self, kind, tables, start, end):
        size = self.shape.page_tokens
        pages = tables[kind][start // size : -(-end // size)]
        return [cell for page in pages for cell in self.page(kind, page)][start % size :][: end - start]

    def copy_page(self, kind, source, target):
        self.page(kind, target)[:] = self.page(kind, source)

    def discard_state(self, buffer):
        self.memory[STATE].pop(buffer, None)

    def read_state(self, buffer, logged):
        base, cells = self.memory[STATE][buffer]
        return np.array([base, *cells[: 1 + logged]], np.int64).tobytes()

    def write_state(self, buffer, logged, saved):
        base, *cells = np.frombuffer(saved, np.int64).tolist()
        assert len(cells) == 1 + logged
        self.memory[STATE][buffer] = base, cells

    def discard_page(self, kind, page):
        self.memory[kind].pop(page, None)

    def read_page(self, kind, page, first, count):
        return np.array(self.page(kind, page)[first : first + count], np.int64).tobytes()

    def write_page(self, kind, page, first, count, saved):
        cells = np.frombuffer(saved, np.int64).reshape(count, 2).tolist()
        self.page(kind, page)[first : first + count] = map(tuple, cells)


class Call:
    def __init__(self, shape, prompt, length, **fields):
        self.prompt, self.events = list(prompt), []
        request = Request(prompt=prompt, max_tokens=length, sampling=Sampling(temperature=0), **fields)
        self.generation = Generation(request, self.events.append, TOKENIZER, shape)

    @property
    def reply(self):
        return [event.id for event in self.events if isinstance(event, Token)]

    @property
    def end(self):
        return self.events[-1] if self.events and isinstance(self.events[-1], Done | Failed) else None

    @property
    def cached(self):
        return self.end.timings.cached_tokens


class ManualHelpers:
    """In place of HelperThreads. Their jobs wait until the test runs them."""

    def __init__(self):
        self.jobs = deque()
        self.submit = self.jobs.append

    def run(self, most=None):
        for _ in range(len(self.jobs))[:most]:
            self.jobs.popleft()()

    def close(self):
        self.run()

    def join(self, seconds):
        return True


class FakeEngine:
    """The test runs the loop itself, unless it starts the loop's thread."""

    def __init__(self, *, heads=0, recurrent=False, disk=None, **shape):
        """`shape` may also have the fields of EngineConfig that SETTINGS names."""
        config = EngineConfig(**{name: shape.pop(name, usual) for name, usual in SETTINGS.items()})
        usual = {"page_tokens": 4, "window": 10, "context": 400, "parallel": 4, "step_tokens": 16, "cache_bytes": 2**24}
        if recurrent:
            usual |= {"window": 0, "state_bytes": STATE_BYTES, "state_log": 3, "snapshot_interval": 64}
        shape = usual | shape
        self.shape = KvShape(page_bytes=PAGE_BYTES if shape["window"] else (PAGE_BYTES[FULL], 0), **shape)
        self.decoder = FakeDecoder(self.shape)
        self.model = SimpleNamespace(
            kv=self.shape, decoder=self.decoder, mapped_files=MappedFiles([]), pin_caller=lambda: None, tuner=None
        )
        attention = SimpleNamespace(window=max(0, self.shape.window - 1))
        self.model.draft_heads = [SimpleNamespace(layer=SimpleNamespace(attention=attention))] * heads
        self.helpers = defaultdict(ManualHelpers)  # by their name

        def helpers(name, count=1):
            return self.helpers[name]

        with patch.object(disk_cache, "HelperThreads", helpers), patch.object(read_ahead, "HelperThreads", helpers):
            self.loop = Loop(self.model, config, disk)
        self.scheduler = self.loop.scheduler
        self.cache = self.scheduler.cache

    @property
    def computed(self):
        return sum(count for step in self.decoder.steps for _, count in step)

    def submit(self, prompt, length, **fields):
        call = Call(self.shape, prompt, length, **fields)
        self.loop.submit(call.generation)
        return call

    def run_once(self, times=1):
        for _ in range(times):
            self.loop.run_once()
            self.audit()

    def finish(self):
        for _ in range(20_000):
            if not self.loop.unanswered:
                return
            self.run_once()
            self.run_helpers()
        raise AssertionError("a request never ends")

    def run_helpers(self):
        for name in sorted(self.helpers, reverse=True):  # the writer before the readers, which would wait for it
            self.helpers[name].run()

    def rest(self):
        """Until there is nothing to read ahead."""
        for _ in range(200):
            self.run_once()
            self.run_helpers()
            if not self.loop._read_ahead.pending:
                return
        raise AssertionError("reading ahead never ends")

    def stop(self):
        """As SIGTERM does."""
        self.loop.stop()
        self.loop._run()

    def run(self, prompt, length, **fields):
        call = self.submit(prompt, length, **fields)
        self.finish()
        assert call.reply == reply_to(prompt, length)
        self.run_helpers()
        return call

    def audit(self):
        """Every page has one owner and the right contents, and every count and limit holds."""
        shape, cache, allocator = self.shape, self.cache, self.cache.allocator
        reading = self.loop._read_ahead and self.loop._read_ahead._current
        leases = [sequence.lease for sequence in [*self.scheduler.running, reading] if sequence]
        users = Counter(node for lease in leases for node in lease.nodes)
        window_users = Counter(node for lease in leases if shape.window for node in lease.nodes[lease.window_from :])
        nodes = {*users, *(node for root in cache.roots.values() for node in self._checked_tree(root, 1))}
        for node in nodes:
            assert (node.users, node.window_users) == (users[node], window_users[node])
            assert len(node.tokens) == shape.page_tokens or (node.users <= 1 and not node.children)
            assert node.window_page != NO_PAGE or not node.window_users
            assert node.users or node.children or node in cache._restoring or self._can_go_on_in(node)
        owned = [node.page for node in nodes], [node.window_page for node in nodes if node.window_page != NO_PAGE]
        states, state_users = self._checked_states(leases, [*nodes, *cache.roots.values()])
        owned += ([state.buffer for state in states],)
        helds = users, window_users, state_users
        for kind, held in zip(KINDS, helds, strict=True):
            lists = allocator._free[kind]
            spare = [page for pages in lists for page in pages.committed + pages.discarded]
            touched = [range(node, free.untouched, len(lists)) for node, free in enumerate(lists)]
            assert sorted(owned[kind] + spare) == sorted(page for pages in touched for page in pages)
            assert allocator.used[kind] == len(owned[kind])
            assert cache.held[kind] == len(held) <= shape.running_pages[kind]
        sizes = *PAGE_BYTES, STATE_BYTES
        idle = sum((len(owned[kind]) - len(helds[kind])) * sizes[kind] for kind in KINDS)
        assert idle <= shape.cache_bytes
        assert idle == self.loop.status().cache_bytes or any(lease.next_state for lease in leases)
        memory = sum(len(pages) * size for pages, size in zip(self.decoder.memory, sizes, strict=True))
        assert memory <= shape.running_bytes + shape.cache_bytes + sum(PAGE_BYTES)
        slots = [sequence.slot for sequence in self.scheduler.running] + self.scheduler.slots.free
        assert sorted(slots) == list(range(shape.parallel))

    def _can_go_on_in(self, leaf):
        tokens, root = [], leaf
        while root.parent:
            tokens, root = root.tokens + tokens, root.parent
        [scope] = [scope for scope, each in self.cache.roots.items() if each is root]
        return self.cache.find(scope, tokens).usable > len(tokens) - len(leaf.tokens)

    def _checked_states(self, leases, nodes):
        """All of them, and how many leases hold each."""
        users = Counter(state for lease in leases for state in (lease.state, lease.next_state) if state)
        states = {*users, *(state for lease in leases for state in lease.next_snapshots)}
        for node in nodes:
            for tail, state in node.snapshots.items():
                assert (state.anchor, state.tail) == (node, tail) and (not tail or node.leads_to(tail))
                before = self.decoder.page(FULL, node.page)[-1][1] if node.tokens else 1
                assert (
                    self.decoder.state_at(state.buffer, state.base, state.position)
                    == [before, *cells_of(tail, before)][-1]
                )
                assert bool(state.users) != ((state, STATE) in self.cache._queue._live)
                states.add(state)
        assert all(state.users == users[state] for state in states)
        return states, users

    def _checked_tree(self, root, cell):
        found, stack = [], [(root, cell)]
        while stack:
            parent, before = stack.pop()
            for children in (parent.children, parent.children_with_window):
                assert [node.tokens for node in children] == sorted(node.tokens for node in children)
            assert Counter(parent.children_with_window) == Counter(node for node in parent.children if node.has_window)
            for node in parent.children:
                assert node.parent is parent and node.index == parent.index + 1
                assert node.users or node.children or (node, FULL) in self.cache._queue._live
                expected = list(zip(node.tokens, cells_of(node.tokens, before), strict=True))
                for kind, page in ((FULL, node.page), (WINDOW, node.window_page)):
                    assert page == NO_PAGE or self.decoder.page(kind, page)[: len(expected)] == expected
                found.append(node)
                stack.append((node, expected[-1][1]))
        return found
