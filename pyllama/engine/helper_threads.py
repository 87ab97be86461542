"""Threads for work that the engine's thread must not wait for."""

import logging
import queue
import threading
from collections.abc import Callable

logger = logging.getLogger(__name__)


class HelperThreads:
    """Unlike an executor's, they start at once: one that the engine's thread started would be pinned to its core.

    They are daemons, so a disk that hangs cannot keep the process from ending.
    """

    def __init__(self, name: str, count: int = 1) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._threads = [threading.Thread(target=self._run, name=f"pyllama-{name}", daemon=True) for _ in range(count)]
        for thread in self._threads:
            thread.start()

    def submit(self, job: Callable[[], None]) -> None:
        self._jobs.put(job)

    def close(self) -> None:
        """They end after the jobs that they have."""
        for _ in self._threads:
            self._jobs.put(None)

    def join(self, seconds: float) -> bool:
        """Waits so long for each, and gives whether all have ended."""
        for thread in self._threads:
            if thread is not threading.current_thread():  # a finalizer may run on any thread
                thread.join(seconds)
                if thread.is_alive():
                    return False
        return True

    def _run(self) -> None:
        while job := self._jobs.get():
            try:
                job()
            except Exception:
                logger.exception("background work has failed")
            del job  # it may hold the model
