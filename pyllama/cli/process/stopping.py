"""Ends a daemon on SIGTERM or Ctrl-C: in good order if it can, and soon in any case."""

import logging
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn

from pyllama.cli.process import output

GRACE_SECONDS = 5

_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_progress: list[Callable[[], int]] = []


class _Stop(KeyboardInterrupt):
    """The plain class, once it has passed through an `exec`, makes Python die of SIGINT even if it is caught."""


@contextmanager
def until_signalled(*, end_process: bool) -> Iterator[None]:
    """A signal interrupts the block, and that is no failure. With `end_process` the process then exits with 0.

    If the block fails instead, such a process has GRACE_SECONDS to report that and end.
    """
    signalled = False

    def interrupt(*_: object) -> None:
        nonlocal signalled
        if not signalled:  # a second signal must not break off the cleaning up
            signalled = True
            raise _Stop

    previous = {number: signal.getsignal(number) for number in _SIGNALS}
    try:
        for number in _SIGNALS:
            signal.signal(number, interrupt)
        if end_process:
            _start_watchdog()
        yield
    except BaseException:
        if not signalled:  # a library that is interrupted may raise an error of its own instead
            if end_process:
                _limit_exit()
            raise
        if end_process:
            _exit()
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def extend_grace(progress: Callable[[], int]) -> None:
    """After a signal, the process gets another GRACE_SECONDS whenever this count has changed in the last."""
    _progress.append(progress)


def _start_watchdog() -> None:
    """Python runs no handler while the main thread is in native code, as in a download, but it does write to a pipe."""
    main = threading.get_ident()
    read, write = os.pipe()
    os.set_blocking(write, False)
    signal.set_wakeup_fd(write, warn_on_full_buffer=False)

    def watch() -> None:
        while os.read(read, 1)[0] not in _SIGNALS:
            pass
        # The kernel may have given the signal to another thread, which does not wake the main one.
        signal.pthread_kill(main, signal.SIGTERM)
        before = None
        while (now := [progress() for progress in _progress]) != before:
            before = now
            time.sleep(GRACE_SECONDS)
        _exit()

    threading.Thread(target=watch, name="pyllama-watchdog", daemon=True).start()


def _limit_exit() -> None:
    timer = threading.Timer(GRACE_SECONDS, os._exit, [1])
    timer.daemon = True
    timer.start()


def _exit() -> NoReturn:
    """An ordinary exit would wait for worker threads, and a tokenization cannot be interrupted."""
    logging.getLogger(__name__).info("stopped")
    output.drain()
    os._exit(0)
