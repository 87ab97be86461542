"""What all protocols that generate have in common: submitting, streaming, keep-alives and failures."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterable

from pyllama.engine.request import Done, Scored
from pyllama.server.choices import Choice, Submission, Update
from pyllama.server.http import access, errors, wire
from pyllama.server.http.wire import Json, Response
from pyllama.server.refusals import log_refusal
from pyllama.server.service import Call


class Exchange(ABC):
    """One request in one protocol: its body as choices, and their updates as JSON. It is built on a worker thread."""

    choices: list[Choice]
    streamed: bool
    named_events = False  # an `event:` line repeats each event's type
    last_frame = b""

    @abstractmethod
    def __init__(self, call: Call) -> None: ...

    @abstractmethod
    def whole(self) -> object:
        """The reply without streaming, once every choice is done."""

    def opening(self) -> Iterable[Json]:
        return ()

    @abstractmethod
    def events(self, update: Update) -> Iterable[Json]: ...

    def closing(self) -> Iterable[Json]:
        return ()

    def keep_alive(self) -> Iterable[Json]:
        """Events to break a silence with. Without any, a comment does."""
        return ()

    def failure(self, details: Json) -> Json:
        """The status is long gone when a stream fails, so the failure is its last event."""
        return wire.error_body(details)

    @classmethod
    async def answer(cls, call: Call) -> Response:
        """Submits before it responds, so that a refusal is a plain HTTP error even with `stream`."""
        exchange = await call.work(cls)
        submission = call.cleanup.enter_context(call.service.submission(exchange.choices))
        owner = access.check_key(call.options, call.incoming.headers)
        await asyncio.to_thread(submission.submit, owner)
        if exchange.streamed:
            return wire.event_response(exchange._stream(submission, call.options.ping_interval))
        while submission.unfinished:
            await submission.next_update()
        return await asyncio.to_thread(lambda: wire.json_response(exchange.whole()))

    async def _stream(self, submission: Submission, ping_interval: float) -> AsyncIterator[bytes]:
        try:
            if frames := self._frames(self.opening()):
                yield frames
            while submission.unfinished:
                yield await self._next_frames(submission, ping_interval)
            frames = await asyncio.to_thread(lambda: self._frames(self.closing()))
        except Exception as error:
            submission.cancel()
            log_refusal("in the stream", error)
            frames = self._frames([self.failure(errors.report(error))])
        yield frames + self.last_frame

    async def _next_frames(self, submission: Submission, ping_interval: float) -> bytes:
        # Only what is sent counts against the silence, and most clients are sent nothing of the prompt's progress.
        deadline = asyncio.get_running_loop().time() + ping_interval if ping_interval > 0 else None
        frames = b""
        while submission.unfinished and not frames:
            try:
                async with asyncio.timeout_at(deadline):
                    update = await submission.next_update()
            except TimeoutError:
                return self._frames(self.keep_alive()) or b": ping\n\n"
            if isinstance(update.event, Done | Scored):  # these may spell out the whole prompt, or much of it
                frames = await asyncio.to_thread(self._translate, update)
            else:
                frames = self._translate(update)
        return frames

    def _translate(self, update: Update) -> bytes:
        return self._frames(self.events(update))

    def _frames(self, events: Iterable[Json]) -> bytes:
        return b"".join(wire.event_frame(event, self.named_events) for event in events)
