"""Holds a reply to its reasoning budget and its grammar."""

import codecs
from collections import deque
from collections.abc import Sequence
from enum import Enum, auto

import numpy as np
from numpy.typing import NDArray

from pyllama.engine.request import Request
from pyllama.engine.sampling.sampler import Draw, Sampler
from pyllama.engine.sampling.stages import Logits
from pyllama.errors import RequestError
from pyllama.text import Tokenizer
from pyllama.text.grammar.grammar import Thinking
from pyllama.text.grammar.hold import Hold
from pyllama.text.grammar.matcher import Matcher, Spelling

_MAX_GAP = 8  # blank bytes between the reasoning and an answer whose grammar does not start with them


class _Phase(Enum):
    OPENING = auto()  # all the text so far may be the start of the opening tag
    REASONING = auto()
    ANSWER = auto()


class Constraints:
    """Built on the submitting thread. A token is drawn freely, and only a refused one costs a mask."""

    def __init__(self, request: Request, tokenizer: Tokenizer) -> None:
        self._end_ids = tokenizer.end_ids
        self._spelling = Spelling(tokenizer, request.special)
        # A grammar holds either for the whole answer (`_matcher`) or only for the calls in free text (`_hold`).
        self._matcher: Matcher | None = None
        self._hold: Hold | None = None
        if request.grammar and request.grammar.triggers:
            self._hold = Hold(request.grammar, request.grammar.triggers, request.thinking, self._spelling)
        elif request.grammar:
            self._matcher = Matcher(request.grammar, self._spelling)
        self._forced: deque[int] = deque()
        self._phase = _Phase.ANSWER
        self._gap = 0
        thinking = request.thinking
        if thinking and (self._matcher or thinking.budget >= 0):
            self._phase = _Phase.REASONING if thinking.inside else _Phase.OPENING
            self._reasoning = _Reasoning(thinking, self._spelling)
            self._start = thinking.start.strip().encode()
            self._opening = b""
            self._may_answer = True  # the opening so far also fits the grammar

    def choose(self, sampler: Sampler, logits: Logits, history: Sequence[int], free: Draw | None = None) -> Draw:
        """`free` is the sampler's free draw, if it has been made already."""
        if self._phase is _Phase.REASONING and not self._forced and self._reasoning.is_spent():
            self._forced.extend(self._reasoning.message + self._reasoning.closing)
        grammar = self._hold or self._matcher
        if (self._hold or self._phase is _Phase.ANSWER) and not self._forced and grammar and grammar.finished:
            return Draw.forced(max(sorted(self._end_ids), key=logits.item))  # even with ignore_eos
        if not self._forced:
            draw = self._draw(sampler, logits, history, free)
            if draw:
                sampler.accept(draw)
                self._advance(draw.token)
                return draw
            self._forced.extend(self._reasoning.closing)
        token = self._forced.popleft()
        if self._phase is _Phase.REASONING:
            self._advance(token)
        return Draw.forced(token)

    def forced_tokens(self, most: int) -> list[int]:
        """A guess at the next tokens, where their text is not the model's choice. It changes nothing."""
        if self._forced:
            return list(self._forced)[:most]
        grammar = self._hold or (self._matcher if self._phase is _Phase.ANSWER else None)
        text = grammar.forced_text(most) if grammar else b""
        return self._spelling.tokens(text.decode(errors="ignore"))[:most] if text else []

    def _draw(self, sampler: Sampler, logits: Logits, history: Sequence[int], free: Draw | None) -> Draw | None:
        """None if the model wants to stop while it reasons, and so before the answer that it owes."""
        draw, allowed, attempt = free or sampler.draw(logits, history), None, 0
        while not self._allows(draw.token):
            if self._matcher and self._phase is _Phase.REASONING and draw.token in self._end_ids:
                return None
            allowed = self._mask(len(logits)) if allowed is None else allowed
            allowed[draw.token] = False
            attempt += 1
            draw = sampler.draw(logits, history, allowed, attempt)
        return draw

    def _allows(self, token: int) -> bool:
        matcher = self._matcher
        if not matcher:
            return not self._hold or self._hold.allows(token)
        piece = self._spelling.piece(token)
        match self._phase:
            case _Phase.OPENING:
                text = (self._opening + piece).lstrip()
                return bool(piece and text and self._opens(text)) or (self._may_answer and matcher.allows(token))
            case _Phase.REASONING:
                answer = self._reasoning.answer_after(piece)
                return token not in self._end_ids and (not answer or matcher.allows_text(answer))
        return matcher.allows(token) or (piece.isspace() and len(piece) <= self._gap)

    def _opens(self, text: bytes) -> bool:
        """Whether the text is a start of the opening tag, or that tag and then more that does not end the block."""
        rest = text[len(self._start) :]
        return self._start.startswith(text[: len(self._start)]) and self._reasoning.answer_after(rest) is None

    def _mask(self, size: int) -> NDArray[np.bool_]:
        if self._hold:
            return self._hold.mask(size)
        matcher = self._matcher
        if not matcher or self._phase is _Phase.REASONING:
            return np.ones(size, np.bool_)
        if self._phase is _Phase.ANSWER:
            return matcher.mask()
        allowed = matcher.mask() if self._may_answer else np.zeros(size, np.bool_)
        allowed[self._spelling.tokens(self._start[len(self._opening) :].decode(errors="ignore"))[:1]] = True
        return allowed

    def _advance(self, token: int) -> None:
        if self._hold and token not in self._end_ids:
            self._hold.take(token)
        if token in self._end_ids or (self._phase is _Phase.ANSWER and not self._matcher):
            return
        matcher, piece = self._matcher, self._spelling.piece(token)
        if self._phase is _Phase.OPENING:
            self._open(token, piece)
        elif self._phase is _Phase.REASONING:
            if (answer := self._reasoning.read(piece)) is not None:
                self._phase, self._gap = _Phase.ANSWER, 0 if answer else _MAX_GAP
                if matcher:
                    matcher.take_text(answer)
        elif self._gap and matcher and not matcher.allows(token):
            self._gap -= len(piece)
        elif matcher:
            self._gap = 0
            matcher.take(token)

    def _open(self, token: int, piece: bytes) -> None:
        self._opening = (self._opening + piece).lstrip()
        if self._matcher:
            self._may_answer = self._may_answer and self._matcher.allows(token)
            if self._may_answer:
                self._matcher.take(token)
        if not self._opens(self._opening):
            self._phase = _Phase.ANSWER
        elif len(self._opening) >= len(self._start):
            self._phase = _Phase.REASONING
            if self._matcher:
                self._matcher.restart()


