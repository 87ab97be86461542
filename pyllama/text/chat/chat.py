"""One turn of a chat: what a caller may ask of it, its prompt, what its reply must obey, and how that reply is read."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from reprlib import repr as brief
from typing import Any, Literal

from pyllama.errors import RequestError
from pyllama.text.chat import custom_tools
from pyllama.text.chat.content import replace_surrogates
from pyllama.text.chat.control_token_escape import map_strings
from pyllama.text.chat.dialect import Dialect
from pyllama.text.chat.jinja import RenderError
from pyllama.text.chat.messages import Message, normalize
from pyllama.text.chat.template import ChatPrompt, Template, can_continue
from pyllama.text.chat.tool_list import listable
from pyllama.text.grammar.grammar import Grammar, Thinking
from pyllama.text.grammar.rules import literal
from pyllama.text.grammar.turn import Demands
from pyllama.text.reply.deltas import Reply, fold
from pyllama.text.reply.harmony import CHANNEL, HarmonyParser
from pyllama.text.reply.parser import ReplyParser, ReplyRules
from pyllama.text.reply.tools import Tool, choose_tools, read_tools
from pyllama.text.tokenizer.long_text import Limit
from pyllama.text.tokenizer.tokenizer import Tokenizer
from pyllama.validation import validate

REASONING_FORMATS = ("auto", "deepseek", "deepseek-legacy", "none")
MAX_TAG_CHARACTERS = 64

_DEFAULT_TAGS = ("<think>", "</think>")

Continued = Literal[
    "content", "reasoning_content"
]  # the field of a final assistant message that the reply goes on with


@dataclass(frozen=True, kw_only=True)
class ChatOptions:
    tools: Sequence[Mapping[str, Any]] | None = None  # shaped as OpenAI's, and so is the choice
    tool_choice: str | Mapping[str, Any] | None = None
    unlisted_tools: Collection[str] = ()  # may be called, but a message shows them, not the template's list of tools
    parallel_tool_calls: bool = True
    hold_calls: bool = True  # a call that the model opens by itself has to fit its schema, even if no tool is strict
    grammar: Grammar | None = None  # for the content
    variables: Mapping[str, Any] | None = None  # for the template
    reasoning: bool | None = None  # None: as the template likes; the variable enable_thinking overrides it
    reasoning_format: str = "auto"
    reasoning_tags: tuple[str, str] | None = None  # None: the template's
    reasoning_budget: int | None = None  # tokens; None or -1: no limit
    reasoning_budget_message: str = ""
    add_generation_prompt: bool = True
    prefill: bool = True  # continue a final assistant message
    continue_final_message: bool | Continued | None = None  # overrides the two above
    parse: bool = True  # else the whole reply is content

    def __post_init__(self) -> None:
        if self.reasoning_format not in REASONING_FORMATS:
            raise RequestError(
                f"reasoning_format must be one of {', '.join(REASONING_FORMATS)}, not {brief(self.reasoning_format)}"
            )
        if not isinstance(self.variables, Mapping | None):
            raise RequestError("the template variables (chat_template_kwargs) must be an object")
        if not isinstance(switch := self.enable_thinking, bool | None):
            raise RequestError(f"reasoning (enable_thinking) must be true or false, not {brief(switch)}")
        validate(self.continue_final_message, bool | Continued | None, "continue_final_message")  # type: ignore[arg-type]
        match self.reasoning_tags:
            case None:
                pass
            case (str(start), str(end)) if all(0 < len(tag.strip()) <= MAX_TAG_CHARACTERS for tag in (start, end)):
                pass
            case _:
                raise RequestError(
                    f"the reasoning tags must be two strings of 1 to {MAX_TAG_CHARACTERS} characters, "
                    f"not {brief(self.reasoning_tags)}"
                )

    @property
    def enable_thinking(self) -> bool | None:
        switch: bool | None = (self.variables or {}).get("enable_thinking")
        return self.reasoning if switch is None else switch


@dataclass(frozen=True, kw_only=True)
class ChatTurn:
    prompt: ChatPrompt
    grammar: Grammar | None
    thinking: Thinking | None
    begun: str  # the content of an assistant message that the reply continues
    custom_tools: frozenset[str]  # their calls are read as those of functions
    stream_rules: ReplyRules
    whole_rules: ReplyRules
    history: Sequence[Message]  # as far as the next turn keeps it
    # Renders another history with this turn's tools and options. Each turn has its own closure, so it is not compared.
    render: Callable[[list[Message]], ChatPrompt] = field(compare=False)

    def parser(self, streamed: bool = True) -> ReplyParser:
        """A new parser for one reply. If it is not `streamed`, a broken call of any length comes back as text."""
        rules = self.stream_rules if streamed else self.whole_rules
        return (HarmonyParser if rules.syntax.channels else ReplyParser)(rules, streamed)

    def parse(self, text: str) -> Reply:
        parser = self.parser(streamed=False)
        return fold([*parser.push(text), *parser.finish()])

    def next_prompt(self, text: str) -> tuple[list[int], Sequence[int]]:
        """What the next turn's prompt is likely to start with, if the reply is that text; and its resume points."""
        reply = self.parse(text)
        answer: Message = {"role": "assistant", "content": self.begun + reply.content}
        if reply.reasoning and any("reasoning_content" in message for message in self.history):
            answer["reasoning_content"] = reply.reasoning  # this client sends it back
        following: Message = {"role": "user", "content": "?"}
        if reply.calls:
            answer["tool_calls"] = calls = [
                {"id": call.id or f"call{index:05}", "function": {"name": call.name, "arguments": call.arguments}}
                for index, call in enumerate(reply.calls)
            ]
            following = {"role": "tool", "tool_call_id": calls[0]["id"], "content": "?"}
        prompt = self.render(normalize([*self.history, answer, following]))
        points = prompt.resume_points[
            :-1
        ]  # the last one is after the made-up message, and the one before ends the reply
        return prompt.tokens[: max(points, default=0)], points


