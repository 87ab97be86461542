"""Carries one request's events from the engine's thread to threads and event loops that wait for them."""

import asyncio
import os
import queue
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from pyllama.engine.engine import Ticket
from pyllama.engine.request import Done, Event, Failed, Progress, Scored, Token
from pyllama.errors import EngineError


class Mailbox:
    """It takes no lock, so neither Ctrl-C nor a finalizer can leave the engine's thread waiting for one."""

    def __init__(self) -> None:
        self.tokens: list[Token] = []  # all so far, read or not
        self.end: Done | Failed | None = None
        self._waiters: dict[Callable[[], object], float] = {}  # how to wake each, and the tokens it has seen
        self._process = os.getpid()
        self._ticket: Ticket | None = None
        self._cancelled = False

    def hold(self, ticket: Ticket) -> None:
        self._ticket = ticket
        if self._cancelled:
            ticket.cancel()

    def cancel(self) -> None:
        self._cancelled = True
        ticket, self._ticket = self._ticket, None  # it refers back to this object
        if ticket:
            ticket.cancel()

    def put(self, event: Event) -> None:
        if isinstance(event, Scored):  # for LLM.score, which asks for no reply
            self.tokens += event.tokens
        elif not isinstance(event, Progress):
            self._store(event)
        if self._cancelled and not self.end:
            # Ctrl-C may have come before `hold` got the ticket. The engine also cancels a request whose sink fails.
            raise EngineError("the reply was cancelled")

    def _store(self, event: Token | Done | Failed) -> None:
        if isinstance(event, Token):
            self.tokens.append(event)
        else:
            self.end = event
        for wake, seen in self._waiters.copy().items():
            if self.end or len(self.tokens) > seen:
                with suppress(RuntimeError):  # its event loop has been closed
                    wake()

    def wait(self, seen: float) -> None:
        """Until there are more than `seen` tokens, or the end."""
        signals: queue.SimpleQueue[None] = queue.SimpleQueue()
        wake = partial(signals.put, None)
        try:
            self._waiters[wake] = seen
            while self._must_wait(seen):
                signals.get()
        finally:
            self._waiters.pop(wake, None)

    async def async_wait(self, seen: float) -> None:
        signals: asyncio.Queue[None] = asyncio.Queue()
        wake = partial(asyncio.get_running_loop().call_soon_threadsafe, signals.put_nowait, None)
        try:
            self._waiters[wake] = seen
            while self._must_wait(seen):
                await signals.get()
        finally:
            self._waiters.pop(wake, None)

    def _must_wait(self, seen: float) -> bool:
        if self.end or len(self.tokens) > seen:
            return False
        if os.getpid() != self._process:
            raise EngineError("a reply cannot be awaited after fork, since the model runs in the parent process")
        return True
