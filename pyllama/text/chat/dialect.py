"""What a template does with roles, reasoning and tools, learned from samples, and what is done in its place."""

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pyllama.errors import RequestError
from pyllama.text.chat import past_calls
from pyllama.text.chat.jinja import RenderError
from pyllama.text.chat.message_form import EXAMPLE, MessageForm
from pyllama.text.chat.messages import Message
from pyllama.text.chat.roles import RoleRules
from pyllama.text.chat.template import Template
from pyllama.text.reply.syntax import NAMESPACE, NUMBERED_NAME, Syntax
from pyllama.text.reply.syntaxes import GRANITE, HERMES, SYNTAXES
from pyllama.text.reply.tools import Tool
from pyllama.text.tokenizer.long_text import Limit
from pyllama.text.tokenizer.tokenizer import Tokenizer

_THINK_TAGS = (
    *((f"<{name}>", f"</{name}>") for name in ("mm:think", "think", "seed:think", "ifm|think", "think:opensource")),
    ("[THINK]", "[/THINK]"),
    ("<|START_THINKING|>", "<|END_THINKING|>"),
)
_THINKING_MODE = re.compile(r"""thinking_mode *== *["']disabled""")

_TOOL = Tool("sample_tool", "ABOUT", {"type": "object", "properties": {"key": {"type": "string", "description": "A"}}})
_QUESTION = {"role": "user", "content": "QUESTION"}
_ANSWER = {"role": "assistant", "content": "CONTENT"}
_LONG_ID = "call_with_a_long_id"
_CALL_FORMS = [
    MessageForm(arguments, content_with_calls)
    for content_with_calls in (True, False)
    for arguments in ("object", "text")
]
_GAP = re.compile(r'\s+|(?<=[\[{])(?=[{"])|(?=\[\{)')  # where a template may put blanks in a call

_INSTRUCTIONS = """\
You can call these functions:
<tools>
{tools}
</tools>

"""
_FALLBACK_INSTRUCTIONS = """\
To call one, write its name and arguments as a JSON object in these tags:
<tool_call>
{"name": "the function's name", "arguments": {"an argument's name": "its value"}}
</tool_call>
Each result comes back in <tool_response> tags. If no function helps, answer as usual."""
_OWN_INSTRUCTIONS = f"To call one, write exactly in this form:\n{EXAMPLE}\nIf no function helps, answer as usual."
_EXAMPLE_CALL = {"name": "function_name", "arguments": {"argument_name": "its value"}}


