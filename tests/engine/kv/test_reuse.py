"""What is computed and what is reused, on the fake model: pages of 4 tokens, a window of 10 and steps of 16."""

import logging
import random

import pytest

from pyllama.engine.embedding import Embedding
from pyllama.engine.kv.prefix_tree import Node
from pyllama.engine.request import Request
from pyllama.engine.scheduler import MIXED_PROMPT_TOKENS
from tests.support.fake_model import END, PAGE_BYTES, TOKENIZER, FakeEngine, cells_of, hidden_row, reply_to

FULL_PAGE, WINDOW_PAGE = PAGE_BYTES
with_and_without_window = pytest.mark.parametrize("window", [10, 0])


def message(seed, length):
    """Its first token is one that the model never writes."""
    rng = random.Random(seed)
    return [3 + seed % 4, *rng.choices(range(END), k=length - 2), END]


SYSTEM, QUESTION, OPENING = message(0, 23), message(1, 30), [5, 6]
PROMPT = SYSTEM + QUESTION + OPENING


def cost(engine, prompt, length=1, **fields):
    """The prompt tokens that the model really computed, which the reply must report rightly."""
    before = engine.computed
    call = engine.run(prompt, length, **fields)
    computed = engine.computed - before - (length - 1)
    assert call.cached == len(prompt) - computed
    return computed


@with_and_without_window
@pytest.mark.parametrize("length", range(50, 55))
def test_regenerate_computes_one_token_after_a_reply_longer_than_the_window(window, length):
    engine = FakeEngine(window=window, parallel=1)
    assert [cost(engine, PROMPT[:length], 60) for _ in range(3)] == [length, 1, 1]


@with_and_without_window
def test_an_edit_anywhere_computes_from_the_changed_token(window):
    engine = FakeEngine(window=window)
    engine.run(PROMPT, 30)
    for place in range(len(PROMPT)):
        edited = [*PROMPT[:place], (PROMPT[place] + 1) % 8, *PROMPT[place + 1 :]]
        assert cost(engine, edited) == len(PROMPT) - place


@with_and_without_window
def test_the_next_turn_with_and_without_its_reasoning(window):
    engine = FakeEngine(window=window, parallel=1)
    reply, follow_up = engine.run(PROMPT, 60).reply, message(2, 9)
    assert cost(engine, PROMPT + reply + follow_up) == 1 + len(follow_up)  # a reply's last token was never read
    stripped = [4, *reply[45:], *follow_up]
    assert cost(engine, PROMPT[:-1] + stripped) == len(stripped)


def test_a_side_request_in_the_only_slot_does_not_cost_the_conversation_its_cache():
    engine = FakeEngine(parallel=1, cache_bytes=35 * FULL_PAGE + 16 * WINDOW_PAGE)
    history = PROMPT
    for turn in range(3):
        history = history + engine.run(history, 12).reply
        engine.run(message(2 + 4 * turn, 12), 3)
        history += message(turn, 6)
        assert cost(engine, history) == 7
    assert engine.cache.allocator.used[1] < engine.cache.allocator.used[0]  # the cache was under pressure


@pytest.mark.parametrize("parallel", [1, 3, 8])
def test_choices_compute_their_prompt_once(parallel):
    engine = FakeEngine(parallel=parallel)
    calls = [engine.submit(PROMPT, 20, choice=choice) for choice in range(6)]
    engine.finish()
    assert [call.cached for call in calls] == [0] + [len(PROMPT) - 1] * 5
    assert engine.computed == len(PROMPT) - 1 + 6 * 20


def test_concurrent_requests_compute_their_system_prompt_once():
    engine = FakeEngine()
    calls = [engine.submit(SYSTEM + message(seed, 30), 1) for seed in range(4)]
    engine.finish()
    assert [call.cached for call in calls] == [0] + [len(SYSTEM)] * 3
    assert engine.computed == len(SYSTEM) + 4 * 30


def test_a_request_goes_on_when_the_prompt_that_it_waits_for_is_cancelled():
    engine = FakeEngine()
    first, second = engine.submit(PROMPT, 5), engine.submit(PROMPT, 5)
    engine.run_once(2)
    engine.loop.cancel(first.generation)
    engine.finish()
    assert (first.end.reason, second.cached, second.reply) == ("cancelled", 32, reply_to(PROMPT, 5))


