"""Leaves a reply free until it opens a tool call, and holds it to the grammar until that call is whole."""

from dataclasses import dataclass
from enum import Enum, auto

import numpy as np
from numpy.typing import NDArray

from pyllama.text.grammar.grammar import Grammar, Thinking, Triggers
from pyllama.text.grammar.matcher import Matcher, Spelling

_TAIL_BYTES = 256  # of free text are kept, which is more than any trigger or tag is long


class _Part(Enum):
    START = auto()  # of the reply, where the reasoning may yet be opened
    REASONING = auto()
    ANSWER_START = auto()
    ANSWER = auto()


@dataclass(frozen=True)
class _Free:
    """The state outside a call."""

    part: _Part
    tail: bytes = b""
    call: bytes = b""  # if the last token has opened a call: the text from the trigger on


class Hold:
    """Outside a call a token costs a search through the last few bytes, and llguidance is not asked.

    So a reply that opens no call is exactly the one that the model would have written without a grammar.
    """

    def __init__(self, grammar: Grammar, triggers: Triggers, thinking: Thinking | None, spelling: Spelling) -> None:
        self._matcher = Matcher(grammar, spelling)
        self._triggers = triggers
        self._spelling = spelling
        self._think_start = thinking.start.strip().encode() if thinking else b""
        self._think_end = thinking.end.strip().encode() if thinking else b""
        self._in_call = False
        if thinking:
            self._free = _Free(_Part.REASONING if thinking.inside else _Part.START)
        else:
            self._free = _Free(_Part.ANSWER_START)

    @property
    def finished(self) -> bool:
        """The one call that the reply may have is whole."""
        return self._in_call and not self._triggers.repeat and self._matcher.finished

    def allows(self, token: int) -> bool:
        if self._in_call:
            if self._matcher.allows(token):
                return True
            if not self._may_leave():
                return False
        call = self._after(token).call
        return not call or self._matcher.allows_start(call)

    def mask(self, size: int) -> NDArray[np.bool_]:
        """Every token that `allows` may accept. Outside a call the few others are found by drawing them."""
        if self._in_call and not self._may_leave():
            return self._matcher.mask()
        return np.ones(size, np.bool_)

    def forced_text(self, most: int) -> bytes:
        return self._matcher.forced_text(most) if self._in_call else b""

    def take(self, token: int) -> None:
        if self._in_call:
            if self._matcher.allows(token):
                self._matcher.take(token)
                return
            self._in_call = False
            self._matcher.restart()
        self._free = self._after(token)
        # A forced token was never asked about, so the call that it seems to open may not fit.
        if self._free.call and self._matcher.allows_start(self._free.call):
            self._matcher.take_text(self._free.call)
            self._in_call = True
        if self._free.call:
            self._free = _Free(_Part.ANSWER)

    def _may_leave(self) -> bool:
        return self._triggers.repeat and self._matcher.complete

    def _after(self, token: int) -> _Free:
        part, text = self._free.part, self._free.tail + self._spelling.piece(token)
        if part is _Part.START and text.lstrip().startswith(self._think_start):
            part, text = _Part.REASONING, text.lstrip().removeprefix(self._think_start)
        if part is _Part.REASONING:
            thought, closed, answer = text.partition(self._think_end)
            if trigger := self._triggers.in_reasoning.search(thought):
                return _Free(part, call=text[trigger.start() :])
            if not closed:
                return _Free(part, text[-_TAIL_BYTES:])
            part, text = _Part.ANSWER_START, answer
        trigger = None
        if part is not _Part.ANSWER:
            text = text.lstrip()
            trigger = self._triggers.at_start.match(text) if self._triggers.at_start else None
        # The tail's first byte is only there to be looked back at: an opener that starts with it was quoted.
        start = 1 if part is _Part.ANSWER and len(self._free.tail) == _TAIL_BYTES else 0
        if trigger := trigger or self._triggers.in_content.search(text, start):
            return _Free(part, call=text[trigger.start() :])
        return _Free(_Part.ANSWER if len(text) > _TAIL_BYTES else part, text[-_TAIL_BYTES:])
