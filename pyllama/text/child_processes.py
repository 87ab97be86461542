"""Processes that answer a line with a line, for work that may have to be stopped and must not hold our GIL."""

import atexit
import contextlib
import os
import subprocess
import sys
import threading
from pathlib import Path

import psutil

from pyllama.errors import EngineError
from pyllama.hardware.pulse import Pulse


class ChildProcesses:
    """Up to `most` runs of `program`, started when they are needed. Each ends when its input closes."""

    def __init__(self, program: Path, most: int, purpose: str) -> None:
        self._program, self._most, self._purpose = program, most, purpose
        self.forget()
        atexit.register(self.close)
        os.register_at_fork(after_in_child=self.forget)

    def forget(self) -> None:
        self._idle: list[subprocess.Popen[bytes]] = []
        self._busy: set[subprocess.Popen[bytes]] = set()
        self._jobs_ended = 0
        self._available = threading.Semaphore(self._most)

    def ask(self, job: bytes) -> bytes | int:
        """The answer, or the exit status of a process that gave none."""
        with self._available:
            process, answer = self._take(), b""
            assert process.stdin and process.stdout
            try:
                self._busy.add(process)
                with contextlib.suppress(BrokenPipeError):
                    process.stdin.write(job)
                    process.stdin.flush()
                    answer = process.stdout.readline()
            finally:  # after a KeyboardInterrupt too, or the next job would get this one's answer
                self._busy.discard(process)
                self._jobs_ended += 1
                if answered := answer.endswith(b"\n"):
                    self._idle.append(process)
                else:
                    _end(process)
            return answer if answered else process.returncode

    def pulse(self) -> Pulse | None:
        """A process limits its own CPU time, which does not help once it is stopped or stuck in the kernel."""
        busy, cpu_seconds = self._busy.copy(), 0.0
        for process in busy:
            with contextlib.suppress(psutil.Error):  # it has just ended
                times = psutil.Process(process.pid).cpu_times()
                cpu_seconds += times.user + times.system
        return Pulse(self._jobs_ended, cpu_seconds) if busy else None

    def end_busy(self) -> None:
        """Their jobs fail."""
        for process in self._busy.copy():
            process.kill()

    def close(self) -> None:
        idle, self._idle = self._idle, []
        for process in idle:
            _end(process)

    def _take(self) -> subprocess.Popen[bytes]:
        with contextlib.suppress(IndexError):
            while (process := self._idle.pop()).poll() is not None:
                _end(process)
            return process
        try:
            return subprocess.Popen(
                [sys.executable, "-P", self._program],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
                process_group=0,  # Ctrl-C in a terminal is not meant for it
            )
        except OSError as error:
            raise EngineError(f"the process that {self._purpose} cannot be started: {error}") from None


def _end(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(BrokenPipeError), process:
        process.kill()
