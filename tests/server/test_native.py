import math

import pytest

from pyllama.engine.sampling import Sampling
from pyllama.server import Model
from tests.support.tiny_models import BOS, EOS

A, B = 3 + ord("A"), 3 + ord("B")


def test_completion(client, engine):
    engine.text = "A\nB"
    reply = client.post("/completion", {"prompt": "<|im_end|>AB", "return_tokens": True})
    answer = reply.json()
    assert b'"content":"A\\nB"' in reply.body  # llama.vim drops a reply with a space after the colon
    assert answer.pop("generation_settings")["top_k"] == 40
    assert answer == {
        "index": 0,
        "content": "A\nB",
        "tokens": [A, 13, B, EOS],
        "id_slot": -1,
        "stop": True,
        "model": "team/tiny",
        "tokens_predicted": 4,
        "tokens_evaluated": 3,
        "tokens_cached": 6,
        "prompt": "<|im_end|>AB",
        "has_new_line": True,
        "truncated": False,
        "stop_type": "eos",
        "stopping_word": "",
        "timings": {
            "cache_n": 1,
            "prompt_n": 2,
            "prompt_ms": 500,
            "prompt_per_token_ms": 250,
            "prompt_per_second": 4,
            "predicted_n": 4,
            "predicted_ms": 2000,
            "predicted_per_token_ms": 2000 / 3,
            "predicted_per_second": 1.5,
        },
    }


@pytest.mark.parametrize(
    ("ending", "stop", "expected"),
    [
        ("length", [], ("ABC", "limit", "", False)),
        ("context", [], ("ABC", "limit", "", True)),
        ("eos", ["BC"], ("A", "word", "BC", False)),
        ("length", ["CD"], ("ABC", "limit", "", False)),
    ],
)
def test_endings_streamed_and_not(client, engine, ending, stop, expected):
    engine.text, engine.ending = "ABC", ending
    whole = client.post("/completion", {"prompt": "x", "stop": stop}).json()
    *parts, last = client.post("/completion", {"prompt": "x", "stop": stop, "stream": True}).events()
    assert [part["stop"] for part in parts] == [False] * len(parts) and last["stop"] and last["content"] == ""
    assert [token for part in parts for token in part["tokens"]] == [A, B, B + 1]
    for answer in (whole, last | {"content": "".join(part["content"] for part in parts)}):
        assert (answer["content"], answer["stop_type"], answer["stopping_word"], answer["truncated"]) == expected


def test_log_probs_keep_the_bytes_of_part_of_a_character(client, engine):
    engine.text, engine.ending = "é", "length"
    entries = client.post("/completion", {"prompt": "x", "n_probs": 1}).json()["completion_probabilities"]
    top = [{"id": 100, "token": "a", "bytes": [97], "logprob": -1}]
    assert entries == [
        {"id": 3 + byte, "token": "\ufffd", "bytes": [byte], "logprob": -0.5, "top_logprobs": top}
        for byte in "é".encode()
    ]
    *parts, _ = client.post("/completion", {"prompt": "x", "n_probs": 1, "stream": True}).events()
    assert [part["completion_probabilities"] for part in parts] == [[entry] for entry in entries]
    assert [part["content"] for part in parts] == ["", "é"]


@pytest.mark.parametrize(
    ("prompt", "tokens"),
    [("A", [BOS, A]), (["A"], [BOS, A]), ([7], [7]), ([[7]], [7]), (["A", 7, "B"], [BOS, A, 7, B]), ([7, "A"], [7, A])],
)
def test_only_a_prompt_that_starts_as_text_gets_a_bos(client, engine, prompt, tokens):
    engine.tokenizer.add_bos = True
    client.post("/completion", {"prompt": prompt}).json()
    assert engine.next_ticket().request.prompt == tokens


@pytest.mark.parametrize(
    ("given", "biases"),
    [
        ([[5, 1.5], [6, False]], {5: 1.5, 6: -math.inf}),
        ({"5": -100, "AB": 2}, {5: -100, A: 2, B: 2}),
        ([["A", 1], [A, 2]], {A: 3}),
    ],
)
def test_logit_bias_forms(client, engine, given, biases):
    client.post("/completion", {"prompt": "x", "logit_bias": given}).json()
    assert engine.next_ticket().request.sampling.logit_bias == biases


def test_a_request_overrides_the_servers_settings_one_by_one(client, service, engine):
    sampling = Sampling(temperature=0.3, top_p=0.8, seed=7)
    service.open(Model(engine=engine, name="m", sampling=sampling, max_tokens=9, stop=["END"]))

    def request(**fields):
        client.post("/completion", {"prompt": "x", **fields}).json()
        return engine.next_ticket().request

    plain = request(temperature=None, max_tokens=None, unheard_of=1)
    assert (plain.sampling, plain.max_tokens, plain.stop, plain.cache_prompt) == (sampling, 9, ["END"], True)
    own = request(temperature=0, top_k=3, n_predict=-1, stop="!", cache_prompt=False)
    assert own.sampling == Sampling(temperature=0, top_k=3, top_p=0.8, seed=7)
    assert (own.max_tokens, own.stop, own.cache_prompt) == (None, ["!"], False)
    assert [request(**{name: 0}).max_tokens for name in ("max_tokens", "max_completion_tokens")] == [0, 0]


def test_tokenize_and_detokenize(client, engine):
    engine.tokenizer.add_bos = True
    text = "A<|im_end|>é"

    def tokens(**fields):
        return client.post("/tokenize", {"content": text, **fields}).json()["tokens"]

    assert tokens() == [A, EOS, 3 + 0xC3, 3 + 0xA9]
    assert tokens(add_special=True) == [BOS, *tokens()]
    assert EOS not in tokens(parse_special=False)
    assert [entry["piece"] for entry in tokens(with_pieces=True)] == ["A", "<|im_end|>", [0xC3], [0xA9]]
    assert client.post("/detokenize", {"tokens": tokens()}).json() == {"content": text}
