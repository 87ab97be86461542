"""Carries one request's events from the engine's thread to the event loop."""

import asyncio
import logging

from pyllama.engine.engine import Engine
from pyllama.engine.request import Done, Event, Failed, Progress, Request, Token
from pyllama.server.errors import UnavailableError
from pyllama.server.reports import summary

logger = logging.getLogger(__name__)


class Generation:
    """Submits at once, so that a refusal is a plain HTTP error. Iteration ends with Done, or raises the failure."""

    def __init__(self, engine: Engine, request: Request) -> None:
        self._loop = asyncio.get_running_loop()
        # The engine must never wait for a slow reader. The context's length bounds what can pile up here.
        self._events: asyncio.Queue[Event] = asyncio.Queue()
        self._ended = False
        self._ticket = engine.submit(request, self._deliver)

    def _deliver(self, event: Event) -> None:
        self._loop.call_soon_threadsafe(self._events.put_nowait, event)

    def __aiter__(self) -> "Generation":
        return self

    async def __anext__(self) -> Progress | Token | Done:
        if self._ended:
            raise StopAsyncIteration
        if not self._events.empty():
            await asyncio.sleep(0)  # `get` would not yield, and a backlog would hold up every other call
        event = await self._events.get()
        self._ended = isinstance(event, Done | Failed)
        if isinstance(event, Failed):
            raise event.error
        if isinstance(event, Done):
            if event.reason == "cancelled":  # a reply that was cut off must not pass for a whole one
                raise UnavailableError("the server is shutting down, so the reply was cut short")
            logger.info("%s", summary(event))
        return event

    async def collect(self) -> tuple[list[Token], Done]:
        tokens = []
        while not isinstance(event := await anext(self), Done):
            if isinstance(event, Token):
                tokens.append(event)
        return tokens, event

    def cancel(self) -> None:
        if not self._ended:
            self._ticket.cancel()
            logger.info("cancelled a request whose client has left")
