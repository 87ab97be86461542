"""A chat with a recurrent model and its MTP head, as a client sees it."""

from contextlib import closing

import pytest

from pyllama.engine.config import EngineConfig
from pyllama.engine.engine import Engine
from tests.support.draft_models import write_easy
from tests.support.tiny_models import Q8_0


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    path = write_easy("qwen35moe", tmp_path_factory.mktemp("hybrid") / "model.gguf", Q8_0)
    with closing(Engine(path, EngineConfig(context=1024, threads=1, draft_min=2, draft_max=2))) as engine:
        yield engine


def timings(client, *texts):
    roles = ["system", *["user", "assistant"] * len(texts)]
    messages = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]
    body = {"messages": messages, "max_tokens": 30, "temperature": 0, "ignore_eos": True}
    return client.post("/v1/chat/completions", body).json()["timings"]


def test_each_request_computes_from_the_start_of_its_first_new_message(client, engine):
    def length(*messages):
        """From the line end after the message before them."""
        text = "".join(f"\n<|im_start|>{role}\n{text}<|im_end|>" for role, text in messages)
        return len(engine.tokenizer.encode(f"{text}\n<|im_start|>assistant\n", parse_special=True))

    system, question = "Be brief. " * 9, "Why does it rain? " * 7
    first = timings(client, system, question)
    assert first["cache_n"] == 0 and 0 < first["draft_n_accepted"] < first["draft_n"]
    assert timings(client, system, question)["prompt_n"] == length()
    answer = "assistant", "Not what it wrote."
    assert timings(client, system, question, answer[1], "And then?")["prompt_n"] == length(
        answer, ("user", "And then?")
    )
    assert timings(client, system, question, answer[1], "And now?")["prompt_n"] == length(("user", "And now?"))
    assert timings(client, system, "Hello")["prompt_n"] == length(("user", "Hello"))
