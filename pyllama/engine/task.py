"""What every request has while it is in the engine, whether it wants a reply or an embedding."""

import itertools
import logging
import time
from abc import ABC, abstractmethod
from numbers import Integral
from reprlib import repr as brief
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from pyllama.engine.checks import check_fields, check_value, whole_number
from pyllama.engine.kv.pages import KvShape
from pyllama.engine.kv.prefix_tree import CacheScope
from pyllama.engine.kv.resume import Miss
from pyllama.engine.kv.slots import Conversation
from pyllama.engine.request import Done, Event, Failed, Progress, Reason, Request, Sink, Timings
from pyllama.engine.scheduler import Reuse, Sequence
from pyllama.engine.status import RequestStatus
from pyllama.errors import ContextOverflowError, EngineError, RequestError
from pyllama.request_log import RequestLog
from pyllama.text import Tokenizer

logger = logging.getLogger(__name__)

Rows = NDArray[np.float32]  # what a step gives: a row of logits, or of hidden states, for each position that wants one

PROGRESS_SECONDS = 10  # between the log's lines about a prompt that is being computed

_ids = itertools.count()


class Task(Sequence, ABC):
    """Built on the submitting thread, which so gets the errors of a bad request. From then on it is the engine's."""

    wants_hidden_states: ClassVar[bool] = False  # instead of logits

    def __init__(self, request: Request, sink: Sink, tokenizer: Tokenizer, shape: KvShape) -> None:
        check_request(request, tokenizer, shape)
        # Python loops, since one native call over a long prompt would keep the GIL from the engine for milliseconds.
        tokens = [int(token) for token in request.prompt]
        end_ids = tokenizer.end_ids
        message_ends = [end for end, token in enumerate(tokens, 1) if token in end_ids]
        scope = CacheScope.of(request.owner, request.cache_salt)
        conversation = Conversation(tokens, len(tokens), message_ends, scope, request.resume_points)
        super().__init__(conversation, request.cache_prompt, request.slot)
        self.request = request
        self.log = RequestLog(logger)  # its lines begin with the request's id
        self.cached = 0  # tokens that the cache had when it first ran
        self.from_disk = 0  # of those
        self.read_ahead = 0  # of those
        self.steps = 0
        self.drafted = 0  # tokens that steps have checked
        self.accepted = 0  # of those
        self.revision = 0  # counts the times that it has taken tokens back
        self.scheduled = False  # the scheduler has it, or has had it
        self.cancelled = False  # any thread may set it
        self.end: Done | Failed | None = None  # set once it wants no more steps
        self._sink = sink
        self._out_of_memory = False
        self._logged_progress: Progress | None = None
        self._id = next(_ids)
        self._submitted = time.monotonic()
        self._started: float | None = None
        self._first_token: float | None = None

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @abstractmethod
    def rows_wanted(self, count: int) -> int:
        """Of its next `count` positions, how many of the last ones need their row."""

    @abstractmethod
    def take_rows(self, rows: Rows) -> None:
        """Called after each step that it is in, with the rows that it wanted. These may be none."""

    def room_for_drafts(self) -> int:
        """How many tokens it may still write after the next one."""
        return 0

    def forced_tokens(self, most: int) -> list[int]:
        """Up to `most` next tokens that spell what its constraints leave no choice about."""
        return []

    def started(self, reuse: Reuse) -> None:
        if self._started is None:
            self._started = time.monotonic() - reuse.seconds
            self.cached, self.from_disk, self.read_ahead = self.computed, reuse.from_disk, reuse.read_ahead
            self.report_progress()
        if self.gap > 1 or reuse.from_disk:
            why = _explain(reuse) if self.use_cache else "the request bypasses the cache"
            self.log.info("reusing %d of %d tokens%s: %s", self.computed, len(self.tokens), self._sources(reuse), why)

    def report_progress(self) -> None:
        if self._started is not None and not self.generated:
            progress = Progress(self.prompt_length, self.cached, self.computed, time.monotonic() - self._started)
            self.emit(progress)
            self._log_progress(progress)

    def run_out_of_memory(self) -> None:
        """It is cancelled before the next step, and then fails. The engine and the other requests go on."""
        self._out_of_memory = True
        self.cancelled = True

    def finish(self, reason: Reason) -> None:
        if self._out_of_memory:
            self.log.error("failed, since there was no memory left for it")
            self.end = Failed(EngineError("there is no memory left for this request; try again later, or ask for less"))
        else:
            self.end = self._done(reason)

    def status(self) -> RequestStatus:
        return RequestStatus(
            id=self._id,
            sampling=self.request.sampling,
            max_tokens=self.request.max_tokens,
            prompt_tokens=self.prompt_length,
            cached_tokens=self.cached,
            computed_tokens=self.computed,
            generated_tokens=self.generated,
            has_new_line=False,
        )

    def emit(self, event: Event) -> None:
        try:
            self._sink(event)
        except MemoryError:
            self.run_out_of_memory()
        except BaseException:  # one broken listener, such as a closed event loop, must not stop the engine
            self.log.debug("a request's listener failed", exc_info=True)
            self.cancelled = True

    def _sources(self, reuse: Reuse) -> str:
        """Nothing if all comes from memory."""
        if not (reuse.from_disk or reuse.read_ahead):
            return ""
        counts = {
            "from memory": self.computed - reuse.from_disk - reuse.read_ahead,
            "read ahead": reuse.read_ahead,
            f"from disk in {reuse.seconds:.2f} s": reuse.from_disk,
        }
        return f" ({', '.join(f'{count} {source}' for source, count in counts.items() if count)})"

    def _done(self, reason: Reason) -> Done:
        return Done(reason, "", None, self._timings(), self.slot)

    def _log_progress(self, now: Progress) -> None:
        """The rate is that since the last line, since a prompt slows down as its context grows."""
        before = self._logged_progress
        if before is None or now.processed < before.processed:  # it has just started, or lost tokens in a preemption
            self._logged_progress = now
        elif now.seconds - before.seconds >= PROGRESS_SECONDS and before.processed < now.processed < now.total:
            self._logged_progress = now
            rate = (now.processed - before.processed) / (now.seconds - before.seconds)
            self.log.info(
                "prompt: %d of %d tokens at %.1f/s, about %s left",
                now.processed,
                now.total,
                rate,
                _duration((now.total - now.processed) / rate),
            )

    def _timings(self) -> Timings:
        now = time.monotonic()
        started = self._started or now
        first_token = self._first_token or now
        return Timings(
            cached_tokens=self.cached,
            prompt_tokens=self.prompt_length,
            prompt_seconds=first_token - started,
            generated_tokens=self.generated,
            generated_seconds=now - first_token,
            queue_seconds=started - self._submitted,
            drafted_tokens=self.drafted,
            accepted_tokens=self.accepted,
        )


