import json

import pytest

from pyllama.errors import BusyError, ContextOverflowError
from pyllama.server.body import MAX_BODY_BYTES
from tests.support.http import finish

GOOD = {"prompt": "x", "messages": [{"role": "user", "content": "x"}]}
CHAT = "/v1/chat/completions"
both_protocols = pytest.mark.parametrize("route", ["/completion", CHAT])


@both_protocols
def test_a_bad_or_unimplemented_field_is_named(client, engine, route):
    bad = {
        "temperature": ["hot"],
        "top_p": [7],
        "top_k": [1.5],
        "seed": [2**70],
        "max_tokens": [-2, True],
        "stream": ["yes"],
        "stop": [[1], ["x" * 20000]],
        "n_probs": [-1, 10**6],
        "logit_bias": [[[1]], [[1, True]], {"-1": 1}, [[1, 1]] * 1000],
        "grammar": ['root ::= "a"'],
        "json_schema": [{}],
        "response_format": [{"type": "json_object"}],
        "tools": [[{"type": "function", "function": {"name": "f"}}]],
        "tool_choice": ["required"],
        "repeat_penalty": [1.1, "1"],
        "presence_penalty": [0.5],
        "mirostat": [2],
        "top_n_sigma": [1, "x"],
        "samplers": [["temperature", "top_k", "top_p", "min_p"], "kpm", [], 5],
        "n_cmpl": [2],
    }
    for name, values in bad.items():
        for value in values:
            assert name in client.post(route, GOOD | {name: value}).error(400, "invalid_request_error")
    assert engine.tickets.empty()


@both_protocols
def test_neutral_values_pass(client, route):
    neutral = {
        "repeat_penalty": 1.0,
        "repeat_last_n": 64,
        "frequency_penalty": 0,
        "presence_penalty": 0.0,
        "dry_multiplier": 0,
        "dry_base": 1.75,
        "top_n_sigma": -1,
        "typical_p": 1,
        "mirostat": 0,
        "mirostat_tau": 5,
        "grammar": "",
        "json_schema": None,
        "response_format": {"type": "text"},
        "tools": [],
        "tool_choice": "auto",
        "n": 1,
        "id_slot": -1,
        "samplers": ["penalties", "dry", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"],
    }
    assert client.post(route, GOOD | neutral).status == 200


@pytest.mark.parametrize(
    ("route", "body", "words"),
    [
        (CHAT, b"", "not valid JSON"),
        (CHAT, b'{"messages": [', "not valid JSON"),
        (CHAT, b'{"temperature": NaN}', "not valid JSON"),
        (CHAT, b'{"temperature": 1e999}', "out of range"),
        (CHAT, b"[]", "must be a JSON object"),
        (CHAT, b"[" * 100_000, "nested too deeply"),
        (CHAT, {}, "messages"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": [{"role": "user"}]}, "messages[0].content"),
        (CHAT, {"messages": [{"role": "wizard", "content": "x"}]}, "messages[0].role"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "only text"),
        (CHAT, GOOD | {"top_logprobs": 2}, "needs logprobs"),
        (CHAT, GOOD | {"stream_options": {"include_usage": 3}}, "stream_options.include_usage"),
        (CHAT, GOOD | {"chat_template_kwargs": {"a": json.loads("[" * 700 + "]" * 700)}}, "nested"),
        ("/completion", {}, "prompt"),
        ("/completion", {"prompt": [1.5]}, "prompt[0]"),
        ("/completion", {"prompt": [1, [2]]}, "prompt[1]"),
        ("/completion", {"prompt": ["a", "b"]}, "list of prompts"),
        ("/tokenize", b'{"content": "\xff"}', "UTF-8"),
        ("/tokenize", b'{"content": "\\ud800 and more"}', "surrogate"),
        ("/tokenize", {"content": 5}, "content"),
        ("/detokenize", {"tokens": [9999]}, "tokens is not valid: 9999"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_bad_bodies(client, route, body, words):
    assert words in client.post(route, body).error(400, "invalid_request_error")


def test_a_body_saved_on_windows(client):
    assert client.post("/tokenize", b'\xef\xbb\xbf{\r\n"content": "A"}\r\n').json() == {"tokens": [68]}


def test_the_size_limit(client):
    assert client.post("/tokenize", b"{}".ljust(MAX_BODY_BYTES)).json() == {"tokens": []}
    assert "16 MiB" in client.post("/tokenize", b"{}".ljust(MAX_BODY_BYTES + 1)).error(413, "invalid_request_error")


def test_malformed_http_leaves_no_traceback(client, caplog):
    connection = client.send("GET", "/health")
    connection.getresponse().read()
    connection.request("POST", "/tokenize", headers={"Content-Length": "many"})
    assert finish(connection).status == 400
    assert "Traceback" not in caplog.text


def test_unknown_routes_and_wrong_methods(client):
    for path in ("/", "/v1/nothing", "/a%0Ab"):
        assert "there is no route" in client.get(path).error(404, "not_found_error")
    assert "takes POST" in client.get("/completion").error(404, "not_found_error")
    assert finish(client.send("HEAD", "/health")).status == 200


@both_protocols
def test_the_engines_refusals_are_plain_errors_even_with_stream(client, engine, route):
    engine.refusal = ContextOverflowError(70, 64)
    reply = client.post(route, GOOD | {"stream": True})
    assert "exceeds the available context size" in reply.error(400, "exceed_context_size_error")
    assert b'"n_prompt_tokens":70,"n_ctx":64' in reply.body

    engine.refusal = BusyError("the queue is full")
    reply = client.post(route, GOOD | {"stream": True})
    assert (reply.error(503, "unavailable_error"), reply.headers["Retry-After"]) == ("the queue is full", "1")


def test_a_bug_is_logged_and_not_shown(client, engine, caplog):
    engine.refusal = KeyError("private")
    assert "private" not in client.post("/completion", GOOD).error(500, "server_error")
    assert "KeyError: 'private'" in caplog.text
