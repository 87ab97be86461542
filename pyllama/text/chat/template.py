"""A conversation as a prompt, by the model's own chat template."""

import logging
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from pyllama.errors import ConfigError, RequestError
from pyllama.text.chat.content import replace_surrogates
from pyllama.text.chat.control_token_escape import Escaper, EscapeRules
from pyllama.text.chat.jinja import CompiledTemplate, RefusalError
from pyllama.text.chat.messages import Message, normalize
from pyllama.text.chat.resume_points import find_cuts, resume_points
from pyllama.text.tokenizer.long_text import Limit
from pyllama.text.tokenizer.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

_KEY = "tokenizer.chat_template"
_NAME = re.compile(r"[\w.-]{0,40}")
_CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@dataclass(frozen=True)
class ChatPrompt:
    text: str  # without a BOS that the tokenizer adds by itself
    tokens: list[int]
    resume_points: Sequence[int] = ()  # as in Request


class Template:
    """`source`, Jinja text or a built-in name, replaces the file's template.

    A broken template is logged here, and is an error only in `render`.
    """

    def __init__(self, metadata: Mapping[str, Any], tokenizer: Tokenizer, source: str | None = None) -> None:
        tool_source = None
        if source is None:
            tool_source = _stored(metadata, f"{_KEY}.tool_use")
            source = _stored(metadata, _KEY) or tool_source
        elif _NAME.fullmatch(name := source.removeprefix("\ufeff").strip().lower()):
            if name != "chatml":
                raise ConfigError(f"the only built-in chat template is chatml, not {name!r}; give Jinja text instead")
            source = _CHATML
        if source is None:
            logger.warning("the model has no chat template, so ChatML is used; it may not suit the model")
            source = _CHATML
        self.source = source.removeprefix("\ufeff")
        self._tokenizer = tokenizer
        self._compiled = _compile(self.source)
        self._tool_compiled = _compile(tool_source) if tool_source else self._compiled
        self._rules = EscapeRules(tokenizer.markers, tokenizer.reply_tags, self.source + (tool_source or ""))
        self._bos, self._eos = (
            "" if token is None else tokenizer.decode([token], special=True) for token in (tokenizer.bos, tokenizer.eos)
        )

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        add_generation_prompt: bool = True,
        prefill: bool = True,
        variables: Mapping[str, Any] | None = None,
        ending: Callable[[str], str] = lambda _: "",
        reply_start: str = "",
        limit: Limit | None = None,
        form: Callable[[Message], Message] = lambda message: message,
        find_resume_points: bool = False,
    ) -> ChatPrompt:
        """The prompt for OpenAI-shaped messages. Only the template makes turns: a control token in a message is text.

        With `add_generation_prompt` and `prefill`, a final assistant message that calls no tool is left open.
        `ending` is shown the rendered text and returns what to add to it. `reply_start` follows that, as the model's.
        `form` has the last word on each message. To `find_resume_points`, the template is run once more.
        """
        history = normalize(messages)
        if tools is not None and not (isinstance(tools, list | tuple) and all(isinstance(t, Mapping) for t in tools)):
            raise RequestError("tools must be a list of objects")
        if variables is not None and not isinstance(variables, Mapping):
            raise RequestError("the template variables (chat_template_kwargs) must be an object")

        escaper = Escaper(self._rules, [history, tools, variables, reply_start])
        plain, history = history, [escaper.escape(message, reply=message["role"] == "assistant") for message in history]
        context = {
            "enable_thinking": True,
            "date_string": datetime.now().strftime("%d %b %Y"),  # else Llama 3's templates say that it is July 2024
            "datetime": datetime.now().strftime("%b %d %Y"),  # FireFunction's template fails without these two
            "functions": "",
            **escaper.escape(variables or {}),
            **({"tools": escaper.escape(tools)} if tools else {}),
            "bos_token": self._bos,
            "eos_token": self._eos,
        }
        compiled = self._tool_compiled if tools else self._compiled

        def run(history: list[Message], prompt: bool) -> str:
            try:
                return compiled.run(
                    {**context, "messages": [*map(form, history)], "add_generation_prompt": prompt}, escaper
                )
            except RefusalError:
                if [message["role"] for message in history[:2]] != ["system", "user"]:
                    raise
            # Older templates know no system role. Their models take its text at the start of the first user turn.
            system, user, *rest = history
            return run([{**user, "content": f"{system['content']}\n{user['content']}"}, *rest], prompt)

        begun = history.pop() if add_generation_prompt and prefill and can_continue(history[-1]) else None

        def write(history: list[Message]) -> str:
            text = _left_open(history, begun, run, escaper.spare) if begun else run(history, add_generation_prompt)
            return replace_surrogates(text).removeprefix(self._bos if self._tokenizer.add_bos else "")

        escaped = write(history)
        escaped += replace_surrogates(ending(escaped) + escaper.escape(reply_start, reply=True))
        if self._tokenizer.add_eos:
            escaped = escaped.removesuffix(self._eos)
        text = escaper.unescape(escaped)
        tokens, specials = self._tokenizer.encode_escaped(text, escaped, limit)
        if not find_resume_points:
            return ChatPrompt(text, tokens)
        cuts = find_cuts(plain[: len(history)], bool(tools))
        points = resume_points(history, cuts, write, escaped, specials, self._tokenizer)
        # The same prompt again has to compute its last token.
        return ChatPrompt(text, tokens, tuple(sorted({min(point, len(tokens) - 1) for point in points} - {0})))


def can_continue(message: Message) -> bool:
    return message["role"] == "assistant" and "tool_calls" not in message


def _left_open(earlier: list[Message], last: Message, run: Callable[[list[Message], bool], str], cursor: str) -> str:
    """The conversation up to the last character of its final message, which the template puts in its proper place."""
    if last["content"] or last.get("reasoning_content"):
        text, found, _ = run([*earlier, {**last, "content": last["content"] + cursor}], False).partition(cursor)
        if found:
            return text
    return run(earlier, True) + str(last["content"])


def _stored(metadata: Mapping[str, Any], key: str) -> str | None:
    source = metadata.get(key)
    return source if isinstance(source, str) and source.strip() else None


def _compile(source: str) -> CompiledTemplate:
    compiled = CompiledTemplate(source)
    if compiled.fault is not None:
        logger.warning("the chat template is broken (%s), so only plain prompts will work", compiled.fault)
    return compiled
