"""The accounts that the prefix cache shares with its resume data."""

from pyllama.engine.kv.eviction import EvictionQueue
from pyllama.engine.kv.pages import KINDS, KvShape, PageAllocator, PageStore
from pyllama.native.limits import FULL, STATE, WINDOW


class Ledger:
    """A page or a state buffer is "held" while a running sequence needs it, and otherwise "idle"."""

    def __init__(self, shape: KvShape, store: PageStore) -> None:
        self.shape = shape
        self.store = store
        self.allocator = PageAllocator(shape, store)
        self.held = [0 for _ in KINDS]
        self.queue = EvictionQueue()
        self.clock = 0  # counts uses; it only orders them
        self._charges = [shape.charge(kind) for kind in KINDS]

    @property
    def idle_bytes(self) -> int:
        used, held, charges = self.allocator.used, self.held, self._charges
        pages = (used[FULL] - held[FULL]) * charges[FULL] + (used[WINDOW] - held[WINDOW]) * charges[WINDOW]
        return pages + (used[STATE] - held[STATE]) * charges[STATE]

    @property
    def held_bytes(self) -> int:
        return sum(self.held[kind] * self.shape.unit_bytes[kind] for kind in KINDS)
