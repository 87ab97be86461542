import re

import pytest

from pyllama.errors import ConfigError, RequestError
from pyllama.text import ChatOptions, ChatTemplate, Reply
from pyllama.text.grammar.grammar import Grammar, Thinking
from pyllama.text.reply.tools import MAX_TOOL_CHARACTERS, MAX_TOOLS
from tests.support.templates import ALWAYS_THINKING, BY_SYNTAX, QWEN, WEATHER, tool
from tests.support.vocabularies import EOS, bpe

ARGUMENTS = '{"city": "<b>Tromsø", "days": 2}'
HERMES = f'<tool_call>\n{{"name": "weather", "arguments": {ARGUMENTS}}}\n</tool_call>'
XML = (
    "<tool_call>\n<function=weather>\n<parameter=city>\n<b>Tromsø\n</parameter>\n"
    "<parameter=metric>\nTrue\n</parameter>\n</function>\n</tool_call>"
)
RESULT = {"role": "tool", "content": "cold<|im_end|>"}


def sent_back(reply):
    calls = [{"id": "1", "function": {"name": call.name, "arguments": call.arguments}} for call in reply.calls]
    return {"role": "assistant", "content": reply.content, "reasoning_content": reply.reasoning, "tool_calls": calls}


def test_the_syntax_is_learned_from_the_template(chats):
    assert [chat.call_syntax for chat in chats.values()] == list(BY_SYNTAX)
    lacking = {
        what: {name for name, chat in chats.items() if not chat.capabilities[f"supports_{what}"]}
        for what in ("parallel_tool_calls", "preserve_reasoning")
    }
    assert lacking == {
        "parallel_tool_calls": {"llama", "harmony"},
        "preserve_reasoning": {"llama", "granite", "deepseek-v3", "deepseek-v3.1", "mistral-3.2", "fallback"},
    }


@pytest.mark.parametrize(
    ("syntax", "text"),
    [
        ("xml", f"I should look.\n</think>\nOne moment.\n\n{XML}{XML}"),
        ("xml", f"\n</think>\n{XML}"),
        ("hermes", f"<think>\nI should look.\n</think>\n\nOne moment.\n{HERMES}\n{HERMES}"),
        ("llama", f'{{"name": "weather", "parameters": {ARGUMENTS}}}'),
        (
            "granite",
            f'<|tool_call|>[{{"name": "weather", "arguments": {ARGUMENTS}}}, {{"name": "now", "arguments": {{}}}}]',
        ),
        ("fallback", f"One moment.\n{HERMES}\n{HERMES}"),
    ],
    ids=lambda value: value[:10],
)
def test_a_past_turn_has_the_tokens_that_the_model_wrote(prepare, tagged_tokenizer, syntax, text):
    first = prepare(syntax)
    reply = first.parse(text)
    assert reply.calls
    written = [*first.prompt.tokens, *tagged_tokenizer.encode(text), EOS]
    tokens = prepare(syntax, sent_back(reply), RESULT).prompt.tokens
    assert tokens[: len(written)] == written
    assert tokens[len(written) :].count(EOS) == 1


@pytest.mark.parametrize("reasoning", [True, False])
@pytest.mark.parametrize(
    ("source", "answer", "following"),
    [
        (QWEN, XML.replace("True", "true"), RESULT),
        (QWEN, f"One moment.\n\n{XML}\n{XML}".replace("True", "true"), RESULT),
        (QWEN, "It is cold.", {"role": "user", "content": "Why?"}),
        (ALWAYS_THINKING, HERMES, RESULT),
    ],
    ids=["a call", "calls after content", "preserved", "no switch"],
)
def test_so_has_one_of_qwen_with_reasoning_on_or_off(tagged_tokenizer, source, answer, following, reasoning):
    chat, messages = ChatTemplate({}, tagged_tokenizer, source), [{"role": "user", "content": "hi"}]
    options = ChatOptions(tools=[WEATHER], reasoning=reasoning, variables={"preserve_thinking": following != RESULT})
    first, text = chat.prepare(messages, options), "I should look.\n</think>\n\n" * reasoning + answer
    written = [*first.prompt.tokens, *tagged_tokenizer.encode(text), EOS]
    tokens = chat.prepare([*messages, sent_back(first.parse(text)), following], options).prompt.tokens
    assert tokens[: len(written)] == written


def test_the_fallback_puts_tools_and_results_into_ordinary_turns(chats):
    call = sent_back(chats["hermes"].prepare([RESULT], ChatOptions(tools=[WEATHER])).parse(HERMES))
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "hi"}, call, RESULT, RESULT]
    text = chats["fallback"].prepare(messages, ChatOptions(tools=[WEATHER])).prompt.text
    assert re.findall(r"<\|im_start\|>(\w+)", text) == ["system", "user", "assistant", "user", "assistant"]
    assert re.search(r'Be brief.\n\n.*\n<tools>\n\{"name": "weather"', text)
    assert text.count("<tool_response>\ncold") == 2