def test_under_pressure_the_cache_falls_back_to_the_nearest_boundary(caplog, no_regular_fallbacks):
    first, second = message(1, 61), message(2, 60)
    prompt = SYSTEM + first + second

    def reused(kept):
        engine = FakeEngine(cache_bytes=46 * FULL_PAGE + 13 * WINDOW_PAGE)
        engine.run(prompt, 41)
        return engine.run([*prompt[:kept], (prompt[kept] + 1) % 8, 0], 1).cached

    assert reused(len(prompt) - 1) == len(prompt) - 1
    assert reused(len(SYSTEM)) == len(SYSTEM)
    assert reused(len(SYSTEM) + 30) == 24  # the end of the boundary's page
    with caplog.at_level(logging.INFO, "pyllama"):
        assert reused(len(SYSTEM + first) + 30) == len(SYSTEM + first)
    assert "reusing 84 of 116 tokens: 114 match, but their window was evicted" in caplog.text


@with_and_without_window
def test_the_log_tells_new_changed_and_evicted_text_apart(window, caplog):
    engine = FakeEngine(window=window, cache_bytes=25 * (FULL_PAGE + bool(window) * WINDOW_PAGE))

    def logged(prompt):
        caplog.clear()
        with caplog.at_level(logging.INFO, "pyllama"):
            engine.run(prompt, 1)
        return caplog.text

    assert "reusing 0 of 23 tokens: no cached text starts like this one" in logged(SYSTEM)
    assert "reusing 23 of 55 tokens: the rest is new" in logged(PROMPT)
    for place in (28, 30):  # at a page's start, and inside one
        assert f"changed at token {place}" in logged([*PROMPT[:place], (PROMPT[place] + 1) % 8, 0])
    engine.run(SYSTEM + message(2, 370), 1)
    assert "reusing 23 of 55 tokens: " in logged(PROMPT) and "was evicted" in caplog.text
    engine.run(message(3, 399), 1)
    assert "reusing 0 of 55 tokens: what follows was evicted" in logged(PROMPT)


@with_and_without_window
def test_a_request_looks_at_few_of_the_conversations_behind_its_system_prompt(window, monkeypatch):
    engine = FakeEngine(window=window, page_tokens=16, cache_bytes=2**30)
    engine.audit = lambda: None
    looks, field = [], Node.tokens

    def looks_of_request(seed):
        looks.clear()
        with monkeypatch.context() as patch:
            patch.setattr(Node, "tokens", property(lambda n: looks.append(1) or field.__get__(n), field.__set__))
            engine.run(SYSTEM + message(4 * seed, 20), 4)
        return len(looks)

    counts = []
    for seeds in (range(30), range(30, 1000)):
        for seed in seeds:
            engine.run(SYSTEM + message(4 * seed, 20), 1)
        counts.append(looks_of_request(10_000 + seeds.stop))
    assert counts[1] < 2 * counts[0] < 1000


def test_the_least_recently_used_conversation_goes_first():
    engine = FakeEngine(window=0, cache_bytes=20 * FULL_PAGE)
    a, b, c = (message(seed, 40) for seed in range(3))
    assert [cost(engine, prompt) for prompt in (a, b, a, c, a, b)] == [40, 40, 1, 40, 1, 40]


def test_a_prompt_that_ends_inside_an_older_page_keeps_that_page_alive():
    engine = FakeEngine(window=0, cache_bytes=20 * FULL_PAGE)
    a, b = message(0, 40), message(1, 40)
    for prompt in (a, b, a[:39], message(2, 8)):
        engine.run(prompt, 1)
    assert cost(engine, a[:39]) == 1


def test_bypassing_the_cache_neither_reads_nor_fills_it():
    engine = FakeEngine()
    assert cost(engine, PROMPT, cache_prompt=False) == len(PROMPT)
    assert engine.cache.allocator.used == [0, 0, 0]
    assert [cost(engine, PROMPT), cost(engine, PROMPT, cache_prompt=False)] == [len(PROMPT)] * 2