class Dialect:
    def __init__(self, template: Template, tokenizer: Tokenizer) -> None:
        self._template, self._tokenizer = template, tokenizer
        self.form = MessageForm()
        written = self._find_syntax()
        one = self._sample(_exchange())
        granite = "<|start_of_role|>" in one and ("<|tool_call|>" in tokenizer.markers or "<|tool_call|>" in one)
        native = written or (GRANITE if granite else None)
        self.lists_tools = native is not None and "ABOUT" in one
        if native and not self.lists_tools:
            # DeepSeek's templates leave the list to the system message. Models distilled from it have the same
            # templates, but know nothing of its calls, and have no tokens for them.
            native = native if written and _is_token(native.before.strip(), tokenizer) else None
            self.form = replace(self.form, example=native.write([_EXAMPLE_CALL])) if native else MessageForm()
        self.native = native is not None  # else the tools, the calls and their results all become ordinary text
        self.syntax: Syntax = native or HERMES
        # Calls that a template takes only in place of the content are better written into it: R1's own writing of
        # them leaves out tags, and the content would be lost.
        self._writes_calls = self.native and written is not None and self.form.content_with_calls
        self.tags = self.syntax.reasoning or next(
            (tags for tags in _THINK_TAGS if any(tag in template.source + one for tag in tags)), None
        )
        if self.tags:
            self._find_place_of_reasoning(self.tags[0])
        if not self._sample([_QUESTION, {**_ANSWER, "content": ""}, _QUESTION]):
            self.form = replace(self.form, empty_reply=" ")
        self._learn_about_calls()
        self._learn_about_reasoning()
        # With tools, a template may take other branches, or be another template altogether.
        self.roles = RoleRules(lambda history: self._sample(history, tools=False))
        self._roles_with_tools = RoleRules(self._sample) if self.lists_tools else self.roles

    def switches(self, reasoning: bool) -> dict[str, Any]:
        """The other names of enable_thinking. Granite and DeepSeek leave `thinking` off by themselves."""
        mode = {"thinking_mode": "enabled" if reasoning else "disabled"} if self._has_thinking_mode else {}
        return {"thinking": reasoning, **mode}

    def can_list(self, tools: list[Tool], limit: Limit | None) -> bool:
        try:
            self._template.render([_QUESTION], tools=[tool.for_template() for tool in tools], limit=limit)
        except RenderError:
            return False
        return True

    def adapt(self, history: list[Message], tools: Mapping[str, Tool], reasoning: bool) -> list[Message]:
        """The conversation in the terms that the template knows."""
        if self._drops_empty_reasoning and not reasoning:
            history = list(map(_with_blank_reasoning, history))
        history = past_calls.in_order_of_calls(history)
        if self.native:
            history = [{**message, "role": "tool"} if message["role"] == "function" else message for message in history]
        if self._refuses_stray_results:
            history = past_calls.without_stray_results(history)
        if self._needs_ids:
            history = past_calls.with_ids(history)
        if self._needs_short_ids:
            history = past_calls.with_short_ids(history)
        if NUMBERED_NAME in self.syntax.head:
            history = past_calls.with_numbered_ids(history)
        if not self._writes_calls:
            history = [self._with_calls_in_content(message) for message in history]
        elif not self.parallel:
            history = past_calls.one_call_each(history)
        if not self.native:
            history = past_calls.results_from_user(history)
        if tools and not self.lists_tools:
            history = _with_instructions(history, tools, _OWN_INSTRUCTIONS if self.native else _FALLBACK_INSTRUCTIONS)
        return (self._roles_with_tools if tools else self.roles).repair(history)

    def _find_syntax(self) -> Syntax | None:
        """The one in which the template writes a call. `form` becomes the first in which it takes the call."""
        turn_marks = self._tokenizer.markers - self._tokenizer.reply_tags
        for form in _CALL_FORMS:
            text = self._sample(_exchange(), form=form)
            syntax = next((syntax for syntax in SYNTAXES.values() if _is_written_in(text, syntax)), None)
            # DeepSeek R1's template makes another turn of any content, after the calls.
            late = re.match(r"(.*)\bCONTENT\b", text.rpartition("VALUE")[2], re.DOTALL)
            if syntax and not (late and any(mark in late[1] for mark in turn_marks)):
                self.form = form
                return syntax if self._shows_marks_of(syntax) else None
        return None

    def _shows_marks_of(self, syntax: Syntax) -> bool:
        """A call cannot be read if a control token in it has no text in a reply."""
        call = syntax.write([_EXAMPLE_CALL])
        hidden = (marker for marker in self._tokenizer.markers if marker in call)
        return all(self._tokenizer.decode(self._tokenizer.encode(marker)) for marker in hidden)

    def _find_place_of_reasoning(self, start: str) -> None:
        for place in ("reasoning_content", "reasoning", "thinking", "thinking_alone", "part"):
            form = replace(self.form, reasoning=place)
            if re.search(rf"{re.escape(start)}\s*THOUGHT", self._sample(_exchange(), form=form)):
                self.form = form
                return

    def _learn_about_calls(self) -> None:
        writes, syntax = self._writes_calls, self.syntax
        one, two = (self._sample(_exchange(count)) for count in (1, 2))
        self.parallel = not writes or two.count("VALUE") > one.count("VALUE")  # its instructions may have the word too
        self.keep_gap = writes and f"CONTENT{syntax.before.lstrip() or syntax.call_start}" in one
        self._needs_ids = writes and not self._sample(_exchange(id=None))
        self._needs_short_ids = writes and not self._sample(_exchange(id=_LONG_ID))
        stray = {"role": "tool", "tool_call_id": "call00000", "content": "RESULT"}
        with_strays = ([_QUESTION, stray], [_QUESTION, _ANSWER, stray, _ANSWER, _QUESTION])
        self._refuses_stray_results = writes and not all(map(self._sample, with_strays))
        if writes and syntax.tags and "['VALUE']" in self._sample(_exchange(value=["VALUE"])):
            self.form = replace(self.form, arguments="flat")

    def _learn_about_reasoning(self) -> None:
        one = self._sample(_exchange())
        start, end = self.tags or ("<think>", "</think>")
        self.keeps_reasoning = "THOUGHT" in one
        self._has_thinking_mode = bool(_THINKING_MODE.search(self._template.source))
        opening = re.search(rf"{re.escape(start)}(\s*)THOUGHT", one)
        self.opening_gap = opening[1] if opening else "\n"  # after the tag that starts the reasoning
        closing = re.search(r"THOUGHT(\s*)\S+?(\s*)CONTENT", one)
        self.gaps = (closing[1], closing[2]) if closing else ("\n", "\n\n")  # around the tag that ends it
        if self.syntax.reasoning:
            self.opening_gap, self.gaps = "", ("", "")
        # What a reply starts with where the prompt opens no reasoning: GLM 4.6 writes a line break before the opening
        # tag, and MiniMax M3 may write only the closing one. A grammar has to let that through.
        prompt = self._sample([_QUESTION])
        turn = self._sample([_QUESTION, _ANSWER]).removeprefix(prompt)
        lead = re.match(rf"\s+(?={re.escape(start)})|{re.escape(end)}", turn)
        self.lead = lead[0] if lead else ""
        # Without a switch, "off" closes the reasoning in the prompt. A past turn has to have that empty block too, or
        # the cache would not cover it, but Qwen3-Next's template writes one only for reasoning that is not empty.
        closed = prompt + end.join(self.gaps)
        past = [{**message, "reasoning_content": ""} for message in _exchange()]
        self._drops_empty_reasoning = (
            "enable_thinking" not in self._template.source
            and not self._sample(past).startswith(closed)
            and self._sample(list(map(_with_blank_reasoning, past))).startswith(closed)
        )

    def _sample(self, history: list[Message], tools: bool = True, form: MessageForm | None = None) -> str:
        """The prompt; empty if the template refuses the history."""
        listed = [_TOOL.for_template()] if tools else None
        try:
            return self._template.render(history, tools=listed, form=form or self.form).text
        except RequestError:
            return ""

    def _with_calls_in_content(self, message: Message) -> Message:
        if "tool_calls" not in message:
            return message
        calls = self.syntax.write([call["function"] for call in message["tool_calls"]])
        return {**message, "content": "\n".join(filter(None, [message["content"], calls])), "tool_calls": None}


