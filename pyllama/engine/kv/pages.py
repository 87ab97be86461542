"""Hands out the numbers of KV pages and of state buffers. Their memory is the decoder's."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, Protocol

from pyllama.native.limits import FULL, STATE, WINDOW

KINDS = (FULL, WINDOW, STATE)

# A cached page is charged at least this much, for its entry in the prefix tree.
_LEAST_PAGE_BYTES = 4096

# A long message keeps resume data at regular intervals too, so that an edit computes at most one of them again.
INTERVAL_TOKENS = 4096


class PageStore(Protocol):
    def copy_page(self, kind: int, source: int, target: int) -> None: ...
    def discard_page(self, kind: int, page: int) -> None: ...
    def read_page(self, kind: int, page: int, first: int, count: int) -> bytearray: ...
    def write_page(
        self, kind: int, page: int, first: int, count: int, saved: bytes | bytearray | memoryview
    ) -> None: ...
    def discard_state(self, buffer: int) -> None: ...
    def read_state(self, buffer: int, logged: int) -> bytearray: ...
    def write_state(self, buffer: int, logged: int, saved: bytes | bytearray | memoryview) -> None: ...


class SavedState(NamedTuple):
    position: int
    logged: int  # tokens before that which are only in its log
    data: bytes | bytearray


@dataclass(frozen=True)
class SavedPage:
    """What the full layers, the window layers and the recurrent ones hold for the positions of one page."""

    full: bytes | bytearray
    window: bytes | bytearray | None
    states: tuple[SavedState, ...] = ()  # after some of its tokens, ascending


@dataclass(frozen=True, kw_only=True)
class KvShape:
    """How many pages a model and its settings call for, of each kind. Tuples go by KINDS."""

    page_tokens: int
    page_bytes: tuple[int, int]
    window: int  # 0 if no layer has one
    context: int
    parallel: int
    step_tokens: int
    cache_bytes: int  # the most that idle pages may take
    nodes: int = 1  # more only where pages, not heads, are dealt to the nodes
    chunk_pages: int = 1  # consecutive pages that attention reads together, and that should share a node
    state_bytes: int = 0  # of one buffer; 0 if no layer is recurrent
    state_log: int = 0  # tokens that a buffer can keep beyond its state
    snapshot_interval: int = INTERVAL_TOKENS

    @property
    def unit_bytes(self) -> tuple[int, int, int]:
        return *self.page_bytes, self.state_bytes

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_tokens)

    def first_window_page(self, position: int) -> int:
        """The index of the first page that the token at `position` attends to in a layer with a window."""
        return max(0, position + 1 - self.window) // self.page_tokens

    @cached_property
    def running_pages(self) -> tuple[int, int, int]:
        """The most that running requests hold together. Each may end in a page that is nearly empty."""
        full = self.pages_for(self.context) + self.parallel - 1
        # A window may start and end in the middle of a page, and it slides only after a whole step. One page more
        # is for a sequence that may go back.
        window = self.parallel * (self.pages_for(self.window) + 3) + self.pages_for(self.step_tokens)
        states = 2 * self.parallel  # a step reads one and writes the other
        return full, min(full, window) if self.window else 0, states if self.state_bytes else 0

    @property
    def running_bytes(self) -> int:
        return sum(pages * size for pages, size in zip(self.running_pages, self.unit_bytes, strict=True))

    def charge(self, kind: int) -> int:
        """What an idle page counts towards `cache_bytes`."""
        return max(self.unit_bytes[kind], _LEAST_PAGE_BYTES)

    @property
    def capacity(self) -> tuple[int, int, int]:
        """Any kind may get all of the cache. Only pages in use take memory.

        The one page more is for a restored page, which arrives before the one that it displaces is chosen.
        """
        full, window, states = (self.running_pages[kind] + self.cache_bytes // self.charge(kind) for kind in KINDS)
        return full + 1, window + 1 if self.window else 0, states if self.state_bytes else 0


@dataclass
class _FreePages:
    """Of one kind on one NUMA node. Page p lies on node p % nodes."""

    untouched: int  # the first page that has never been used
    committed: list[int] = field(default_factory=list)  # used before, and still in memory
    discarded: list[int] = field(default_factory=list)  # used before, but their memory went back to the system


class PageAllocator:
    """Reuses freed pages before it touches new ones, so memory is committed only as far as it is needed."""

    def __init__(self, shape: KvShape, store: PageStore) -> None:
        self.used = [0 for _ in KINDS]
        self.on_free: Callable[[int, int], None] | None = None  # told the kind and the page, while that is intact
        self._shape = shape
        self._store = store
        self._capacity = shape.capacity
        self._committed_bytes = 0
        self._limit_bytes = shape.running_bytes + shape.cache_bytes
        # Every node has a part of each state buffer.
        self._free = [[_FreePages(node) for node in range(1 if kind == STATE else shape.nodes)] for kind in KINDS]

    def take(self, kind: int, index: int) -> int:
        """A page for the `index`th of a sequence: on the NUMA node that will read it, or else on the next with room."""
        nodes = len(self._free[kind])
        reader = index // self._shape.chunk_pages
        for offset in range(nodes):
            free = self._free[kind][(reader + offset) % nodes]
            if free.committed:
                page = free.committed.pop()
            elif free.discarded:
                page = free.discarded.pop()
                self._commit(kind)
            elif free.untouched < self._capacity[kind]:
                page = free.untouched
                free.untouched += nodes
                self._commit(kind)
            else:
                continue
            self.used[kind] += 1
            return page
        raise AssertionError("the scheduler admitted more than the KV cache holds")

    def give_back(self, kind: int, page: int) -> None:
        if self.on_free:
            self.on_free(kind, page)
        self.used[kind] -= 1
        self._free[kind][page % len(self._free[kind])].committed.append(page)

    def _commit(self, kind: int) -> None:
        """Count one more page as in memory.

        Any kind may fill the cache. So when it shifts from one to another, free pages must return their memory.
        """
        self._committed_bytes += self._shape.unit_bytes[kind]
        for other in KINDS:
            for free in self._free[other]:
                while free.committed and self._committed_bytes > self._limit_bytes:
                    page = free.committed.pop()
                    if other == STATE:
                        self._store.discard_state(page)
                    else:
                        self._store.discard_page(other, page)
                    free.discarded.append(page)
                    self._committed_bytes -= self._shape.unit_bytes[other]