def test_a_long_prompt_does_not_starve_a_reply_or_a_short_prompt():
    engine = FakeEngine(context=2000, step_tokens=512, page_tokens=64)
    reply = engine.submit([1], 100)
    engine.run_once()
    long, short = engine.submit(message(0, 1500), 1), engine.submit(message(1, 20), 1)
    engine.run_once(5)
    assert len(reply.reply) == 6 and short.end and not long.end
    assert {sum(count for _, count in step) for step in engine.decoder.steps[1:]} == {1 + MIXED_PROMPT_TOKENS}


@pytest.mark.parametrize("cache_bytes", [0, 2**24])
def test_each_request_may_use_the_whole_context(cache_bytes):
    engine = FakeEngine(context=64, cache_bytes=cache_bytes)
    calls = [engine.submit(message(seed, 10), None) for seed in range(4)]
    engine.finish()
    assert engine.scheduler.preemptions > 0
    for call in calls:
        assert (call.end.reason, call.reply) == ("context", reply_to(call.prompt, 54))
    assert (engine.computed == 4 * 63) == (cache_bytes > 0)


def test_a_preempted_embedding_gives_each_row_once():
    engine = FakeEngine(context=64, parallel=2, step_tokens=2)
    engine.submit([1], 40)
    embedding = Embedding(Request(prompt=PROMPT), "none", False, 1, TOKENIZER, engine.shape)
    engine.loop.submit(embedding)
    engine.finish()
    assert engine.scheduler.preemptions == 1
    assert embedding.answer.result(0).tolist() == [hidden_row(cell) for cell in cells_of(PROMPT)]


def test_a_cancelled_step_is_abandoned_only_if_nobody_else_is_in_it():
    engine = FakeEngine()
    leaving, staying = engine.submit(PROMPT, 5), engine.submit([1], 50)
    engine.run_once()
    engine.decoder.during_step = lambda: engine.loop.cancel(leaving.generation)
    engine.run_once()
    assert len(staying.reply) == 2
    engine.decoder.during_step = lambda: engine.loop.cancel(staying.generation)
    engine.run_once(2)
    assert (len(engine.decoder.steps), leaving.end.reason, staying.end.reason) == (2, "cancelled", "cancelled")
    engine.decoder.during_step = lambda: None
    assert cost(engine, PROMPT) == len(PROMPT) - 30


def test_a_conversation_returns_to_its_slot_and_others_take_the_longest_unused():
    engine = FakeEngine(parallel=3)
    prompts = [PROMPT, message(1, 9), PROMPT + QUESTION, message(2, 9), message(3, 9), PROMPT]
    assert [engine.run(prompt, 2).end.slot for prompt in prompts] == [0, 1, 0, 2, 1, 0]


def test_a_request_waits_for_the_slot_that_it_names_and_holds_up_nobody():
    engine = FakeEngine(parallel=2)
    first, second, other = engine.submit([1], 9, slot=1), engine.submit([2], 1, slot=1), engine.submit([3], 1)
    engine.run_once(2)
    assert other.end.slot == 0 and not second.events
    engine.finish()
    assert first.end.slot == second.end.slot == 1


@pytest.mark.parametrize("other", [{"owner": "b"}, {"owner": "a", "cache_salt": "x"}, {"cache_salt": "a"}, {}])
def test_another_scope_learns_nothing_from_reuse_waiting_or_slots(other):
    engine = FakeEngine(parallel=3)
    mine, theirs = engine.submit(PROMPT, 1, owner="a"), engine.submit(PROMPT, 1, **other)
    engine.run_once()
    assert len(engine.scheduler.running) == 2
    engine.finish()
    assert (mine.cached, theirs.cached) == (0, 0)
    assert [cost(engine, PROMPT, owner="a"), cost(engine, PROMPT, **other)] == [1, 1]
    assert engine.run(PROMPT, 1, owner="c").end.slot == 2


def test_a_scope_whose_pages_are_evicted_leaves_nothing_behind():
    engine = FakeEngine(window=0, cache_bytes=4 * FULL_PAGE)
    for salt in range(50):
        engine.run([1] * 8, 1, cache_salt=str(salt))
    assert len(engine.cache.roots) == 2
