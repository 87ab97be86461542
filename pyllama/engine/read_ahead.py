"""While the engine is idle, computes a chat's history as its next turn will render it.

Many templates drop old reasoning at the next question. All that follows the last question then changes, and would be
computed while the user waits.
"""

import logging
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace

from pyllama.engine.config import EngineConfig
from pyllama.engine.executor import Executor
from pyllama.engine.generation import Generation
from pyllama.engine.helper_threads import HelperThreads
from pyllama.engine.kv.eviction import NOT_RUNNING, Limit
from pyllama.engine.kv.prefix_tree import common_prefix
from pyllama.engine.request import Done, Request
from pyllama.engine.scheduler import Scheduler, Work
from pyllama.engine.startup.loaded_model import LoadedModel
from pyllama.engine.statistics import Statistics
from pyllama.engine.task import Rows, Task
from pyllama.errors import PyllamaError

logger = logging.getLogger(__name__)

IDLE_SECONDS = 0.2  # after a request. A program that sends its next one at once would only wait for a layer
MAX_PENDING = 8  # replies; the newest is read first
STEP_TOKENS = 512  # the most that an interruption loses
STALE_SECONDS = 1800  # what has not been used for so long is less useful than a chat's next turn
_LEAST_TOKENS = 3


class _Reading(Task):
    """It runs outside the scheduler, in no slot, and nobody listens to it."""

    def rows_wanted(self, count: int) -> int:
        return 0

    def take_rows(self, rows: Rows) -> None:
        pass


@dataclass(eq=False)
class _Pending:
    reply: Generation
    rendering: bool = False
    rendered: bool = False
    reading: _Reading | None = None
    reached: int = 0  # tokens
    computed: int = 0  # of those, by reading ahead


class ReadAhead:
    """Any thread may call `interrupt`. The rest is for the engine's."""

    def __init__(
        self, model: LoadedModel, scheduler: Scheduler[Task], config: EngineConfig, wake: Callable[[], None]
    ) -> None:
        self.pending: deque[_Pending] = deque(maxlen=MAX_PENDING)
        self.statistics = Statistics(0)  # apart from the requests'
        self._cache = scheduler.cache
        self._shape = scheduler.cache.shape
        self._executor = Executor(model, scheduler, self.statistics, replace(config, speculate=False))
        self._helper = HelperThreads("read-ahead")
        self._wake = wake
        self._current: _Reading | None = None  # it has a lease
        self._last_end = 0.0
        self._clocks: deque[tuple[float, int]] = deque()  # what the cache's clock said at some times

    def ended(self, task: Task) -> None:
        """Called for every request."""
        self._last_end = now = time.monotonic()
        if not self._clocks or now - self._clocks[-1][0] >= STALE_SECONDS / 30:
            self._clocks.append((now, self._cache.ledger.clock))
        self._stale_clock()  # it drops the old marks
        for earlier in [each for each in self.pending if _supersedes(task, each.reply)]:
            self.pending.remove(earlier)
        finished = isinstance(task.end, Done) and task.end.reason in ("eos", "stop", "length")
        if isinstance(task, Generation) and task.request.next_prompt and task.use_cache and finished:
            self.pending.append(_Pending(task))

    def step(self, is_idle: Callable[[], bool]) -> bool:
        """Does a little, unless it has to wait. Gives whether it did."""
        if not self.pending or time.monotonic() - self._last_end < IDLE_SECONDS:
            return False
        pending = self.pending[-1]
        if not pending.rendered:
            if not pending.rendering:
                pending.rendering = True
                self._helper.submit(lambda: self._render(pending))
            return False
        reading = pending.reading
        if not (reading and (reading is self._current or self._begin(pending, reading))):
            self.pending.pop()
            return True
        reading.cancelled = False
        if is_idle():  # only now, since `interrupt` may have come before that was reset
            start = reading.computed
            self._compute(reading, start)
            pending.reached, pending.computed = reading.computed, pending.computed + reading.computed - start
            if not reading.gap or (reading.computed == start and is_idle()):
                pending.reply.log.info("read %d tokens ahead, for the next turn", pending.computed)
                self.pause()
                self.pending.pop()
        return True

    def interrupt(self) -> None:
        """Ends the running step after its current layer."""
        if reading := self._current:
            reading.cancelled = True
            self._executor.abandon_unwanted_step()

    def pause(self) -> None:
        """Leaves what it has done to the cache, and the running pages to requests."""
        reading, self._current = self._current, None
        if reading and reading.lease:
            self._cache.release(reading.lease)
            reading.lease = None

    def close(self) -> None:
        self.pending.clear()
        self._helper.close()

    def _render(self, pending: _Pending) -> None:
        """On the helper's thread, since a long chat takes a while."""
        reply, request = pending.reply, pending.reply.request
        assert request.next_prompt is not None
        try:
            tokens, points = request.next_prompt(reply.text)
            # The places that the reply's own request has marked keep their resume data, as for regenerating it.
            shared = common_prefix(reply.tokens, tokens)
            points = sorted({*points, *(point for point in request.resume_points if point <= shared)} - {len(tokens)})
            ahead = Request(prompt=tokens, resume_points=points, cache_salt=request.cache_salt, owner=request.owner)
            pending.reading = _Reading(ahead, lambda _: None, reply.tokenizer, self._shape)
        except PyllamaError as error:  # the next turn will be refused, or the template gives no place to stop at
            reply.log.debug("nothing is read ahead: %s", error)
        finally:
            pending.rendered = True
            self._wake()

    def _begin(self, pending: _Pending, reading: _Reading) -> bool:
        cache, sequel = self._cache, pending.reply.conversation.sequel
        match = cache.find(reading.scope, reading.tokens)
        # After an interruption, other requests may have pushed out what it had done, and would do so again.
        if sequel.erased or len(reading.tokens) - match.known < _LEAST_TOKENS or match.usable < pending.reached:
            return False
        reading.lease, self._current = cache.acquire(match, reading.conversation), reading
        if not cache.reserve(reading.lease, len(reading.tokens), Limit(NOT_RUNNING.stage, self._stale_clock())):
            pending.reply.log.info("nothing is read ahead, for lack of room; a larger --cache-ram would allow it")
            self.pause()
            return False
        sequel.tokens = reading.tokens
        return True

    def _compute(self, reading: _Reading, start: int) -> None:
        lease, size = reading.lease, self._shape.page_tokens
        assert lease is not None
        count = min(reading.gap, self._shape.step_tokens, STEP_TOKENS)
        self._cache.extend(lease, start + count)
        self._executor.step([Work(reading, lease, count)])
        for node in lease.nodes[start // size : self._shape.pages_for(lease.computed)]:
            first = node.read_ahead.start if node.read_ahead else max(start, node.index * size)
            node.read_ahead = range(first, min(lease.computed, (node.index + 1) * size))

    def _stale_clock(self) -> int:
        """A reading of the cache's clock from at least STALE_SECONDS ago, or -1."""
        then = time.monotonic() - STALE_SECONDS
        while len(self._clocks) > 1 and self._clocks[1][0] <= then:
            self._clocks.popleft()
        return self._clocks[0][1] if self._clocks and self._clocks[0][0] <= then else -1


def _supersedes(task: Task, earlier: Generation) -> bool:
    """Whether it has all the messages of the earlier request, and so is its next turn or another reply to it."""
    messages = max(earlier.request.resume_points, default=earlier.prompt_length)
    return task.scope == earlier.scope and task.tokens[:messages] == earlier.tokens[:messages]
