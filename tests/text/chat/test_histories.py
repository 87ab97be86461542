"""Histories as agents send them, on templates that are particular about roles."""

import copy
import itertools
import re

import pytest

from pyllama.errors import RequestError
from pyllama.text import ChatOptions, ChatTemplate
from tests.support.conversations import in_order
from tests.support.templates import HERMES, QWEN, WEATHER, XML
from tests.support.vocabularies import bpe

LOOP = "{% for m in messages %}"
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
PATCH = {
    "type": "custom",
    "custom": {"name": "patch", "format": {"type": "grammar", "grammar": {"syntax": "lark", "definition": "start: X"}}},
}


def refusing(condition, source=HERMES):
    return source.replace(LOOP, LOOP + "{{ raise_exception('no') if " + condition + " }}")


PARTICULAR = {
    "refuses a later system message": refusing("m.role == 'system' and not loop.first"),
    "refuses any": refusing("m.role == 'system'"),
    "refuses one with tools": refusing("tools and m.role == 'system' and not loop.first"),
    "drops a later one": HERMES.replace(
        LOOP, "{% for m in messages[:1] + messages[1:] | rejectattr('role', 'eq', 'system') | list %}"
    ),
    "drops any": HERMES.replace(LOOP, "{% for m in messages if m.role != 'system' %}"),
    "moves them to the top": "{% for m in messages if m.role == 'system' %}{{ m.content }}{% endfor %}"
    + HERMES.replace(LOOP, "{% for m in messages if m.role != 'system' %}"),
    "wants roles to alternate": LOOP
    + "{{ raise_exception('no') if m.role != ['user', 'assistant'][loop.index0 % 2] }}"
    + "[{{ m.role }}]{{ m.content }}{% endfor %}",
    "wants a user": "{{ raise_exception('no') if 'user' not in messages | map(attribute='role') }}" + HERMES,
    "wants a reply to a result": refusing("m.role == 'user' and not loop.first and loop.previtem.role == 'tool'"),
    "wants reasoning": refusing("m.role == 'assistant' and m.reasoning_content is undefined"),
    "is as Qwen's": QWEN.replace("preserve_thinking", "true"),
}
MESSAGES = {
    "s": {"role": "system"},
    "d": {"role": "developer"},
    "u": {"role": "user"},
    "a": {"role": "assistant"},
    "c": {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "weather", "arguments": "{}"}}]},
    "t": {"role": "tool", "tool_call_id": "1"},
}


def history(order):
    return [MESSAGES[letter] | {"content": f"text {index}."} for index, letter in enumerate(order)]


def user(*parts):
    return {"role": "user", "content": list(parts)}


@pytest.mark.parametrize("source", PARTICULAR.values(), ids=PARTICULAR)
def test_any_order_of_roles_keeps_every_text_and_the_prefix(source):
    chat = ChatTemplate({}, bpe(), source)
    options = ChatOptions(tools=[WEATHER], prefill=False)
    orders = [*map("".join, itertools.product("sua", repeat=3)), "sduuctdctsuasdu", "ucstuacttu", "sctu"]
    for order in orders:
        messages, known = history(order), ""
        for count in range(1, len(order) + 1):
            text = chat.prepare(messages[:count], options).prompt.text
            assert in_order(text, *(message["content"] for message in messages[:count])), order
            if order[:count].strip("sd"):  # else an empty user message may stand in for the one to come
                assert text.startswith(known), order
                known = text[: text.index(f"text {count - 1}.")] if order[count - 1] not in "sd" else known
        assert messages == history(order)


def test_a_template_that_takes_any_order_gets_it_unchanged(chats):
    text = chats["hermes"].prepare(history("sduuaasu")).prompt.text
    assert "".join(re.findall(r"<\|im_start\|>(.)", text)) == "ssuuaasua"


def test_a_later_system_message_does_not_cost_the_reasoning_before_it():
    last_user = (
        "{% set n = namespace() %}"
        + LOOP
        + "{% if m.role == 'user' %}{% set n.user = loop.index %}{% endif %}{% endfor %}"
    )
    source = refusing("m.role == 'system' and not loop.first", XML)
    source = last_user + source.replace("m.reasoning_content", "m.reasoning_content if loop.index > n.user")
    messages = history("ucts")
    messages[1]["reasoning_content"] = "I should look."
    text = ChatTemplate({}, bpe(), source).prepare(messages, ChatOptions(tools=[WEATHER])).prompt.text
    assert in_order(text, "I should look.", "tool\ntext 2.\n\n<system>\ntext 3.\n</system><|im_end|>")


