"""Writes what sequences have computed to the folder, on another thread and straight from their pages."""

import logging
import threading
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from weakref import WeakKeyDictionary

from pyllama.engine.disk.folder import Folder
from pyllama.engine.disk.index import Index
from pyllama.engine.disk.pieces import Data, Piece, first_digest, next_digest, pack, pages_of
from pyllama.engine.helper_threads import HelperThreads
from pyllama.engine.kv.eviction import Ranks
from pyllama.engine.kv.lease import Lease
from pyllama.engine.kv.pages import KINDS
from pyllama.engine.kv.prefix_cache import PrefixCache
from pyllama.engine.kv.prefix_tree import NO_PAGE, CacheScope
from pyllama.engine.kv.resume import Part
from pyllama.engine.kv.slots import Conversation
from pyllama.native.limits import FULL, STATE, WINDOW

logger = logging.getLogger(__name__)

MAX_JOBS = 256  # beyond that, a sequence offers its pages again later
SPILL_BYTES = 512 * 2**20  # for pages that are freed before the disk has taken them
_BATCH_BYTES = 32 * 2**20  # written for each commit of the index


@dataclass(eq=False, slots=True)
class _Source:
    """A piece, and where in memory its data is."""

    piece: Piece
    number: int  # of its page or buffer; NO_PAGE if it has left memory, and is only to count as used
    generation: int  # of that number
    fresh: bool  # just computed. The folder is likely to have the others
    spilled: Data | None = None
    done: bool = False


@dataclass(eq=False)
class _Trail:
    """What has been offered of one lease."""

    offered: int  # tokens
    digests: list[bytes]  # before each of its pages, as far as they have been needed
    stamp: int = 0  # the last use of its pieces. Only the writer's thread reads and sets it


