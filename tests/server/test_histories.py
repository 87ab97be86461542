"""What agents send back, and what they need to be told, on all three protocols."""

import json

import anthropic
import openai
import pytest

from pyllama.errors import ContextOverflowError
from tests.support.conversations import ANYWHERE, CHAT, CHAT_TOOL, GENERATING, HI, RESPONSES_TOOL, call, in_order
from tests.support.scripted_engine import ScriptedEngine
from tests.support.templates import HERMES

MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"
CONVERSATIONS = [CHAT, MESSAGES, RESPONSES]
CODEX = {"originator": "codex_exec"}
IMAGES = {
    CHAT: {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}},
    MESSAGES: {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}},
    RESPONSES: {"type": "input_image", "image_url": "data:image/png;base64,AAAA"},
}
PDF = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "AAAA"}}
SEARCH = {"type": "tool_search", "execution": "client", "parameters": {"properties": {"query": {"type": "string"}}}}
MAIL = {"type": "namespace", "name": "mail", "tools": [{"type": "function", "name": "send", "description": "Posts it"}]}


def said(role, *content):
    return {"role": role, "content": content[0] if isinstance(content[0], str) else list(content)}


def body(route, history, **fields):
    return {"input" if route == RESPONSES else "messages": history, **fields}


def tool_round(route, *output):
    if route == RESPONSES:
        return [
            {"type": "function_call", "call_id": "1", "name": "weather", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "1", "output": output},
        ]
    if route == MESSAGES:
        return [
            said("assistant", {"type": "tool_use", "id": "1", "name": "weather", "input": {}}),
            said("user", {"type": "tool_result", "tool_use_id": "1", "content": output}),
        ]
    return [
        {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "weather", "arguments": "{}"}}]},
        {"role": "tool", "tool_call_id": "1", "content": output},
    ]


@pytest.fixture
def prompt(client, engine):
    def prompt(route, history, **fields):
        client.post(route, body(route, history, **fields)).json()
        return engine.next_prompt()

    return prompt


@pytest.mark.parametrize("route", CONVERSATIONS)
def test_an_image_is_refused_only_in_the_newest_user_message(client, prompt, route):
    asking = said("user", IMAGES[route])
    assert "only text" in client.post(route, body(route, [*HI, asking])).error(400, "invalid_request_error")
    assert prompt(route, [asking, *tool_round(route, IMAGES[route])]).count("[image omitted") == 2
    assert in_order(prompt(route, [asking, said("assistant", "No"), *HI]), "[image omitted", "No", "Hi")


@pytest.mark.parametrize("route", CONVERSATIONS)
def test_the_engine_is_told_where_later_requests_may_resume(client, engine, route):
    client.post(route, body(route, [*HI, said("assistant", "No"), said("user", "Why")])).json()
    request = engine.next_ticket().request
    shared = [engine.tokenizer.decode(request.prompt[:point]) for point in request.resume_points]
    assert [text.split()[-1] for text in shared] == ["No", "Why"]


def test_anthropics_other_blocks(prompt):
    text = [{"type": "text", "text": "Found"}]
    blocks = [
        PDF,
        {"type": "document", "title": "Notes", "source": {"type": "text", "media_type": "text/plain", "data": "Plain"}},
        {"type": "document", "source": {"type": "content", "content": text}},
        {"type": "search_result", "title": "Page", "source": "a.txt", "content": text},
        {"type": "tool_reference", "tool_name": "weather"},
    ]
    earlier = said("assistant", {"type": "compaction", "content": "So far"}, {"type": "server_tool_use", "id": "2"})
    use, result = tool_round(MESSAGES, *blocks)
    result["content"].append(PDF)
    assert in_order(
        prompt(MESSAGES, [*HI, earlier, *HI, use, result]),
        "So far\n[server_tool_use omitted",
        "[document omitted",
        "Notes\nPlain\nFound\nPage (a.txt)\nFound\nYou can call weather.",
        "[document omitted",
    )


@pytest.mark.parametrize("route", GENERATING)
def test_half_an_emoji(client, engine, route):
    text = "a\ud83d 😀 \\ud83d \ude00"
    client.post(route, {"prompt": text, "input": text, "messages": [said("user", text)]}).json()
    assert "a\ufffd 😀 \\ud83d \ufffd" in engine.next_prompt()


