"""A request for a reply: each row of logits becomes a token, and each token an event."""

import time
from collections import deque
from dataclasses import replace

from pyllama.engine.checks import check_value, whole_number
from pyllama.engine.kv.pages import KvShape
from pyllama.engine.request import Done, Failed, Reason, Request, Sink, Token, TopLogprobs
from pyllama.engine.sampling.banned_strings import BannedStrings, banned_search
from pyllama.engine.sampling.constraints import Constraints
from pyllama.engine.sampling.line_limits import LineLimits
from pyllama.engine.sampling.sampler import Draw, Sampler, check_logits, logit_biases
from pyllama.engine.sampling.stages import Logits
from pyllama.engine.status import RequestStatus
from pyllama.engine.task import Rows, Task, check_request
from pyllama.errors import PyllamaError
from pyllama.text import TextStream, Tokenizer

MAX_TOP_LOGPROBS = 1024


def validate(request: Request, tokenizer: Tokenizer, shape: KvShape | None = None) -> None:
    """Raise the RequestError that a Generation would. Without a `shape`, any context and any slot will do."""
    check_request(request, tokenizer, shape)
    _check_top_logprobs(request)
    # Only compiling them shows whether biases, a grammar and stop strings suit this vocabulary.
    logit_biases(request.sampling, tokenizer)
    Constraints(request, tokenizer)
    TextStream(tokenizer, request.stop)
    banned_search(request.banned_strings)


class Generation(Task):
    def __init__(self, request: Request, sink: Sink, tokenizer: Tokenizer, shape: KvShape) -> None:
        super().__init__(request, sink, tokenizer, shape)
        _check_top_logprobs(request)
        self.tokenizer = tokenizer
        self._context = shape.context
        self._end_ids = tokenizer.end_ids
        self._sampler = Sampler(request.sampling, tokenizer, self.tokens, request.choice)
        self._constraints = Constraints(request, tokenizer)
        if request.grammar and request.grammar.unenforced and not request.choice:
            self.log.warning("not enforced: %s", request.grammar.unenforced_summary())
        self._bans = None
        if request.banned_strings:
            self._bans = BannedStrings(request, tokenizer, self._sampler, self._constraints)
        self._unsent: deque[Token] = deque()  # the last of `tokens`, which a ban may yet take back; without their text
        self._text = TextStream(tokenizer, request.stop, request.special)
        self._lines = LineLimits(request.n_indent, request.t_max_predict_ms)
        self._sent: list[str] = []

    @property
    def text(self) -> str:
        """Of the reply, as its events have it."""
        return "".join(self._sent) + (self.end.text if isinstance(self.end, Done) else "")

    @property
    def rewindable(self) -> int:
        return self._bans.held + 1 if self._bans else 0

    def rows_wanted(self, count: int) -> int:
        """Only the logits of the last known token choose a new one."""
        return 1 if count == self.gap else 0

    def take_rows(self, rows: Rows) -> None:
        for index in range(len(rows)):  # iterating over an array ends with an exception, which is slow
            self.take(rows[index])

    def room_for_drafts(self) -> int:
        tokens_left = self._context - len(self.tokens)
        if self.request.max_tokens is not None:
            tokens_left = min(tokens_left, self.request.max_tokens - self.generated)
        return tokens_left - 1

    def forced_tokens(self, most: int) -> list[int]:
        return [] if self._bans else self._constraints.forced_tokens(most)  # bans go on with copies of the constraints

    def take(self, logits: Logits) -> None:
        """Choose the next token from the logits of the last known one."""
        if self.request.max_tokens == 0:
            self.finish("length")
            return
        try:
            draw = self._choose(logits)
        except PyllamaError as error:
            self.end = Failed(error)
            return
        held = self._bans.held if self._bans else 0
        if draw is None:
            self._take_back(len(self._unsent) - held)
            self.revision += 1
            return
        self.tokens.append(draw.token)
        self._first_token = self._first_token or time.monotonic()
        if self.request.top_logprobs is None:
            self._unsent.append(Token(draw.token, ""))
        else:
            shown = draw if self.request.post_sampling_probs else draw.raw(logits)
            logprob, likeliest = shown.logprobs(self.request.top_logprobs)
            self._unsent.append(Token(draw.token, "", logprob, TopLogprobs.of(likeliest)))
        ending = self._ending()
        while len(self._unsent) > (0 if ending else held):
            self._send(self._unsent.popleft())
        if ending and not self.end:
            self.finish(ending)

    def _choose(self, logits: Logits) -> Draw | None:
        """None to go back from a banned string."""
        if self._bans:
            check_logits(logits)
            return self._bans.choose(logits, self.tokens, [token.id for token in self._unsent])
        quick = None if self.request.post_sampling_probs else self._sampler.quick_draw(logits, self.tokens)
        if quick is None:
            check_logits(logits)
        return self._constraints.choose(self._sampler, logits, self.tokens, quick)

    def _ending(self) -> Reason | None:
        if self.tokens[-1] in self._end_ids:
            return "eos"
        if self.generated == self.request.max_tokens:
            return "length"
        if len(self.tokens) >= self._context:
            return "context"
        if not self._has_room_for_logprobs():
            self.log.warning("ending the reply at its limit of %d log-probs", self.request.max_logprobs)
            return "length"
        return None

    def _send(self, token: Token) -> None:
        assert self._first_token is not None
        text = "" if token.id in self._end_ids else self._text.push(token.id)
        text = self._lines.cut(text, time.monotonic() - self._first_token)
        self._sent.append(text)
        self.emit(Token(token.id, text, token.logprob, token.top_logprobs))
        if self._text.stop_string is not None:
            self.finish("stop")
        elif self._lines.reached:
            self.finish("length")

    def _take_back(self, count: int) -> None:
        for _ in range(count):
            self._unsent.pop()
            self.tokens.pop()

    def status(self) -> RequestStatus:
        return replace(super().status(), has_new_line=self._lines.has_new_line)

    def _done(self, reason: Reason) -> Done:
        self._take_back(len(self._unsent))
        held_back = self._lines.cut(self._text.flush(), 0)
        return replace(super()._done(reason), text=held_back, stop_string=self._text.stop_string)

    def _has_room_for_logprobs(self) -> bool:
        """Of one more token: its own, and those of the likeliest."""
        count = self.request.top_logprobs
        return count is None or (self.generated + 1) * (count + 1) <= self.request.max_logprobs


def _check_top_logprobs(request: Request) -> None:
    if request.top_logprobs is not None:
        check_value("the number of log-probs", request.top_logprobs, whole_number(MAX_TOP_LOGPROBS))
