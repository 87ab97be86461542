"""Good requests of every route, changed at random. Each gets an answer or a refusal, and no other reply changes."""

import copy
import json
import os
import random
from contextlib import closing
from dataclasses import replace

import pytest

from pyllama.engine.config import EngineConfig
from pyllama.engine.engine import Engine
from pyllama.server.routes import ROUTES
from tests.support.conversations import ANTHROPIC_TOOL, CHAT, CHAT_TOOL, HI, RESPONSES_TOOL, SCHEMA

ROUNDS = int(os.environ.get("PYLLAMA_FUZZ_ROUNDS", 60))

TEXT = {"type": "text", "text": "x"}
FORMAT = {"type": "json_schema", "schema": SCHEMA}
SHARED = {"stream": False, "temperature": 0.5, "seed": 1, "stop": ["Z"], "logit_bias": [[5, 1], ["a", False]], "n": 1}
SAMPLERS = {"samplers": ["dry", "top_k", "xtc"], "dry_multiplier": 1, "dry_sequence_breakers": ["a"], "top_k": 9}
CALL = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
CONVERSATION = {
    "messages": [
        {"role": "user", "content": [TEXT]},
        {"role": "assistant", "content": "x", "reasoning_content": "x", "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "1", "content": "x"},
    ],
    "tools": [CHAT_TOOL],
    "tool_choice": {"type": "function", "function": {"name": "weather"}},
    "chat_template_kwargs": {"enable_thinking": True},
    "thinking_budget_tokens": 1,
}
MESSAGE = {
    "system": [TEXT],
    "messages": [
        *HI,
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "x"},
                {"type": "tool_use", "id": "1", "name": "weather", "input": {}},
            ],
        },
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": [TEXT]}]},
    ],
    "tools": [ANTHROPIC_TOOL],
    "tool_choice": {"type": "auto"},
    "thinking": {"type": "enabled", "budget_tokens": 1},
    "output_config": {"format": FORMAT},
    "stop_sequences": ["Z"],
}
RESPONSE = {
    "instructions": "x",
    "input": [
        {"role": "user", "content": [{"type": "input_text", "text": "x"}]},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "x"}]},
        {"type": "function_call", "call_id": "1", "name": "weather", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "1", "output": "x"},
    ],
    "tools": [{"type": "namespace", "name": "a", "tools": [RESPONSES_TOOL]}, {"type": "custom", "name": "b"}],
    "text": {"format": FORMAT},
    "reasoning": {"effort": "low"},
    "top_logprobs": 1,
}
LATER_ITEMS = {
    "input": [
        {"type": "tool_search_call", "call_id": "1", "arguments": {"query": "x"}},
        {"type": "tool_search_output", "call_id": "1", "tools": RESPONSE["tools"]},
        {"type": "additional_tools", "tools": [RESPONSES_TOOL]},
        {"type": "agent_message", "author": "a", "recipient": "b", "content": [TEXT, {"type": "input_image"}]},
    ],
    "tools": [{"type": "tool_search", "execution": "client"}],
    "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "custom", "name": "b"}]},
}
CUSTOM = {"type": "custom", "custom": {"name": "b", "input": "x"}}
CUSTOM_CALL = {
    "messages": [{"role": "assistant", "tool_calls": [CUSTOM]}, {"role": "assistant", "reasoning_content": "x"}],
    "tools": [CUSTOM],
    "tool_choice": CUSTOM,
    "continue_final_message": True,
}
GOOD = {
    "/tokenize": {"content": "x", "add_special": True, "with_pieces": True},
    "/page/render": {"items": [{"kind": "formula", "text": "x^2"}, {"kind": "code", "text": "1", "language": "c"}]},
    "/detokenize": {"tokens": [5, 6]},
    "/props": {"top_k": 40, "n_predict": 2, "logit_bias": {"5": 0}},
    "/apply-template": CONVERSATION,
    "/completion": SHARED | SAMPLERS | {"prompt": ["x", [5, "y"]], "n_probs": 2, "post_sampling_probs": True},
    "/infill": SHARED
    | {"input_prefix": "a", "input_suffix": "b", "input_extra": [{"filename": "f", "text": "c"}]}
    | {"n_indent": 1, "t_max_predict_ms": 9, "id_slot": 0, "response_fields": ["timings/cache_n"], "n_predict": 2},
    "/v1/completions": SHARED | {"prompt": "x", "logprobs": 1, "echo": False, "grammar": "root ::= [a-z]+"},
    CHAT: SHARED | CONVERSATION | {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
    "/v1/responses": SHARED | RESPONSE,
    "/v1/messages": SHARED | MESSAGE,
    "/v1/messages/count_tokens": MESSAGE,
    "/v1/responses/input_tokens": LATER_ITEMS,
    f"{CHAT}/input_tokens": CUSTOM_CALL,
    "/v1/embeddings": {"input": ["x", [5]], "encoding_format": "base64", "dimensions": 256},
    "/embeddings": {"content": "x", "embd_normalize": -1},
    "/slots/0?action=save": {"filename": "kept"},
}
VALUES = [
    *(None, True, False, 0, -1, 1, 3, 0.5, -1e308, 1e308, 5e-324, 2**31, 2**64, -(10**400), float("nan")),
    *("", " ", "x", "\0", "\ud800", "é🙂", "<|im_end|>", "{", '{"a": "\\ud800"}', "{{ x }}", "x" * 3000),
    *([], [[]], [None], [-1], [""], {}, {"": None}, {"type": None}, {"type": []}, {"$ref": "#"}),
]


def places(value):
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


def mutated(good, rng):
    body = json.loads(json.dumps(good)) | {"stream": rng.random() < 0.5} if "stream" in good else copy.deepcopy(good)
    for _ in range(rng.choice([1, 1, 2])):
        spots = list(places(body)) or [(body, "x")]
        (parent, key), (other, other_key) = rng.choice(spots), rng.choice(spots)
        if (luck := rng.random()) < 0.7 or not body:
            parent[key] = copy.deepcopy(rng.choice(VALUES))
        elif luck < 0.85:
            parent[key] = copy.deepcopy(other[other_key])
        else:
            del parent[key]
    sent = bytearray(json.dumps(body).encode())
    if rng.random() < 0.1:
        sent[rng.randrange(len(sent))] = rng.randrange(256)
    return bytes(sent)


class BriefEngine(Engine):
    def submit(self, request, sink):
        return super().submit(replace(request, max_tokens=min(request.max_tokens or 0, 3)), sink)


@pytest.fixture(scope="module")
def engine(coder_path):
    with closing(BriefEngine(coder_path, EngineConfig(context=2048, threads=1))) as engine:
        yield engine


def test_every_route_that_takes_a_body_is_covered():
    covered = {path.replace("0?action=save", "*") for path in GOOD}
    assert covered == {route.paths.split()[0] for route in ROUTES if route.method == "POST"}


@pytest.mark.parametrize("route", GOOD)
def test_mutations(serve, engine, tmp_path, route):
    client = serve(engine, max_tokens=3, props=True, embeddings=True, slot_save_path=tmp_path)
    witness = {"prompt": "the rain", "samplers": "t", "temperature": 0, "n_predict": 3, "logit_bias": [], "n_probs": 1}
    before = client.post("/completion", witness).json()["completion_probabilities"]
    assert client.post(route, GOOD[route]).status == 200
    rng, statuses = random.Random(route), set()
    for _ in range(ROUNDS):
        body = mutated(GOOD[route], rng)
        reply = client.post(route, body)
        statuses.add(reply.status)
        assert reply.status in (200, 400), (body, reply.body)
        for answer in reply.events() if "stream" in reply.headers["Content-Type"] else [json.loads(reply.body)]:
            if isinstance(answer, dict) and (error := answer.get("error")):
                assert error["code"] == 400 and 0 < len(error["message"]) < 1000, (body, error)
    assert statuses == {200, 400}
    assert client.post("/completion", witness).json()["completion_probabilities"] == before
