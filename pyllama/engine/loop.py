"""The engine's thread and its inbox. Whatever happens on it, every task and every callback gets an answer."""

import logging
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

from pyllama.engine.config import EngineConfig
from pyllama.engine.disk.disk_cache import Disk, DiskCache
from pyllama.engine.executor import Executor
from pyllama.engine.kv.prefix_cache import PrefixCache
from pyllama.engine.read_ahead import ReadAhead
from pyllama.engine.request import Failed
from pyllama.engine.scheduler import Scheduler, Work
from pyllama.engine.startup.loaded_model import LoadedModel
from pyllama.engine.statistics import Statistics
from pyllama.engine.status import SlotStatus, Status
from pyllama.engine.task import Task
from pyllama.errors import EngineError, PyllamaError
from pyllama.hardware.pulse import Pulse

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.1  # while something waits for time to pass

T = TypeVar("T")
Action = Callable[[Scheduler[Task]], T]


@dataclass(frozen=True, eq=False)
class _Callback:
    action: Action[Any]
    slot: int | None
    answer: Future[Any]


class Loop:
    """Any thread may call the public methods but `run_once`, even from a finalizer. After `stop`, add nothing."""

    def __init__(self, model: LoadedModel, config: EngineConfig, disk: Disk | None = None) -> None:
        self.scheduler: Scheduler[Task] = Scheduler(PrefixCache(model.kv, model.decoder))
        self.error: EngineError | None = None
        self.unanswered: set[Task] = set()  # apart from the scheduler, which a failure may leave in any state
        self._model = model
        self._statistics = Statistics(model.kv.parallel)
        self._executor = Executor(model, self.scheduler, self._statistics, config)
        self._inbox: queue.SimpleQueue[Task | _Callback | None] = queue.SimpleQueue()  # None only wakes the thread
        self._callbacks: list[_Callback] = []
        self._stopping = False
        self._wake = partial(self._inbox.put, None)
        self._disk = DiskCache(self.scheduler, disk, self._wake) if disk else None
        self._read_ahead = ReadAhead(model, self.scheduler, config, self._wake) if config.read_ahead else None
        # A daemon, so that it is still there when atexit handlers come to stop it.
        self.thread = threading.Thread(target=self._run, name="pyllama-engine", daemon=True)

    def submit(self, task: Task) -> None:
        try:
            self.unanswered.add(task)
            self._send(task)
        except BaseException:  # Ctrl-C, before or after either line. The task must still be answered, and only once
            task.cancelled = True
            self._send(task)
            raise

    def post(self, action: Action[T], slot: int | None = None) -> Future[T]:
        """Run `action` on the engine's thread between two steps, once no request runs in `slot`.

        It may refuse with a PyllamaError. Any other exception is a failure of the engine.
        """
        callback = _Callback(action, slot, Future())
        callback.answer.set_running_or_notify_cancel()
        self._send(callback)
        return callback.answer

    def cancel(self, task: Task) -> None:
        task.cancelled = True
        self._executor.abandon_unwanted_step()
        if task.loading:
            self._wake()

    def stop(self) -> None:
        self._stopping = True
        self._executor.stop()
        self._send(None)

    def status(self) -> Status:
        """Read while the engine's thread works, so the figures may be one step apart."""
        running = {task.slot: task.status() for task in self.scheduler.running.copy()}
        last_requests = enumerate(self._statistics.last_requests)
        cache, folder = self.scheduler.cache, self._disk.folder if self._disk else None
        return Status(
            slots=[SlotStatus(slot in running, running.get(slot, last)) for slot, last in last_requests],
            waiting=max(0, len(self.unanswered) - len(running)),
            preemptions=self.scheduler.preemptions,
            running_bytes=cache.ledger.held_bytes,
            cache_bytes=cache.settled_bytes,
            cache_limit=cache.shape.cache_bytes,
            totals=replace(self._statistics.totals),
            disk_bytes=folder.used if folder else 0,
            disk_limit=(folder.limit or 0) if folder else 0,
            computed_ahead=self._read_ahead.statistics.totals.prompt_tokens if self._read_ahead else 0,
        )

    def pulse(self) -> Pulse | None:
        """Layers are counted, since a step may take minutes."""
        if not self.unanswered or self.thread.ident is None:
            return None
        progress = self._model.decoder.progress + (self._disk.folder.progress if self._disk else 0)
        return Pulse(progress, time.clock_gettime(time.pthread_getcpuclockid(self.thread.ident)))

    def run_once(self) -> bool:
        """Take in what has come, and compute what the scheduler plans. Gives whether there may be more to do."""
        while not self._inbox.empty():
            self._receive()
        if self._read_ahead:
            if self._is_idle():
                return self._read_ahead.step(self._is_idle)
            self._read_ahead.pause()
        for task in [*self.scheduler.running, *self.scheduler.waiting]:
            if task.cancelled:
                task.finish("cancelled")
                self._end(task)
        self._run_callbacks()
        if self._disk and self._disk.loads.active:
            self._disk.loads.poll()
        by_output: tuple[list[Work[Task]], ...] = ([], [])  # one step gives logits or hidden states, but not both
        for item in self.scheduler.plan():
            by_output[item.sequence.wants_hidden_states].append(item)
        for work in by_output:
            if work:
                self._executor.step(work)
            for item in work:
                if item.sequence.end:
                    self._end(item.sequence)
        return any(by_output)

    def _is_idle(self) -> bool:
        return self._inbox.empty() and not (self.unanswered or self._callbacks or self._stopping)

    def _send(self, message: Task | _Callback | None) -> None:
        self._inbox.put(message)
        if self._read_ahead:
            self._read_ahead.interrupt()

    def _run(self) -> None:
        try:
            self._model.pin_caller()
            while not self._stopping:
                if not (self.run_once() or self._stopping):
                    is_timed = self.unanswered or (self._read_ahead and self._read_ahead.pending)
                    self._receive(_POLL_SECONDS if is_timed else None)
            self._keep_unfinished_work()
        except PyllamaError as error:  # no bug, so its sentence says all
            self.error = EngineError(f"the engine has stopped: {error}")
            logger.error("%s", self.error)
        except BaseException as error:  # even SystemExit, which would end this thread without a word
            self.error = EngineError(f"the engine has failed: {error!r}")
            logger.exception("the engine has failed")
        # Other threads may not have seen the failure yet, so go on refusing what they send until `stop`.
        self._dismiss_all()
        while not (self._stopping and self._inbox.empty()):
            if isinstance(message := self._inbox.get(), _Callback):
                self._callbacks.append(message)
            self._dismiss_all()
        self._dismiss_all()
        for part in (self._read_ahead, self._disk):
            if part:
                part.close()

    def _keep_unfinished_work(self) -> None:
        """The disk cache takes what a lease has not yet offered it when the lease ends."""
        if self._read_ahead:
            self._read_ahead.pause()
        for task in self.scheduler.running.copy() if self._disk else ():
            self.scheduler.remove(task)

    def _dismiss_all(self) -> None:
        """After a failure or `stop`. The pages may be in any state, so they are left alone."""
        for task in self.unanswered.copy():
            if self.error:
                task.end = Failed(self.error)
            else:
                task.finish("cancelled")
            self._answer(task)
        while self._callbacks:
            self._callbacks.pop().answer.set_exception(self.error or EngineError("the model is closed"))

    def _receive(self, seconds: float | None = None) -> None:
        """Waits if the inbox is empty."""
        try:
            message = self._inbox.get(timeout=seconds)
        except queue.Empty:
            return
        if isinstance(message, _Callback):
            self._callbacks.append(message)
        elif message in self.unanswered and not message.scheduled:
            message.scheduled = True
            self.scheduler.add(message)

    def _run_callbacks(self) -> None:
        for callback in self._callbacks.copy():
            if callback.slot is None or callback.slot in self.scheduler.slots.free:
                try:
                    callback.answer.set_result(callback.action(self.scheduler))
                except PyllamaError as error:
                    callback.answer.set_exception(error)
                self._callbacks.remove(callback)

    def _end(self, task: Task) -> None:
        if task.lease:
            self._statistics.last_requests[task.slot] = task.status()
        self.scheduler.remove(task)
        self._answer(task)
        if self._read_ahead:
            self._read_ahead.ended(task)

    def _answer(self, task: Task) -> None:
        assert task.end is not None
        self._statistics.count_end(task)
        self.unanswered.remove(task)
        task.emit(task.end)