def test_tools_reach_a_template_that_drops_system_messages():
    chat = ChatTemplate({}, bpe(), "{% for m in messages if m.role != 'system' %}{{ m.content }}{% endfor %}")
    assert not chat.capabilities["supports_system_role"]
    assert '"weather"' in chat.prepare([{"role": "user", "content": "hi"}], ChatOptions(tools=[WEATHER])).prompt.text


def test_parallel_calls_are_split_for_a_template_that_takes_one(prepare):
    both = sent_back(prepare("hermes").parse(HERMES * 2))
    assert prepare("llama", both, RESULT, RESULT).prompt.text.count(ARGUMENTS) == 2


def test_where_the_reasoning_is(prepare):
    assert prepare("xml", reasoning_budget=5, reasoning_budget_message="Enough.").thinking == Thinking(
        inside=True, budget=5, budget_message="Enough.", interrupts=("<tool_call>",)
    )
    assert prepare("hermes", tools=None, grammar=Grammar.json_object()).thinking == Thinking()
    assert prepare("fallback", tools=None, grammar=Grammar.json_object()).thinking is None


@pytest.mark.parametrize("off", [{"reasoning": False}, {"reasoning": True, "variables": {"enable_thinking": False}}])
@pytest.mark.parametrize(("syntax", "ending"), [("xml", "</think>\n"), ("hermes", "</think>\n\n")])
def test_reasoning_can_be_switched_off_even_where_the_template_has_no_switch(prepare, syntax, ending, off):
    turn = prepare(syntax, **off)
    assert turn.prompt.text.endswith(f"assistant\n<think>\n\n{ending}")
    assert (turn.thinking, turn.parse("Hi")) == (None, Reply("", "Hi", []))


def test_a_final_assistant_message(prepare):
    begun = {"role": "assistant", "content": "It is"}
    turn = prepare("xml", begun)
    assert turn.prompt.text.endswith("</think>\nIt is")
    assert (turn.begun, turn.thinking, turn.parse(" cold").content) == ("It is", None, " cold")
    closed = prepare("xml", begun, prefill=False)
    assert (closed.begun, closed.thinking.inside) == ("", True)
    assert prepare("xml", {**begun, "content": ""}) == prepare("xml")
    thinking = prepare("hermes", {**begun, "content": "<think>So"})
    assert (thinking.thinking.inside, thinking.parse(" yes</think>Hi").content) == (True, " yes</think>Hi")


def test_built_in_templates():
    assert ChatTemplate({}, bpe(), "\ufeffChatML\r\n").source == ChatTemplate({}, bpe()).source
    with pytest.raises(ConfigError, match="only built-in chat template is chatml, not 'llama3'"):
        ChatTemplate({}, bpe(), "llama3")


def function(**fields):
    return {"tools": [{"type": "function", "function": {"name": "f", **fields}}]}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tools": {}}, "tools is not valid: expected `array`"),
        ({"tools": ["f"]}, "tools[0] is not valid: expected `object`"),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type"),
        ({"tools": [{"type": "function"}]}, "tools[0] is not valid: object missing required field `function`"),
        ({"tools": [WEATHER, WEATHER]}, "tools[1].function.name repeats"),
        ({"tools": [tool(f"f{index}") for index in range(MAX_TOOLS + 1)]}, f"limit is {MAX_TOOLS}"),
        (function(description="x" * MAX_TOOL_CHARACTERS), f"limit is {MAX_TOOL_CHARACTERS}"),
        (function(name='a">'), "function.name must be 1 to 128"),
        (function(description=1), "function.description is not valid: expected `str | null`"),
        (function(parameters="x"), "function.parameters is not valid: expected `object | null`"),
        (function(parameters={"type": "string"}), "parameters.type"),
        (function(parameters={"properties": {"a": "string"}}), "properties['a'] must be a schema"),
        (function(parameters={"required": [1]}), "parameters.required"),
        (function(parameters={"default": float("nan")}), "only JSON values"),
        ({"tool_choice": "any"}, "tool_choice must be"),
        ({"tool_choice": "required", "tools": []}, "there are no tools"),
        ({"tool_choice": {"type": "function", "function": {"name": "g"}}}, "tool_choice names 'g'"),
        ({"reasoning_format": "deep"}, "reasoning_format must be one of"),
        ({"reasoning_budget": -2}, "reasoning budget"),
        ({"reasoning_tags": ("<a>", " ")}, "reasoning tags must be"),
        ({"reasoning_tags": ("<|im_start|>", "</a>")}, "is a control token"),
        ({"variables": {"enable_thinking": "false"}}, "enable_thinking"),
    ],
)
def test_bad_options_are_named(prepare, options, message):
    with pytest.raises(RequestError, match=re.escape(message)):
        prepare("xml", **options)
