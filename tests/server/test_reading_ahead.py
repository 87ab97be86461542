"""A chat whose template drops old reasoning, on the real engine and as a client sees it."""

import time
from contextlib import closing

import pytest

from pyllama.engine.config import EngineConfig
from pyllama.engine.engine import Engine
from pyllama.engine.startup.model_info import ModelInfo
from tests.support.scripted_engine import PATIENCE
from tests.support.templates import QWEN, WEATHER
from tests.support.tiny_models import Q8_0

CALL = {"id": "1", "function": {"name": "weather", "arguments": "{}"}}
HISTORY = [
    {"role": "user", "content": "Will it rain?"},
    {"role": "assistant", "reasoning_content": "I should look.", "tool_calls": [CALL]},
    {"role": "tool", "content": "Clouds gather. " * 20},
]


@pytest.mark.parametrize("name", ["step35", "qwen35moe"])
def test_the_next_question_costs_only_its_own_tokens_and_has_the_same_bits(serve, tiny_file, name):
    def ask(client, messages):
        body = {"messages": messages, "tools": [WEATHER], "max_tokens": 8, "seed": 1, "logprobs": True}
        return client.post("/v1/chat/completions", body | {"grammar": 'root ::= "Yes"', "reasoning_budget_tokens": 0})

    replies = {}
    for read_ahead in (False, True):
        model = ModelInfo(tiny_file(name, Q8_0), QWEN)
        with closing(Engine(model, EngineConfig(context=4096, threads=1, read_ahead=read_ahead))) as engine:
            client = serve(engine, metrics=True)
            answer = ask(client, HISTORY).json()["choices"][0]["message"]
            deadline = time.monotonic() + PATIENCE
            while read_ahead and (engine._loop._read_ahead.pending or not engine.status().computed_ahead):
                assert time.monotonic() < deadline
                time.sleep(0.01)
            replies[read_ahead] = ask(client, [*HISTORY, answer, {"role": "user", "content": "Why?"}]).json()
            ahead = client.get("/page/status").json()["totals"]["read_ahead_tokens"]
            assert (
                f'pyllama:reused_tokens_total{{source="read_ahead"}} {ahead}.0' in client.get("/metrics").body.decode()
            )
    own = model.tokenizer.encode(
        "\n<|im_start|>user\nWhy?<|im_end|>\n<|im_start|>assistant\n<think>\n", parse_special=True
    )
    assert replies[True]["timings"]["prompt_n"] == len(own) <= replies[False]["timings"]["prompt_n"] - 200
    assert ahead > 200 and replies[True]["choices"] == replies[False]["choices"]