class WriteBehind:
    """It listens to the prefix cache on the engine's thread. `_write` and `_erase` run on the helper's."""

    def __init__(self, cache: PrefixCache, folder: Folder, key: bytes, helper: HelperThreads) -> None:
        self._cache = cache
        self._shape = cache.shape
        self._folder = folder
        self._key = key
        self._helper = helper
        self._trails: WeakKeyDictionary[Lease, _Trail] = WeakKeyDictionary()
        self._jobs = self._finished_jobs = 0  # each thread counts one of them
        self._last_done = threading.Event()  # of the latest job
        self._last_done.set()
        # Set once the folder has what has left memory, and has lost what was erased. A search waits for that.
        self.caught_up = self._last_done
        # How often each page has been freed. A copy that was made while this stayed the same is sound, so neither
        # thread ever waits for the other.
        self._generations: list[dict[int, int]] = [{} for _ in KINDS]
        self._fresh: list[dict[int, _Source]] = [{} for _ in KINDS]
        self._spilled: deque[_Source] = deque()
        self._spilled_bytes = 0
        self._foreign: set[CacheScope] = set()

    def advanced(self, lease: Lease, start: int) -> None:
        """The lease has computed the tokens from `start` on. Whole pages are written."""
        size = self._shape.page_tokens
        if lease.computed // size == start // size:
            return
        is_first = lease not in self._trails
        trail = self._trail(lease)
        self._offer(lease, trail, 0 if is_first else trail.offered // size, lease.computed // size * size, lease.ranks)

    def releasing(self, lease: Lease, ranks: Ranks) -> None:
        """Its whole text counts as just used, and what the folder lacks of it is written."""
        trail = self._trail(lease)
        if lease.computed > lease.started_at:  # a state at the end of a whole page has not been offered with it
            trail.offered = min(trail.offered, lease.computed - 1)
        self._offer(lease, trail, 0, lease.computed, ranks)

    def freeing(self, kind: int, number: int) -> None:
        source = self._fresh[kind].pop(number, None)
        if source and not source.done and self._has_room_to_spill(kind):
            self._spill(source)
        self._generations[kind][number] = self._generations[kind].get(number, 0) + 1

    def forgot(self, conversation: Conversation, keep: int) -> None:
        self._submit(partial(self._erase, conversation, keep))
        self.caught_up = self._last_done

    def restoring(self, scope: CacheScope, key: str) -> None:
        """Pages from a slot file with that key are about to enter the cache. Others' bits must not reach the disk."""
        if key != self._key.hex() and scope not in self._foreign:
            self._foreign.add(scope)
            logger.warning(
                "the slot file was not saved by this build with its disk cache on, so its bits may differ. "
                "Until a restart, nothing more of its API key and salt goes to the disk cache"
            )

    def _trail(self, lease: Lease) -> _Trail:
        if lease not in self._trails:
            self._trails[lease] = _Trail(lease.started_at, [first_digest(self._key, lease.scope)])
        return self._trails[lease]

    def _offer(self, lease: Lease, trail: _Trail, first_page: int, end: int, ranks: Ranks) -> None:
        """The pages from that index up to position `end`, and the resume data among them."""
        if not end or lease.scope in self._foreign or self._jobs - self._finished_jobs >= MAX_JOBS:
            return
        size, nodes = self._shape.page_tokens, lease.nodes[first_page : self._shape.pages_for(end)]
        for node in lease.nodes[len(trail.digests) - 1 : (end - 1) // size]:
            trail.digests.append(next_digest(trail.digests[-1], pack(node.tokens)))
        sources = []
        for node in nodes:
            tokens = node.tokens[: end - node.index * size]
            for part in [Part(FULL, len(tokens), node.page), *self._cache.resume.parts(node, ranks)]:
                piece = Piece(
                    trail.digests[node.index], part.kind, pack(tokens[: part.tokens]), node.index, part.logged
                )
                fresh = part.number != NO_PAGE and node.index * size + part.tokens > trail.offered
                source = _Source(piece, part.number, self._generations[part.kind].get(part.number, 0), fresh)
                if fresh:
                    self._fresh[part.kind][part.number] = source
                sources.append(source)
        trail.offered = max(trail.offered, end)
        parent = None
        if first_page:
            parent = Piece(
                trail.digests[first_page - 1], FULL, pack(lease.nodes[first_page - 1].tokens), first_page - 1
            )
        self._submit(partial(self._write, sources, trail, parent), sources)

    def _submit(self, work: Callable[[], None], sources: Sequence[_Source] = ()) -> None:
        def run() -> None:
            try:
                with self._folder.tolerating():
                    work()
            finally:
                for source in sources:
                    source.done, source.spilled = True, None
                self._finished_jobs += 1
                done.set()

        self._last_done = done = threading.Event()
        self._jobs += 1
        self._helper.submit(run)

    def _has_room_to_spill(self, kind: int) -> bool:
        while self._spilled and self._spilled[0].done:
            self._spilled_bytes -= self._shape.unit_bytes[self._spilled.popleft().piece.kind]
        return self._spilled_bytes + self._shape.unit_bytes[kind] <= SPILL_BYTES

    def _spill(self, source: _Source) -> None:
        try:
            source.spilled = self._copy(source)
        except MemoryError:
            return
        self.caught_up = self._last_done
        self._spilled.append(source)
        self._spilled_bytes += self._shape.unit_bytes[source.piece.kind]

    def _copy(self, source: _Source) -> Data:
        piece, store = source.piece, self._cache.ledger.store
        if piece.kind == STATE:
            return store.read_state(source.number, piece.logged)
        if not self._shape.page_bytes[piece.kind]:  # if every layer has a window, FULL pages have no bytes
            return b""
        return store.read_page(piece.kind, source.number, 0, piece.token_count)

    # On the helper's thread

    def _write(self, sources: list[_Source], trail: _Trail, parent: Piece | None) -> None:
        """`parent` is the page before them. It stops at a page that it cannot store: no search would get past that."""
        with self._folder.changing() as index:
            if parent is None:
                trail.stamp = index.new_stamp()
            elif not index.covering(parent):
                return
            wanted = [source for source in sources if self._is_wanted(index, source, trail.stamp)]
        batch: list[tuple[Piece, Data]] = []
        batch_bytes = 0
        for source in wanted:
            data = self._data(source)
            if data is None and source.piece.kind == FULL:
                break
            if data is not None:
                batch.append((source.piece, data))
                batch_bytes += len(data)
            if batch_bytes >= _BATCH_BYTES:
                if not self._store(batch, trail.stamp):
                    return
                batch, batch_bytes = [], 0
        self._store(batch, trail.stamp)

    @staticmethod
    def _is_wanted(index: Index, source: _Source, stamp: int) -> bool:
        """A fresh piece replaces its like, since a damaged file may be the reason why it was computed."""
        found = index.covering(source.piece)
        if found:
            index.touch(found.piece, stamp)
        return not found or (source.fresh and found.piece.tokens == source.piece.tokens)

    def _data(self, source: _Source) -> Data | None:
        def is_in_memory() -> bool:
            generation = self._generations[source.piece.kind].get(source.number, 0)
            return source.number != NO_PAGE and generation == source.generation

        data = self._copy(source) if is_in_memory() else None
        return data if is_in_memory() else source.spilled

    def _store(self, batch: list[tuple[Piece, Data]], stamp: int) -> bool:
        if not batch:
            return True
        with self._folder.changing() as index:
            return self._folder.add(index, batch, stamp)

    def _erase(self, conversation: Conversation, keep: int) -> None:
        """As `PrefixCache.forget` does."""
        size = self._shape.page_tokens
        pages = list(pages_of(first_digest(self._key, conversation.scope), conversation.tokens, size))
        with self._folder.changing() as index:
            for page, before, tokens in reversed(pages):
                longer = index.covering(Piece(before, FULL, tokens, page))
                has_other_text = longer is not None and longer.piece.tokens != tokens
                if page * size < keep or has_other_text or index.any_after(next_digest(before, tokens)):
                    return
                for kind in (FULL, WINDOW, STATE):
                    for entry in index.within(before, kind, tokens):
                        # A snapshot stays if another text has the same tokens up to it.
                        if kind != STATE or not index.covering(entry.piece._replace(kind=FULL)):
                            self._folder.remove(index, entry.piece)