@pytest.mark.parametrize("route", CONVERSATIONS)
def test_system_messages_anywhere(serve, model_path, route):
    loop = "{% for m in messages %}"
    source = HERMES.replace(loop, loop + "{{ raise_exception('no') if m.role == 'system' and not loop.first }}")
    engine = ScriptedEngine(model_path, source)
    history = [said("system", "One"), said("system", "Two"), *HI, *tool_round(route), said("system", "Three")]
    serve(engine).post(route, body(route, history)).json()
    assert in_order(engine.next_prompt(), "system\nOne\n\nTwo", "Hi", "weather", "<system>\nThree")


@pytest.mark.parametrize("route", CONVERSATIONS)
def test_continue_final_message(prompt, route):
    history = [*HI, said("assistant", "It is")]
    assert prompt(route, history, continue_final_message=True, add_generation_prompt=False).endswith("It is")
    assert prompt(route, history, continue_final_message=False).endswith("assistant\n")


def test_allowed_tools_in_a_response(client, engine, openai_at):
    engine.text = call("mail__send")
    tools = [RESPONSES_TOOL, MAIL, {"type": "web_search"}]
    for allowed in ({"type": "function", "name": "send", "namespace": "mail"}, {"type": "namespace", "name": "mail"}):
        choice = {"type": "allowed_tools", "mode": "required", "tools": [allowed, {"type": "web_search"}]}
        reply = client.post(RESPONSES, {"input": "Hi", "tools": tools, "tool_choice": choice}).json()
        assert [(item["namespace"], item["name"]) for item in reply["output"]] == [("mail", "send")]
        request = engine.next_ticket().request
        assert "mail__send" in request.grammar.source and "weather" not in request.grammar.source
        assert "weather" in engine.tokenizer.decode(request.prompt)


def test_tools_that_are_found_later_can_be_called_and_keep_the_prefix(client, engine, openai_at):
    responses = openai_at(client).responses
    engine.script = [call("tool_search", query="mail"), call("mail__send"), call(city="Oslo")]
    with responses.stream(model="any", input=HI, tools=[SEARCH]) as stream:
        (search,) = stream.get_final_response().output
    assert (search.type, search.execution, search.arguments) == ("tool_search_call", "client", {"query": "mail"})
    first = engine.next_prompt()

    history = [*HI, search, {"type": "tool_search_output", "call_id": search.call_id, "tools": [MAIL]}]
    (sending,) = responses.create(model="any", input=history, tools=[SEARCH]).output
    assert (sending.namespace, sending.name) == ("mail", "send")
    second = engine.next_prompt()
    assert second.startswith(first + call("tool_search", query="mail")) and "Posts it" in second

    history.append({"type": "additional_tools", "role": "developer", "tools": [RESPONSES_TOOL]})
    assert responses.create(model="any", input=history, tools=[SEARCH]).output[0].name == "weather"
    third = engine.next_prompt()
    assert third.startswith(second.removesuffix("assistant\n")) and "The forecast" in third


def test_additional_tools_at_the_start_are_like_any(prompt):
    item = {"type": "additional_tools", "role": "developer", "tools": [RESPONSES_TOOL]}
    assert prompt(RESPONSES, [item, *HI]) == prompt(RESPONSES, HI, tools=[RESPONSES_TOOL])


def test_items_from_other_agents_and_servers(client, prompt):
    parts = [{"type": "input_text", "text": "Done"}, {"type": "encrypted_content", "encrypted_content": "gAAA"}]
    items = [
        *HI,
        {"type": "compaction", "encrypted_content": "gAAA"},
        {"type": "image_generation_call", "id": "ig_1", "result": "AAAA", "status": "completed"},
        {"type": "agent_message", "author": "/root/a", "recipient": "/root", "content": parts},
    ]
    notes = ("[encrypted summary", "[image_generation_call omitted", "/root/a to /root:\nDone\n[encrypted_content omit")
    assert in_order(prompt(RESPONSES, items), *notes)
    refusal = client.post(RESPONSES, {"input": [*HI, {"type": "compaction_trigger"}]})
    assert "input[1] has the type" in refusal.error(400, "invalid_request_error")


