"""Tokens and log-probs are bit-identical however the real engine comes to compute them."""

import functools

import pytest

from pyllama.engine import engine as engine_module
from pyllama.errors import BusyError
from tests.support.drafts import check_all_guesses
from tests.support.replies import Reply, ask, open_engine, random_prompt, together
from tests.support.tiny_models import Q8_0

PROMPT, LENGTH = random_prompt("prompt", 250), 80  # the reply crosses a page and a chunk of attention
OTHER_MODELS = ["afmoe-f16", "llama-q8_0", "mimo2-q8_0", "minimax-m3-f16", "deepseek32-q8_0", "deepseek4-f16"]
OTHER_MODELS += ["qwen35moe-q8_0"]


@pytest.fixture(
    scope="module",
    params=["step35-q8_0", *(pytest.param(name, marks=pytest.mark.heavy) for name in OTHER_MODELS)],
)
def start(request, tiny_file):
    name, kv = request.param.rsplit("-", 1)
    return functools.partial(open_engine, tiny_file(name, Q8_0), cache_type_k=kv, cache_type_v=kv)


@pytest.fixture(scope="module")
def alone(start):
    with start() as engine:
        reply = ask(engine, PROMPT, LENGTH)
    assert reply.cached == 0 and len(set(reply.ids)) > 20
    return reply.tokens


def test_in_a_crowd(start, alone):
    prompts = [random_prompt(1, 7), random_prompt(2, 130), PROMPT, [*PROMPT[:100], 5], random_prompt(3, 300)]
    with start(ubatch=37, threads=2, context=2048) as engine:
        replies = together(engine, lambda: [Reply(engine, prompt, LENGTH) for prompt in prompts])
        assert [reply.wait() for reply in replies][2].tokens == alone
        totals = engine.status().totals
    assert totals.sequence_steps > 2 * totals.steps


@pytest.mark.parametrize("shared", [1, 64, 150])
def test_from_a_partial_hit_and_then_a_full_one(start, alone, shared):
    with start() as engine:
        ask(engine, PROMPT[:shared] + random_prompt("other", 90), 5)
        for cached in (0 if engine.kv.state_bytes else shared, len(PROMPT) - 1):  # no snapshot is at the fork yet
            reply = ask(engine, PROMPT, LENGTH)
            assert (reply.cached, reply.tokens) == (cached, alone)


def test_from_a_hit_on_generated_tokens(start, alone):
    with start() as engine:
        begun = ask(engine, PROMPT, 30)
        rest = ask(engine, PROMPT + begun.ids, LENGTH - 30)
    assert rest.cached == len(PROMPT) + 29
    assert [(t.id, t.logprob, t.top_logprobs) for t in rest.tokens] == [
        (t.id, t.logprob, t.top_logprobs) for t in alone[30:]
    ]


@pytest.mark.parametrize("cache_ram", [0, 64])
def test_after_preemption(start, alone, cache_ram):
    with start(context=448, parallel=2, cache_ram=cache_ram) as engine:
        older, reply = together(
            engine, lambda: [Reply(engine, prompt, LENGTH) for prompt in (random_prompt(1, 180), PROMPT)]
        )
        assert reply.wait().tokens == alone and len(older.wait().tokens) == LENGTH
        status = engine.status()
    assert status.preemptions == 1
    assert (status.totals.prompt_tokens > 180 + len(PROMPT)) == (cache_ram == 0)


@pytest.mark.parametrize("temperature", [0, 0.8])
def test_with_speculation(start, monkeypatch, temperature):
    check_all_guesses(monkeypatch, 5)
    prompt = [*PROMPT, *(10 + token % 3 for token in PROMPT[:60])]  # it suggests wrong drafts
    sampling = {"temperature": temperature, "logit_bias": {10: 30, 11: 30, 12: 30}}  # few tokens, so text repeats
    runs = []
    for speculate in (False, True):
        with start(speculate=speculate) as engine:
            reply = ask(engine, prompt, 150, **sampling)
            totals = engine.status().totals
            follow_up = ask(engine, [*prompt, *reply.ids, 5], 5)  # wrong drafts must have left no trace in the cache
            runs.append((reply.tokens, follow_up.tokens, follow_up.cached))
        assert 0 < totals.accepted_tokens < totals.drafted_tokens if speculate else totals.drafted_tokens == 0
        assert totals.steps == 150 - totals.accepted_tokens
    assert runs[0] == runs[1]


def test_the_queue_is_bounded(tiny_file, monkeypatch):
    monkeypatch.setattr(engine_module, "MAX_WAITING", 2)
    with open_engine(tiny_file("llama", Q8_0), parallel=1) as engine:

        def fill():
            replies = [Reply(engine, [5], 1) for _ in range(3)]
            with pytest.raises(BusyError, match="2 requests are waiting"):
                Reply(engine, [5], 1)
            return replies

        for _ in range(2):
            assert [len(reply.wait().ids) for reply in together(engine, fill)] == [1, 1, 1]
