"""The real clients against a trained model, whose template knows neither tools nor JSON."""

import json
from contextlib import closing
from dataclasses import replace
from typing import Literal

import pydantic
import pytest

from pyllama.engine.config import EngineConfig
from pyllama.engine.engine import Engine
from tests.support.conversations import CHAT
from tests.support.real_model import smollm

QUESTION = "What is the capital of France?"
MESSAGES = [{"role": "user", "content": QUESTION}]


class Capital(pydantic.BaseModel):
    city: Literal["Berlin", "Paris", "Rome"]


@pytest.fixture(scope="module")
def engine():
    with closing(Engine(smollm(), EngineConfig(context=1024, threads=1, parallel=1))) as engine:
        yield engine


@pytest.fixture
def client(serve, engine):
    """Whether the model goes on after its first sentence is a near tie, which instruction sets decide differently."""
    return serve(engine, sampling=replace(engine.default_sampling, temperature=0), max_tokens=40, stop=["."])


def test_three_protocols_give_one_answer_from_one_cached_prompt_despite_a_side_request(client, openai_at, anthropic_at):
    first = openai_at(client).chat.completions.create(model="m", messages=MESSAGES)
    client.post(CHAT, {"messages": [{"role": "system", "content": "Write a title."}], "max_tokens": 1}).json()
    with anthropic_at(client).messages.stream(model="m", messages=MESSAGES, max_tokens=40) as stream:
        message = stream.get_final_message()
    with openai_at(client).responses.stream(model="m", input=QUESTION) as stream:
        response = stream.get_final_response()
    assert "Paris" in first.choices[0].message.content == message.content[0].text == response.output_text
    cached = first.usage.prompt_tokens - 1
    assert message.usage.cache_read_input_tokens == response.usage.input_tokens_details.cached_tokens == cached


def test_formats_are_enforced(client, openai_at):
    sdk = openai_at(client)
    assert sdk.responses.parse(model="m", input=QUESTION, text_format=Capital).output_parsed == Capital(city="Paris")
    reply = sdk.chat.completions.create(
        model="m", messages=MESSAGES, response_format={"type": "json_object"}, max_tokens=3
    )
    assert reply.choices[0].message.content.startswith("{")


def test_a_forced_call(client, openai_at):
    tool = {"type": "function", "function": {"name": "answer", "parameters": Capital.model_json_schema()}}
    request = {"messages": MESSAGES, "tools": [tool], "tool_choice": "required", "parallel_tool_calls": False}
    [choice] = openai_at(client).chat.completions.create(model="m", **request).choices
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, json.loads(call.function.arguments)) == ("tool_calls", {"city": "Paris"})