def test_custom_tools_in_chat(client, engine, openai_at):
    completions = openai_at(client).chat.completions
    fields = {"model": "any", "tools": [{"type": "custom", "custom": {"name": "patch"}}, CHAT_TOOL]}
    text = '+"a"\n' * 100
    engine.text = f"{call('patch', input=text)}\n{call(city='Oslo')}"
    message = completions.create(messages=HI, **fields).choices[0].message
    custom, function = message.tool_calls
    assert (custom.type, custom.custom.name, custom.custom.input, function.type) == (
        "custom",
        "patch",
        text,
        "function",
    )
    first = engine.next_prompt()
    completions.create(messages=[*HI, message, {"role": "tool", "tool_call_id": custom.id, "content": "ok"}], **fields)
    assert engine.next_prompt().startswith(first + engine.text)

    *chunks, last, _ = client.post(CHAT, fields | {"messages": HI, "stream": True}).events()
    pieces = [piece for chunk in chunks for piece in chunk["choices"][0]["delta"].get("tool_calls", ())]
    assert [piece["custom"] for piece in pieces if piece["index"] == 0] == [
        {"name": "patch", "input": ""},
        {"input": text},
    ]
    assert json.loads("".join(piece["function"]["arguments"] for piece in pieces if piece["index"])) == {"city": "Oslo"}
    assert last["choices"][0]["finish_reason"] == "tool_calls"


def test_one_model(client, openai_at, anthropic_at):
    assert openai_at(client).models.retrieve("team/tiny").id == "team/tiny"
    assert anthropic_at(client).models.retrieve("any").display_name == "team/tiny"
    assert client.get("/models/team/tiny").json()["meta"] == client.get("/models").json()["data"][0]["meta"]


def test_input_tokens(client, openai_at):
    responses, fields = openai_at(client).responses, {"model": "any", "input": "Hi", "tools": [RESPONSES_TOOL]}
    assert responses.input_tokens.count(**fields).input_tokens == responses.create(**fields).usage.input_tokens
    fields = {"messages": HI, "tools": [CHAT_TOOL]}
    counted = client.post(f"{CHAT}/input_tokens", fields).json()["input_tokens"]
    assert counted == client.post(CHAT, fields).json()["usage"]["prompt_tokens"]


@pytest.mark.parametrize("stream", [False, True])
def test_the_sdks_raise_an_overflow_with_the_words_that_clients_look_for(
    client, engine, openai_at, anthropic_at, stream
):
    engine.refusal = ContextOverflowError(70, 64)
    with pytest.raises(openai.BadRequestError, match="context_length_exceeded"):
        openai_at(client).chat.completions.create(model="any", messages=HI, stream=stream)
    with pytest.raises(openai.BadRequestError, match="context_length_exceeded"):
        openai_at(client).responses.create(model="any", input=HI, stream=stream)
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long: 70 tokens > 64"):
        anthropic_at(client).messages.create(model="any", max_tokens=9, messages=HI, stream=stream)


def test_a_reply_that_fills_the_context(client, engine, anthropic_at):
    engine.ending = "context"
    reply = anthropic_at(client).messages.create(model="any", max_tokens=9, messages=HI)
    assert reply.stop_reason == "model_context_window_exceeded"
    assert client.post(RESPONSES, ANYWHERE | {"stream": True}).events()[-1]["type"] == "response.incomplete"


@pytest.mark.parametrize("refusal", [None, ContextOverflowError(70, 64)])
def test_codex_learns_of_an_overflow_from_the_stream(client, engine, refusal):
    engine.refusal, engine.ending = refusal, "context"
    last = client.post(RESPONSES, ANYWHERE | {"stream": True}, CODEX).events()[-1]
    assert (last["type"], last["response"]["error"]["code"]) == ("response.failed", "context_length_exceeded")
    assert client.post(RESPONSES, ANYWHERE, CODEX).status == (400 if refusal else 200)


@pytest.mark.parametrize("route", GENERATING)
def test_banned_strings_reach_the_engine(client, engine, route):
    client.post(route, ANYWHERE | {"banned_strings": ["a shiver"]}).json()
    assert engine.next_ticket().request.banned_strings == ["a shiver"]