def _is_token(text: str, tokenizer: Tokenizer) -> bool:
    return len(tokenizer.encode(text)) == 1


def _is_written_in(text: str, syntax: Syntax) -> bool:
    """Whether the text has the sample call in this syntax, up to the character after its value."""
    if syntax.channels:  # templates differ in the rest of the header
        return bool(re.search(rf'to=functions\.{_TOOL.name}\b[^{{]*<\|message\|>\{{"key": ?"VALUE"', text))
    call = syntax.write([{"name": _TOOL.name, "arguments": {"key": "VALUE"}, "id": "ANY_ID"}])
    call = call.replace(f"{NAMESPACE}{_TOOL.name}:0", "ANY_ID")  # a template may write the id that it is given
    pieces = _GAP.split(call[: call.index("VALUE") + len("VALUE") + 1].strip())
    return bool(re.search(r"\s*".join(map(re.escape, pieces)).replace("ANY_ID", r"[\w.:]+"), text))


def _with_blank_reasoning(message: Message) -> Message:
    has_none = message["role"] == "assistant" and not message.get("reasoning_content")
    return {**message, "reasoning_content": "\n"} if has_none else message


def _with_instructions(history: list[Message], tools: Mapping[str, Tool], how: str) -> list[Message]:
    lines = (json.dumps(tool.for_template()["function"], ensure_ascii=False) for tool in tools.values())
    text = _INSTRUCTIONS.format(tools="\n".join(lines)) + how
    first, *rest = history
    if first["role"] == "system":
        text, history = f"{first['content']}\n\n{text}", rest
    return [{"role": "system", "content": text}, *history]


def _exchange(count: int = 1, id: str | None = "call0000", value: object = "VALUE") -> list[Message]:
    function = {"name": _TOOL.name, "arguments": {"key": value}}
    ids = [id and f"{id}{index}" for index in range(count)]
    calls = [{"id": one, "function": function} for one in ids]
    return [
        _QUESTION,
        {**_ANSWER, "reasoning_content": "THOUGHT", "tool_calls": calls},
        *({"role": "tool", "name": _TOOL.name, "tool_call_id": one, "content": "RESULT"} for one in ids),
    ]
