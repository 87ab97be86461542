"""The one internal request, a list of choices, and the one stream of updates that answers it."""

import asyncio
import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from pyllama.engine.engine import Engine, Ticket
from pyllama.engine.request import Done, Event, Failed, Progress, Request, Scored, Timings, Token
from pyllama.request_log import RequestLog
from pyllama.server.courier import running_courier
from pyllama.server.http.errors import UnavailableError
from pyllama.server.protocols.reports import summary
from pyllama.text import Content, Delta, Reasoning, ReplyParser

logger = logging.getLogger(__name__)

_CUT_SHORT = "the server is shutting down, so the reply was cut short"


class Choice:
    """One reply: what the engine is asked for, and what has come so far. Without a parser, all its text is content."""

    def __init__(self, index: int, request: Request, parser: ReplyParser | None = None) -> None:
        self.index = index
        self.request = request
        self.deltas: list[Delta] = []
        self.tokens: list[Token] = []
        self.scored: list[Token] = []  # of the prompt
        self.reasoning_tokens = 0
        self.done: Done | None = None
        self._parser = parser
        self._progress = Progress(len(request.prompt), 0, 0, 0.0)
        self._first_time = self._last_time = 0.0

    def take(self, event: Progress | Scored | Token | Done, when: float) -> list[Delta]:
        if isinstance(event, Progress):
            self._progress = event
            return []
        if isinstance(event, Scored):
            self.scored += event.tokens
            return []
        if isinstance(event, Token):
            self._first_time, self._last_time = self._first_time or when, when
            self.tokens.append(event)
        else:
            self.done = event
        if self._parser:
            deltas = [*self._parser.push(event.text), *(self._parser.finish() if self.done else ())]
        else:
            deltas = [Content(event.text)] if event.text else []
        if any(isinstance(delta, Reasoning) for delta in deltas):
            self.reasoning_tokens = len(self.tokens)
        self.deltas += deltas
        return deltas

    @property
    def timings(self) -> Timings:
        if self.done:
            return self.done.timings
        progress, seconds = self._progress, self._last_time - self._first_time
        return Timings(progress.cached, progress.total, progress.seconds, len(self.tokens), seconds, 0.0)

    @property
    def ending(self) -> str:
        """The engine's reason, or "calls" for a reply that now waits for its tools."""
        assert self.done is not None
        if not self._parser or self.done.reason not in ("eos", "stop"):
            return self.done.reason
        if self._parser.cut_off:  # a client must not take a part of a call for a finished answer
            return "length"
        return "calls" if self._parser.calls else self.done.reason


@dataclass(frozen=True)
class Update:
    choice: Choice
    event: Progress | Scored | Token | Done
    deltas: list[Delta]


class Submission:
    """Carries the events of some choices from the engine's thread to the event loop on which it is made."""

    def __init__(self, engine: Engine, choices: Sequence[Choice]) -> None:
        self.unfinished = len(choices)
        self._engine, self._choices = engine, choices
        self._courier = running_courier()
        # The engine must never wait for a slow reader. The context's length bounds what can pile up here.
        self._events: asyncio.Queue[tuple[Choice, Event, float]] = asyncio.Queue()
        self._tickets: list[Ticket] = []
        self._cancelled = False
        self._log = RequestLog(logger)

    def submit(self, owner: str) -> None:
        """For a worker thread, since the engine checks the prompt and compiles the grammar on its caller's."""
        for choice in self._choices:
            ticket = self._engine.submit(replace(choice.request, owner=owner), partial(self._deliver, choice))
            self._tickets.append(ticket)
            if self._cancelled:
                return ticket.cancel()

    def _deliver(self, choice: Choice, event: Event) -> None:
        self._courier.send(self._events, (choice, event, time.monotonic()))

    async def next_update(self) -> Update:
        """Raises the failure of any choice. Nothing is lost if the wait is cancelled."""
        if not self._events.empty():
            await asyncio.sleep(0)  # `get` would not yield, and a backlog would hold up every other call
        choice, event, when = await self._events.get()
        if isinstance(event, Failed):
            raise event.error
        if isinstance(event, Done):
            if event.reason == "cancelled":  # a reply that was cut off must not pass for a whole one
                raise UnavailableError(_CUT_SHORT)
            self.unfinished -= 1
            self._log.info("%s", summary(event))
        return Update(choice, event, choice.take(event, when))

    def interrupt(self) -> None:
        """From any thread. The engine would answer only when its layer ends, which may be after the process does."""
        self._deliver(self._choices[0], Failed(UnavailableError(_CUT_SHORT)))

    def cancel(self) -> None:
        self._cancelled = True
        tickets, self._tickets = self._tickets, []  # they refer back to this object, which would outlive its call
        if self.unfinished and tickets:
            for ticket in tickets:
                ticket.cancel()
            self._log.info("cancelled a request whose client has left or was sent an error")