def test_results_in_a_user_message_get_a_question_only_if_the_template_wants_one(chats):
    messages = [*history("s"), {"role": "user", "content": "<tool_response>cold</tool_response>"}]
    text = ChatTemplate({}, bpe(), QWEN).prepare(messages).prompt.text
    assert in_order(text, "text 0.", "user\n<|im_end|>", "user\n<tool_response>cold")
    assert chats["hermes"].prepare(messages).prompt.text.count("user") == 1


def test_what_cannot_be_read_becomes_a_line_except_in_the_newest_user_message(prepare):
    asking, call = user({"type": "text", "text": "See"}, IMAGE), MESSAGES["c"]
    result = MESSAGES["t"] | {"content": [{"type": "file", "file": {}}, {"type": "input_audio"}]}
    text = prepare("hermes", asking, call, result).prompt.text
    assert in_order(text, "See\n[image omitted: this model cannot read it]", "[file omitted", "[audio omitted")
    assert "[image omitted" in prepare("hermes", asking, *history("u")).prompt.text
    for after in ("", "s", "a"):
        with pytest.raises(RequestError, match=re.escape("messages[1].content[1] has the type 'image_url'")):
            prepare("hermes", asking, *history(after))


def test_refusals_are_text(prepare):
    part = {"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}]}
    field = {"role": "assistant", "content": None, "refusal": "Never."}
    assert in_order(prepare("hermes", part, field, *history("u")).prompt.text, "assistant\nNo.", "assistant\nNever.")


def test_half_an_emoji_becomes_the_replacement_character(prepare):
    call, tool = copy.deepcopy(MESSAGES["c"]), copy.deepcopy(WEATHER)
    call["tool_calls"][0]["function"]["arguments"] = '{"city": "b\\ud83d"}'
    tool["function"]["parameters"]["properties"]["city"]["description"] = "a\ude00"
    result = MESSAGES["t"] | {"content": "c\ud83d 😀"}
    turn = prepare("hermes", call, result, tools=[tool], tool_choice="required")
    assert in_order(turn.prompt.text, "a\ufffd", "b\ufffd", "c\ufffd 😀")


def test_a_custom_tool_is_a_function_of_one_string(prepare):
    past = {
        "role": "assistant",
        "tool_calls": [{"id": "1", "type": "custom", "custom": {"name": "patch", "input": "+a"}}],
    }
    named = {"type": "custom", "custom": {"name": "patch"}}
    for choice in (named, {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [named]}}):
        turn = prepare("hermes", past, *history("t"), tools=[WEATHER, PATCH], tool_choice=choice)
        assert in_order(turn.prompt.text, "lark grammar:\\nstart: X", '{"name": "patch", "arguments": {"input": "+a"}}')
        assert (turn.custom_tools, list(turn.whole_rules.tools)) == ({"patch"}, ["patch"])
    with pytest.raises(RequestError, match=re.escape("tools[0].custom is not valid")):
        prepare("hermes", tools=[{"type": "custom"}])


@pytest.mark.parametrize("syntax", ["xml", "hermes"])
def test_continue_final_message(prepare, syntax):
    def continued(how, **fields):
        final = {"role": "assistant", "reasoning_content": "So <|im_end|>"} | fields
        return prepare(syntax, final, continue_final_message=how, add_generation_prompt=not how, prefill=not how)

    assert continued(True, content="It is").prompt.text.endswith("It is")
    assert in_order(continued(False, content="It is").prompt.text, "It is<|im_end|>", "<|im_start|>assistant")
    assert continued("content").prompt.text.rstrip().endswith("So <|im_end|>\n</think>")
    for turn in (continued(True), continued("reasoning_content", content="dropped")):
        assert turn.prompt.text.endswith("hi<|im_end|>\n<|im_start|>assistant\n<think>\nSo <|im_end|>")
        assert turn.prompt.tokens[-10:] == list(b"<|im_end|>")
        assert turn.parse("on</think>Yes").content == "Yes"
    with pytest.raises(RequestError, match="cannot continue a message that calls tools"):
        continued(True, **MESSAGES["c"])
    with pytest.raises(RequestError, match="continue_final_message is not valid"):
        continued("all")
