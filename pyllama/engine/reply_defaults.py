"""What a reply gets unless its request says otherwise. The server, the library and the terminal chat share it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from pyllama.engine.request import Request
from pyllama.engine.sampling.settings import Sampling
from pyllama.text import ChatOptions, ChatTemplate, ChatTurn
from pyllama.text.tokenizer.long_text import Limit


@dataclass(frozen=True)
class ReplyDefaults:
    """A front end lays a request's own fields over these with `replace`."""

    request: Request  # with no prompt. Its grammar holds for chats too
    chat: ChatOptions = field(default_factory=ChatOptions)

    @classmethod
    def of(cls, sampling: Sampling) -> Self:
        return cls(Request(prompt=(), sampling=sampling))

    def with_variables(self, effort: str | None, variables: Mapping[str, Any]) -> Self:
        """Adds to the template's variables. Few templates know the effort "none", so it turns thinking off."""
        by_effort = {"enable_thinking": False} if effort == "none" else {"reasoning_effort": effort} if effort else {}
        merged = {**(self.chat.variables or {}), **by_effort, **variables}
        return replace(self, chat=replace(self.chat, variables=merged or None))

    def prepare(
        self, template: ChatTemplate, messages: Sequence[Mapping[str, Any]], limit: Limit | None = None
    ) -> ChatTurn:
        return template.prepare(messages, replace(self.chat, grammar=self.request.grammar), limit)

    def request_for(self, turn: ChatTurn) -> Request:
        return replace(
            self.request,
            prompt=turn.prompt.tokens,
            resume_points=turn.prompt.resume_points,
            next_prompt=turn.next_prompt,
            grammar=turn.grammar,
            thinking=turn.thinking,
        )