class ChatTemplate(Template):
    """Any number of threads may share one."""

    def __init__(self, metadata: Mapping[str, Any], tokenizer: Tokenizer, source: str | None = None) -> None:
        super().__init__(metadata, tokenizer, source)
        self._dialect = dialect = Dialect(self, tokenizer)
        self.call_syntax = dialect.syntax.name if dialect.native else "fallback"
        # What a client may send, under llama-server's names. What the template lacks is made up for.
        self.capabilities = {
            "supports_tools": True,
            "supports_tool_calls": True,
            "supports_parallel_tool_calls": dialect.parallel,
            "supports_system_role": dialect.roles.system_role,
            "supports_preserve_reasoning": dialect.keeps_reasoning,
            "supports_string_content": True,
            "supports_typed_content": False,
            "supports_object_arguments": True,
        }

    def prepare(
        self, messages: Sequence[Mapping[str, Any]], options: ChatOptions | None = None, limit: Limit | None = None
    ) -> ChatTurn:
        options, dialect = options or ChatOptions(), self._dialect
        functions, custom = custom_tools.as_functions(map_strings(options.tools, replace_surrogates))
        history, tools = normalize(messages), read_tools(functions)
        callable_tools, forced = choose_tools(tools, custom_tools.as_function_choice(options.tool_choice))
        continued = _continued(history, options)
        begun = history[-1]["content"] if continued == "content" else ""

        known_tags = dialect.syntax.reasoning or options.reasoning_tags or dialect.tags
        start, end = tags = self._checked_tags(known_tags or _DEFAULT_TAGS)
        prompt, opening = self._prompt(history, tools, options, continued, tags, limit)
        in_begun = begun.lstrip().startswith(start) and end not in begun
        inside = opening is not None or in_begun
        # Where the reasoning is a message, its end is also how every prompt ends.
        closed = options.enable_thinking is False if dialect.syntax.reasoning else prompt.text.rstrip().endswith(end)
        may_think = inside or not (begun or closed)

        thinking = None
        openers = dialect.syntax.openers if callable_tools else ()
        # Many models think although their template says nothing of it, but a grammar should not have to wait for that.
        if inside or (may_think and (known_tags or not (options.grammar or forced))):
            thinking = Thinking(
                start=start,
                end=end,
                inside=inside,
                budget=-1 if options.reasoning_budget is None else options.reasoning_budget,
                budget_message=options.reasoning_budget_message,
                interrupts=(CHANNEL,) if dialect.syntax.channels else openers[:1],
            )
        grammar = Demands(
            syntax=dialect.syntax,
            tools=callable_tools.values(),
            forced=forced,
            banned=bool(tools) and not callable_tools,
            held=any(tool.strict or (options.hold_calls and options.parse) for tool in callable_tools.values()),
            parallel=options.parallel_tool_calls,
            template_parallel=dialect.parallel,
            answer=options.grammar,
            in_answer=bool(begun) and not inside,
            has_budget=thinking is not None and thinking.budget >= 0,
        ).grammar()
        if grammar and not grammar.triggers and dialect.lead and may_think and not inside:
            grammar = grammar.after(literal(dialect.lead), "?")
        rules = ReplyRules(
            tags=tags if thinking else None,
            inside=inside,
            in_answer=bool(begun),
            inline=options.reasoning_format == "none" or in_begun,
            opening=opening or "",
            syntax=dialect.syntax,
            tools=callable_tools,
            parallel=options.parallel_tool_calls,
            calls_in_text=options.grammar is None,
            keep_gap=dialect.keep_gap,
            used_ids=frozenset(str(call.get("id")) for message in history for call in message.get("tool_calls", ())),
        )
        if not options.parse:
            rules = ReplyRules()
        streamed = replace(rules, inline=True) if options.reasoning_format == "deepseek-legacy" else rules
        return ChatTurn(
            prompt=prompt,
            grammar=grammar,
            thinking=thinking,
            begun=begun,
            custom_tools=custom,
            stream_rules=streamed,
            whole_rules=rules,
            history=history[:-1] if continued else history,
            render=lambda later: self._prompt(later, tools, options, None, tags, limit)[0],
        )

    def _prompt(
        self,
        history: list[Message],
        tools: dict[str, Tool],
        options: ChatOptions,
        continued: Continued | None,
        tags: tuple[str, str],
        limit: Limit | None,
    ) -> tuple[ChatPrompt, str | None]:
        """The prompt and, if it leaves the reasoning open, the tag that did so and the white space after it."""
        dialect, switch = self._dialect, options.enable_thinking
        final, reasoning = history[-1], ""
        if continued == "reasoning_content":  # templates close the reasoning of a message, so it is written here
            reasoning = final.get("reasoning_content", "")
        prefill = continued == "content" and bool(final["content"] or options.continue_final_message == "content")
        if continued and not prefill:
            history = history[:-1] or [{"role": "user", "content": ""}]
        variables = {**({} if switch is None else dialect.switches(switch)), **(options.variables or {})}
        opening = None

        def ending(text: str) -> str:
            nonlocal opening
            if not prefill and text.rstrip().endswith(tags[0]):
                opening = text[text.rindex(tags[0]) :]
                if switch is False and not reasoning:  # the template has no switch, so it gets an empty reasoning
                    opening = None
                    return tags[1].join(dialect.gaps)
            elif reasoning:
                opening = tags[0] + dialect.opening_gap
                return opening
            elif switch is False and dialect.syntax.reasoning and not prefill and text.endswith(tags[1]):
                return "" if text.endswith("".join(tags)) else "".join(tags)
            return ""

        listed = {name: tool for name, tool in tools.items() if name not in options.unlisted_tools}
        render = partial(
            self.render,
            dialect.adapt(history, listed, reasoning=switch is not False),
            add_generation_prompt=options.add_generation_prompt or continued is not None,
            prefill=prefill,
            variables={**variables, "enable_thinking": switch is not False},
            ending=ending,
            reply_start=reasoning,
            limit=limit,
            form=dialect.form,
            find_resume_points=True,
        )
        shown = list(listed.values()) if dialect.lists_tools else []
        try:
            prompt = render(tools=[tool.for_template() for tool in shown])
        except RenderError:
            if (plainer := listable(shown, partial(dialect.can_list, limit=limit))) == shown:
                raise
            prompt = render(tools=[tool.for_template() for tool in plainer])
        return prompt, opening

    def _checked_tags(self, tags: tuple[str, str]) -> tuple[str, str]:
        start, end = (tag.strip() for tag in tags)
        for tag in (start, end):
            if self._tokenizer.decode(self._tokenizer.encode(tag)).strip() != tag and tag in self._tokenizer.markers:
                raise RequestError(f"the reasoning tag {tag} is a control token that marks turns; choose another")
        return start, end


def _continued(history: list[Message], options: ChatOptions) -> Continued | None:
    final, asked = history[-1], options.continue_final_message
    if asked and "tool_calls" in final:
        raise RequestError("continue_final_message cannot continue a message that calls tools")
    wanted = options.add_generation_prompt and options.prefill if asked is None else asked
    if not (wanted and can_continue(final)):
        return None
    if isinstance(asked, str):
        return asked
    return "reasoning_content" if asked and not final["content"] else "content"
