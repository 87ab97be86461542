"""The engine's thread: plan a step, compute it, hand out the tokens."""

import logging
import queue
import threading
import time
from collections.abc import Callable

from pyllama.engine.generation import Generation
from pyllama.engine.prefix_cache import PrefixCache
from pyllama.engine.request import Failed
from pyllama.engine.runner import Runner
from pyllama.engine.scheduler import Scheduler, Work
from pyllama.engine.speculation import MAX_DRAFT, DraftCost
from pyllama.errors import EngineError
from pyllama.native.limits import GENERATING, READING

logger = logging.getLogger(__name__)


class Loop:
    """`post`, `cancel` and `stop` take no lock, so any thread may call them, even from a finalizer."""

    def __init__(self, runner: Runner, on_end: Callable[[Generation], None], speculate: bool) -> None:
        self.scheduler: Scheduler[Generation] = Scheduler(PrefixCache(runner.kv, runner.decoder))
        self.error: EngineError | None = None
        self._runner = runner
        self._on_end = on_end
        self._draft_cost = DraftCost() if speculate else None
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._computing: list[Work[Generation]] = []
        self._stopping = False
        # A daemon, so that it is still there when atexit handlers come to stop it.
        self.thread = threading.Thread(target=self._run, name="pyllama-engine", daemon=True)

    def post(self, action: Callable[[], None]) -> None:
        """Run `action` on the engine's thread, between two steps."""
        self._inbox.put(action)

    def cancel(self, generation: Generation) -> None:
        generation.cancelled = True
        self._abandon_unwanted_step()

    def stop(self) -> None:
        self._stopping = True
        self._abandon_unwanted_step()
        self.post(lambda: None)

    def _abandon_unwanted_step(self) -> None:
        # If this comes late and hits the next step, that step is merely planned again.
        work = self._computing
        if work and (self._stopping or all(item.sequence.cancelled for item in work)):
            self._runner.decoder.cancel.set(True)

    def _sequences(self) -> list[Generation]:
        return [*self.scheduler.running, *self.scheduler.waiting]

    def _run(self) -> None:
        self._runner.take_seat()
        while not self._stopping or self._sequences() or not self._inbox.empty():
            try:
                self._turn()
            except Exception as error:
                logger.exception("the engine has failed")
                self.error = EngineError(f"the engine has failed: {error!r}")

    def _turn(self) -> None:
        if not self._sequences():
            self._inbox.get()()
        while not self._inbox.empty():
            self._inbox.get()()
        if self.error:
            return self._fail_all(self.error)
        for generation in self._sequences():
            if generation.cancelled or self._stopping:
                generation.finish("cancelled")
                self._end(generation)
        if work := self.scheduler.plan():
            self._compute(work)
        return None

    def _fail_all(self, error: EngineError) -> None:
        """The pages may be in any state, so they are left alone."""
        failed = self._sequences()
        self.scheduler.running.clear()
        self.scheduler.waiting.clear()
        for generation in failed:
            generation.end = Failed(error)
            self._on_end(generation)

    def _compute(self, work: list[Work[Generation]]) -> None:
        alone = len(work) == 1 and work[0].sequence.gap == 1
        drafts = self._drafts(work[0]) if alone and self._draft_cost else []
        batch = []
        for item in work:
            start, outputs = item.lease.computed, int(item.count == item.sequence.gap) + len(drafts)
            batch.append((item.sequence.tokens[start : start + item.count] + drafts, start, outputs, item.lease.tables))
        self._runner.decoder.cancel.set(False)
        self._computing = work
        self._abandon_unwanted_step()
        started = time.perf_counter()
        logits = self._runner.decoder.step(batch, READING if any(item.count > 1 for item in work) else GENERATING)
        self._computing = []
        if logits is None:
            return
        if alone and self._draft_cost:
            self._draft_cost.record(len(drafts), time.perf_counter() - started)
        rows = iter(logits)
        for item in work:
            generation = item.sequence
            self.scheduler.advance(generation, item.count)
            generation.report_progress()
            if generation.gap == 0:
                generation.take(next(rows))
            for draft in drafts:
                if generation.end or generation.tokens[-1] != draft:
                    break
                self.scheduler.advance(generation, 1)
                generation.take(next(rows))
            if generation.end:
                self._end(generation)

    def _drafts(self, item: Work[Generation]) -> list[int]:
        """Only for a reply that runs alone: beside others, the step's memory traffic is shared already."""
        assert self._draft_cost is not None
        generation = item.sequence
        most = min(MAX_DRAFT, self._runner.kv.step_tokens - 1, generation.tokens_left - 1)
        drafts = self._draft_cost.choose(generation.drafter.guess(generation.tokens, most))
        self.scheduler.cache.extend(item.lease, len(generation.tokens) + len(drafts))
        return drafts

    def _end(self, generation: Generation) -> None:
        self.scheduler.remove(generation)
        self._on_end(generation)
