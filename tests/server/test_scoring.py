"""`echo` with `logprobs`, from HTTP to the real engine."""

import pytest

from pyllama import LLM
from tests.support.replies import open_engine
from tests.support.tiny_models import write_model

TEXT = "<|im_start|>The cat sat é on the mat"
BODY = {"prompt": TEXT, "echo": True, "logprobs": 1, "max_tokens": 1, "temperature": 0}
LISTS = ("content", "tokens", "token_logprobs", "top_logprobs", "text_offset")


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_model(
        "llama", tmp_path_factory.mktemp("bos") / "m.gguf", metadata={"tokenizer.ggml.add_bos_token": True}
    )


@pytest.fixture
def client(serve, path):
    with open_engine(path, ubatch=8) as engine:
        yield serve(engine)


def complete(client, **fields):
    return client.post("/v1/completions", BODY | fields).json()["choices"]


def test_the_prompts_tokens_come_before_the_replys(client, path):
    (choice,), (unechoed,) = complete(client), complete(client, echo=False)
    logprobs = choice["logprobs"]
    with LLM(path, threads=1, context=64) as llm:
        assert logprobs["token_logprobs"] == [None, *llm.score(TEXT), *unechoed["logprobs"]["token_logprobs"]]
        assert [entry["id"] for entry in logprobs["content"][:-1]] == llm.tokenize(TEXT, add_special=True)
    assert choice["text"] == TEXT + unechoed["text"] and logprobs["top_logprobs"][0] is None
    assert logprobs["text_offset"][:3] == [0, 0, 12] and logprobs["text_offset"][-1] == len(TEXT)
    for token, offset in zip(logprobs["tokens"][1:-1], logprobs["text_offset"][1:-1], strict=True):
        assert TEXT.startswith(token, offset) or token == "\ufffd"


def test_a_stream_has_the_same_lists(client):
    *chunks, _ = client.post("/v1/completions", BODY | {"stream": True, "max_tokens": 3}).events()
    pieces, (whole,) = [chunk["choices"][0] for chunk in chunks], complete(client, max_tokens=3)
    parts = [piece["logprobs"] for piece in pieces if piece["logprobs"]]
    assert {name: [entry for part in parts for entry in part[name]] for name in LISTS} == whole["logprobs"]
    assert "".join(piece["text"] for piece in pieces) == whole["text"]


def test_a_batch_of_ids_shows_which_tokens_were_the_likeliest(client):
    """As lm-evaluation-harness asks and reads it."""
    prompt = [40, 41, 42]
    (greedy,) = complete(client, prompt=prompt, echo=False, max_tokens=4, ignore_eos=True)
    ids = [entry["id"] for entry in greedy["logprobs"]["content"]]

    def are_likeliest(choice):
        own, likeliest = (choice["logprobs"][name][3:-1] for name in ("token_logprobs", "top_logprobs"))
        return [logprob == max(top.values()) for logprob, top in zip(own, likeliest, strict=True)]

    choices = complete(client, prompt=[prompt + ids, [*prompt, ids[0], ids[1] + 1]], logprobs=300)
    assert list(map(are_likeliest, choices)) == [[True] * 4, [True, False]]


def test_scoring_alone_and_what_is_refused(client):
    (choice,) = complete(client, prompt=[40, 41], max_tokens=0, logprobs=0)
    assert (choice["text"], choice["logprobs"]["top_logprobs"], choice["finish_reason"]) == ("%&", [None, {}], "length")
    for fields, cause in [
        ({"post_sampling_probs": True}, "post_sampling_probs"),
        ({"logprobs": 1024, "n": 256}, "at most 14 can be scored"),
    ]:
        refusal = client.post("/v1/completions", BODY | fields)
        assert refusal.status == 400 and cause.encode() in refusal.body
