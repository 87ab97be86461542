"""Reuse falls gradually when conversations outgrow the cache. The audit checks that all which is kept is usable."""

from itertools import pairwise

import pytest

from tests.engine.kv.test_reuse import message
from tests.support.fake_model import PAGE_BYTES, FakeEngine

PAGE = PAGE_BYTES[0]
every_kind = pytest.mark.parametrize("kind", [{"window": 0}, {"window": 10}, {"recurrent": True}], ids=str)


def engine_with(kind, pages):
    return FakeEngine(**kind, context=1200, step_tokens=64, cache_bytes=pages * PAGE)


def turn(engine, history, seed):
    """Gives the tokens that were reused."""
    history += message(seed, 70)
    call = engine.run(history, 4)
    history += call.reply
    return call.cached


@every_kind
def test_a_conversation_that_outgrows_the_cache_goes_on_reusing_what_fits(kind):
    engine, history = engine_with(kind, 150), message(0, 23)
    reused = [turn(engine, history, seed) for seed in range(1, 13)]
    assert len(history) > 150 * 4 * 1.5
    assert reused == sorted(reused) and reused[-1] >= 150 * 4 * 0.65


@every_kind
@pytest.mark.parametrize("pages", [30, 45, 60, 90, 120])
def test_reuse_is_in_proportion_to_the_cache(kind, pages):
    engine, history = engine_with(kind, pages), message(0, 23) + message(1, 500)
    turn(engine, history, 2)
    assert turn(engine, history, 3) >= 4 * (0.75 * pages - 21)  # two windows weigh as much as 21 pages


@every_kind
def test_a_conversation_that_another_pushes_out_loses_a_third_at_a_time(kind):
    def reused_after(other_tokens):
        engine, history = engine_with(kind, 200), message(0, 23) + message(1, 500)
        turn(engine, history, 2)
        engine.run(message(3, other_tokens), 1)
        return turn(engine, history, 4)

    reused = [reused_after(tokens) for tokens in (10, 130, 250, 370)]
    assert reused[0] >= 480 and reused[-1] >= 200
    assert all(later >= 0.6 * earlier for earlier, later in pairwise(reused))


@every_kind
def test_side_requests_during_a_long_reply_do_not_take_its_fallbacks(kind):
    engine, history = engine_with(kind, 100), message(0, 23) + message(1, 600)
    long = engine.submit(history, 60)
    engine.run_once(12)
    for seed in range(2, 10):
        engine.submit(message(4 * seed + 2, 90), 1)
    engine.finish()
    assert turn(engine, history + long.reply, 2) >= 240