def check_request(request: Request, tokenizer: Tokenizer, shape: KvShape | None) -> None:
    """Its numbers and its prompt. Without a `shape`, any context and any slot will do."""
    check_fields(request)
    if len(request.prompt) == 0:
        raise RequestError("the prompt is empty")
    if shape is not None:
        check_slot(request.slot, shape.parallel)
        if len(request.prompt) >= shape.context:
            raise ContextOverflowError(len(request.prompt), shape.context)
    size = tokenizer.size
    for token in request.prompt:
        is_integer = type(token) is int or (isinstance(token, Integral) and not isinstance(token, bool))
        if not (is_integer and 0 <= token < size):
            raise RequestError(f"the prompt has {brief(token)}, but token ids are whole numbers below {size}")


def check_slot(slot: int | None, count: int) -> None:
    if slot is not None:
        check_value("id_slot", slot, whole_number(count - 1))


def _duration(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 120 else f"{seconds / 60:.0f} min"


def _explain(reuse: Reuse) -> str:
    known, miss = reuse.known, reuse.miss
    if reuse.from_disk:
        return "the disk cache can take it no further"
    if miss is Miss.WINDOW_EVICTED:
        return f"{known} match, but their window was evicted; a larger --cache-ram would keep it"
    if miss is Miss.NO_SNAPSHOT:
        return f"{known} match, but no later recurrent state is cached"
    if miss is Miss.EVICTED:
        return "what follows was evicted; a larger --cache-ram would keep it"
    if not known:
        return "no cached text starts like this one"
    return f"changed at token {known}" if miss is Miss.CHANGED else "the rest is new"