class _Reasoning:
    """Watches the text inside the block for its end, and counts its tokens."""

    def __init__(self, thinking: Thinking, spelling: Spelling) -> None:
        self.message = spelling.tokens(thinking.budget_message, parse_special=False)
        self.closing = spelling.tokens(thinking.end)
        if not self.closing or (thinking.budget_message and not self.message):
            raise RequestError("this model has no tokens for the closing reasoning tag or the budget message")
        self._end = thinking.end.strip().encode()
        self._tags = [self._end, *(tag.strip().encode() for tag in thinking.interrupts)]
        self._reach = max(4, *map(len, self._tags))
        self._budget = thinking.budget
        self._count = 0
        self._tail = b""

    def answer_after(self, piece: bytes) -> bytes | None:
        """If this piece ends the reasoning, as much of the answer as the text then has."""
        text = self._tail + piece
        found = [(place, tag) for tag in self._tags if (place := text.find(tag)) >= 0]
        if not found:
            return None
        place, tag = min(found)
        return text[place + len(tag) :].lstrip() if tag == self._end else text[place:]

    def read(self, piece: bytes) -> bytes | None:
        answer = self.answer_after(piece)
        self._tail, self._count = (self._tail + piece)[-self._reach :], self._count + 1
        return answer

    def is_spent(self) -> bool:
        """A character or a closing tag that has begun may be finished first."""
        if not 0 <= self._budget <= self._count:
            return False
        in_tag = any(self._tail.endswith(self._end[:size]) for size in range(1, len(self._end)))
        _, whole = codecs.utf_8_decode(self._tail, "replace", False)
        return not (in_tag or whole < len(self._tail)) or self._count >= self._budget + self._reach
