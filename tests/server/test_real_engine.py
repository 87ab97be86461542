"""The routes over the real engine, on a tiny model."""

import math
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from pyllama.engine.config import EngineConfig
from pyllama.engine.engine import Engine
from tests.support.tiny_models import CONTEXT, VOCABULARY, WIDTH

LIMIT = 256


@pytest.fixture(scope="module")
def engine(model_path):
    with closing(Engine(model_path, EngineConfig(context=LIMIT, threads=1, parallel=2))) as engine:
        yield engine


def complete(client, **fields):
    return client.post("/completion", {"prompt": "the rain", "ignore_eos": True, "return_tokens": True, **fields})


def test_models(client, engine):
    [entry] = client.get("/v1/models").json()["data"]
    assert entry["id"] == "team/tiny"
    assert entry["meta"] == {
        "vocab_type": 2,
        "n_vocab": VOCABULARY,
        "n_ctx": LIMIT,
        "n_ctx_train": CONTEXT,
        "n_embd": WIDTH,
        "n_params": engine.file.parameters,
        "size": 4 * engine.file.parameters,
    }


def test_a_seeded_reply_is_the_same_streamed_and_in_a_crowd(client):
    def whole(seed):
        reply = complete(client, seed=seed, n_predict=24).json()
        return reply["content"], reply["tokens"]

    def streamed(seed):
        events = complete(client, seed=seed, n_predict=24, stream=True).events()
        return "".join(event["content"] for event in events), [token for event in events for token in event["tokens"]]

    alone = [whole(seed) for seed in range(5)]
    assert len({text for text, _ in alone}) == 5
    with ThreadPoolExecutor(5) as pool:
        assert list(pool.map(streamed, range(5))) == alone


def test_log_probs_are_a_distribution_led_by_the_greedy_token(client):
    entries = complete(client, temperature=0, n_predict=2, n_probs=1000).json()["completion_probabilities"]
    assert len(entries) == 2
    for entry in entries:
        top = entry.pop("top_logprobs")
        assert top[0] == entry and len(top) == VOCABULARY
        assert sum(math.exp(other["logprob"]) for other in top) == pytest.approx(1, abs=1e-5)


def test_lengths(client):
    nothing = complete(client, n_predict=0).json()
    assert (nothing["content"], nothing["tokens_predicted"], nothing["stop_type"]) == ("", 0, "limit")
    full = complete(client, prompt=[5] * (LIMIT - 4), n_predict=10**30).json()
    assert (full["truncated"], full["stop_type"], full["tokens_predicted"]) == (True, "limit", 4)
    complete(client, prompt=[5] * LIMIT).error(400, "exceed_context_size_error")


@pytest.mark.parametrize(
    "fields",
    [
        *({"prompt": prompt} for prompt in ("", [], [VOCABULARY], [-1], [2**70])),
        {"logit_bias": [[VOCABULARY, 1]]},
        {"stop": "x" * 20000},
    ],
)
def test_what_the_engine_refuses_is_named(client, fields):
    [name] = fields
    assert name in complete(client, **fields).error(400, "invalid_request_error")
