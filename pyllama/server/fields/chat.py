"""A conversation in OpenAI's shape, into which every chat protocol is translated."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from pyllama.engine.reply_defaults import ReplyDefaults
from pyllama.errors import RequestError
from pyllama.server.choices import Choice
from pyllama.server.fields.generation import GenerationFields, Length, LogprobCount
from pyllama.server.service import ServedModel
from pyllama.text import ChatTurn
from pyllama.text.chat.chat import Continued
from pyllama.text.tokenizer.long_text import Limit, counting_limit, prompt_limit

_DEFAULT_TOP_LOGPROBS = 20


class ChatFields(GenerationFields, kw_only=True):
    messages: list[Any]  # the chat template checks these three
    tools: list[Any] | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool = True
    logprobs: bool = False
    top_logprobs: LogprobCount | None = None
    chat_template_kwargs: dict[str, Any] = {}  # noqa: RUF012 - a Struct copies it
    add_generation_prompt: bool = True
    continue_final_message: bool | Continued | None = None
    reasoning_format: str | None = None
    reasoning_effort: str | None = None
    thinking_budget_tokens: Length | None = None
    reasoning_budget_tokens: Length | None = None

    def logprob_count(self) -> int | None:
        if self.logprobs:
            return _DEFAULT_TOP_LOGPROBS if self.top_logprobs is None else self.top_logprobs
        if self.top_logprobs:
            raise RequestError("top_logprobs needs logprobs to be true")
        return super().logprob_count()

    def unlisted_tools(self) -> Collection[str]:
        return ()

    def prepare(self, model: ServedModel, limit: Limit | None = None) -> ChatTurn:
        defaults = model.defaults.with_variables(self.reasoning_effort, self.chat_template_kwargs)
        budgets = (self.reasoning_budget_tokens, self.thinking_budget_tokens, defaults.chat.reasoning_budget)
        chat = replace(
            defaults.chat,
            tools=self.tools,
            tool_choice=self.tool_choice,
            unlisted_tools=self.unlisted_tools(),
            parallel_tool_calls=self.parallel_tool_calls,
            reasoning_format=self.reasoning_format or defaults.chat.reasoning_format,
            reasoning_budget=next((budget for budget in budgets if budget is not None), None),
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
        )
        chosen = ReplyDefaults(replace(defaults.request, grammar=self.constraint(model)), chat)
        return chosen.prepare(model.engine.template, self.messages, limit or prompt_limit(model.engine.context))

    def count_tokens(self, model: ServedModel) -> int:
        return len(self.prepare(model, counting_limit("messages")).prompt.tokens)

    def choices(self, model: ServedModel, turn: ChatTurn) -> list[Choice]:
        plain = self.requests(model, [turn.prompt.tokens], turn.grammar)
        next_prompt = turn.next_prompt if len(plain) == 1 else None  # else it is not known which reply will come back
        requests = (
            replace(request, resume_points=turn.prompt.resume_points, next_prompt=next_prompt, thinking=turn.thinking)
            for request in plain
        )
        return [Choice(index, request, turn.parser(streamed=self.stream)) for index, request in enumerate(requests)]

    def only_choice(self, model: ServedModel) -> Choice:
        """For the protocols whose reply has room for one."""
        if (self.n or self.n_cmpl or 1) > 1:
            raise RequestError("n must be 1 on this route; /v1/chat/completions gives several choices")
        return self.choices(model, self.prepare(model))[0]
