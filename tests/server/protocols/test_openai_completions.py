import pytest

from tests.support.scripted_engine import ScriptedEngine

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # what the openai package says of this route


@pytest.fixture
def create(client, openai_at):
    return lambda **request: openai_at(client).completions.create(model="any", **request)


def test_prompts_and_choices_with_echo(create, engine):
    engine.script = list("wxyz")
    reply = create(prompt=["A", "BB"], n=2, echo=True)
    assert [(one.index, one.text, one.finish_reason) for one in reply.choices] == [
        (index, text, "stop") for index, text in enumerate(["Aw", "Ax", "BBy", "BBz"])
    ]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (3, 8)


def test_a_stream(client, engine):
    engine.text, engine.ending = "Aé", "length"
    body = {"prompt": "x", "echo": True, "stream": True, "stream_options": {"include_usage": True}}
    *chunks, totals, end = client.post("/v1/completions", body).events()
    pieces = [(chunk["choices"][0]["text"], chunk["choices"][0]["finish_reason"]) for chunk in chunks]
    assert pieces == [("x", None), ("A", None), ("é", None), ("", "length")]
    assert (totals["object"], totals["usage"]["total_tokens"], end) == ("text_completion", 4, "[DONE]")
    assert client.post("/v1/completions", body | {"stream_options": None}).events()[-2]["usage"] == totals["usage"]


def test_log_probs_in_both_shapes(create, engine):
    engine.text, engine.ending = "éAB", "length"
    logprobs = create(prompt="x", logprobs=2).choices[0].logprobs
    assert logprobs.tokens == [entry["token"] for entry in logprobs.content] == ["\ufffd", "\ufffd", "A", "B"]
    assert (logprobs.token_logprobs, logprobs.text_offset) == ([-0.5] * 4, [0, 1, 1, 2])
    assert logprobs.top_logprobs == [{"a": -1, "b": -2}] * 4
    assert create(prompt="x", logprobs=0).choices[0].logprobs.top_logprobs == [{}] * 4


def test_a_suffix_fills_in_the_middle(serve, openai_at, coder_path):
    engine = ScriptedEngine(coder_path)
    assert openai_at(serve(engine)).completions.create(model="any", prompt="a", suffix="b").choices[0].text == "Hello"
    assert engine.next_prompt().endswith("<|fim_prefix|>a<|fim_suffix|>b<|fim_middle|>")
