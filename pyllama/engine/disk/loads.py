"""Fills a sequence's pages from the folder, in place of computing them.

A sequence that has just been admitted is left out of the steps while this goes on:

1. A helper thread searches the folder.
2. The engine's thread provides pages for what was found.
3. A helper thread reads the files into them.
4. The engine's thread records them as computed. If a file was damaged, the sequence is admitted anew instead.
"""

import threading
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from weakref import WeakKeyDictionary

from pyllama.engine.disk.folder import Folder
from pyllama.engine.disk.index import Entry
from pyllama.engine.disk.pieces import Data, first_digest
from pyllama.engine.disk.search import Found, search
from pyllama.engine.disk.write_behind import WriteBehind
from pyllama.engine.helper_threads import HelperThreads
from pyllama.engine.kv.lease import Lease
from pyllama.engine.scheduler import Reuse, Scheduler
from pyllama.engine.task import Task
from pyllama.native.limits import STATE

LEAST_TOKENS = 16  # fewer are computed about as quickly as they are read
MAX_FAILURES = 4  # of one sequence
PATIENCE_SECONDS = 10.0  # with a disk that does nothing
WRITER_SECONDS = 2.0  # that a search waits for pieces which have left memory and are not yet written


class _Load:
    def __init__(self, task: Task, lease: Lease, reuse: Reuse) -> None:
        self.task = task
        self.lease = lease
        self.reuse = reuse
        self.begun = self.last_sign = time.monotonic()
        self.found = Found()
        self.staged = False
        self.complete = False  # all its pieces are in their pages
        self.busy = False  # a helper has it
        self.abandoned = False
        self.filling = threading.Lock()  # held while a helper writes to a page

    def abandon(self) -> None:
        """From then on, no helper touches its pages."""
        with self.filling:
            self.abandoned = True


class Loads:
    def __init__(
        self,
        scheduler: Scheduler[Task],
        folder: Folder,
        key: bytes,
        writer: WriteBehind,
        helpers: HelperThreads,
        wake: Callable[[], None],
    ) -> None:
        self.active: list[_Load] = []
        self._scheduler = scheduler
        self._cache = scheduler.cache
        self._folder = folder
        self._key = key
        self._writer = writer
        self._helpers = helpers
        self._wake = wake
        self._failures: WeakKeyDictionary[Task, int] = WeakKeyDictionary()
        self._stalled: _Load | None = None  # the last for which patience ran out

    def start(self, task: Task, reuse: Reuse) -> None:
        """In place of `task.started`, which is called once it is known how much was reused."""
        disk_works = not (self._stalled and self._stalled.busy) and self._failures.get(task, 0) < MAX_FAILURES
        if not (task.lease and task.use_cache and task.gap > LEAST_TOKENS and disk_works):
            task.started(reuse)
            return
        task.loading = load = _Load(task, task.lease, reuse)
        self.active.append(load)
        # The last token is always computed.
        self._hand_over(load, partial(self._search, load, task.tokens[:-1], self._writer.caught_up))

    def poll(self) -> None:
        """Takes each load to its next stage, if its helper is done."""
        for load in self.active.copy():
            if load.abandoned:
                self.active.remove(load)
            elif load.busy:
                if time.monotonic() - load.last_sign > PATIENCE_SECONDS:
                    load.task.log.warning("the disk cache does not answer, so the prompt is computed")
                    self._stalled = load
                    self._scheduler.restart(load.task)
            elif load.staged and not load.complete:
                self._failures[load.task] = self._failures.get(load.task, 0) + 1
                self._scheduler.restart(load.task)
            elif load.staged or load.found.usable < load.lease.computed + LEAST_TOKENS:
                self._finish(load)
            else:
                self._stage(load)

    def _stage(self, load: _Load) -> None:
        load.staged = True
        state = self._cache.stage(load.lease, load.found.usable, load.found.logged)
        self._hand_over(load, partial(self._read, load, state))

    def _finish(self, load: _Load) -> None:
        task, lease = load.task, load.lease
        count = load.found.usable - lease.computed if load.staged else 0
        task.loading = None
        self.active.remove(load)
        if count:
            lease.started_at = load.found.usable
            self._scheduler.advance(task, count)
        self._cache.expect_fork(lease, load.found.known)
        task.started(replace(load.reuse, from_disk=count, seconds=time.monotonic() - load.begun))

    def _hand_over(self, load: _Load, work: Callable[[], None]) -> None:
        def run() -> None:
            try:
                with self._folder.tolerating():
                    if not load.abandoned:
                        work()
            finally:
                load.busy = False
                self._wake()

        load.busy, load.last_sign = True, time.monotonic()
        self._helpers.submit(run)

    # On a helper's thread

    def _search(self, load: _Load, tokens: list[int], caught_up: threading.Event) -> None:
        caught_up.wait(WRITER_SECONDS)
        lease = load.lease
        with self._folder.reading() as index:
            if index:
                first = first_digest(self._key, lease.scope)
                load.found = search(self._folder, index, self._cache.shape, first, tokens, lease.computed)

    def _read(self, load: _Load, state: int) -> None:
        for entry in load.found.entries:
            data = self._folder.read(entry)
            with load.filling:
                if data is None or load.abandoned:
                    return
                self._fill(load, entry, data, state)
            for each in self.active.copy():  # those that wait for a helper wait for a disk that works
                each.last_sign = time.monotonic()
        load.complete = True

    def _fill(self, load: _Load, entry: Entry, data: Data, state: int) -> None:
        piece, lease, store = entry.piece, load.lease, self._cache.ledger.store
        if piece.kind == STATE:
            store.write_state(state, piece.logged, data)
        elif data:
            # From the page's start, even if the lease has that: compressed attention spreads a block's summary over
            # the block's positions once it ends. For the rest, this writes the bytes that are there.
            size = self._cache.shape.page_tokens
            count = min(size, load.found.usable - piece.page * size)
            wanted = memoryview(data)[: len(data) // piece.token_count * count]
            store.write_page(piece.kind, int(lease.tables[piece.kind][piece.page]), 0, count, wanted)
