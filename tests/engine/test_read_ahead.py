"""Reading ahead on the fake model, whose "template" drops all but the last three tokens of a reply."""

import pytest

from pyllama.engine import read_ahead
from pyllama.engine.slot_store import _erase
from pyllama.errors import RequestError
from tests.engine.kv.test_reuse import SYSTEM, cost, message
from tests.support.fake_model import END, PAGE_BYTES, FakeEngine

QUESTION, RESULTS, NEXT = message(1, 20), message(2, 100), message(3, 10)
HISTORY = SYSTEM + QUESTION
PROMPT = [*HISTORY, 4, 4, 4, *RESULTS, 6]  # the fours are reasoning
POINTS = [len(SYSTEM), len(HISTORY), len(PROMPT) - 1]
every_kind = pytest.mark.parametrize("kind", [{"window": 0}, {"window": 10}, {"recurrent": True}], ids=str)


@pytest.fixture(autouse=True)
def at_once(monkeypatch):
    monkeypatch.setattr(read_ahead, "IDLE_SECONDS", 0)


def rendered(reply):
    return [*HISTORY, *RESULTS, *map(int, reply[-3:]), END]


def chat(engine, **fields):
    """Gives the history as the next turn has it."""
    fields = {"next_prompt": lambda text: (rendered(text), [len(SYSTEM)]), "resume_points": POINTS} | fields
    return rendered(engine.run(PROMPT, 12, **fields).reply)


def begin(engine, steps):
    engine.run_once()
    engine.run_helpers()
    engine.run_once(steps)


@every_kind
def test_the_next_question_costs_only_its_own_tokens(kind, caplog):
    engine = FakeEngine(**kind, read_ahead=True)
    history = chat(engine)
    before = engine.loop.status().totals
    engine.rest()
    status, ahead = engine.loop.status(), len(history) - len(HISTORY)
    assert (status.totals, status.computed_ahead) == (before, ahead)
    with caplog.at_level("INFO", "pyllama"):
        assert cost(engine, history + NEXT) == len(NEXT)
    assert f"({len(HISTORY)} from memory, {ahead} read ahead)" in caplog.text
    assert [cost(engine, history + NEXT), cost(engine, PROMPT, resume_points=POINTS)] == [1, 1]
    assert engine.loop.status().totals.read_ahead_tokens == ahead


def test_without_it_the_question_costs_all_since_the_last_one():
    engine = FakeEngine()
    history = chat(engine)
    assert not engine.loop.run_once() and cost(engine, history + NEXT) == len(history + NEXT) - len(HISTORY)


@every_kind
def test_it_yields_within_a_step_keeps_its_work_and_runs_once(kind):
    engine = FakeEngine(**kind, read_ahead=True, parallel=1)
    history, calls = chat(engine), []
    begin(engine, 3)
    engine.decoder.during_step = lambda: calls.append(engine.submit([2, 1], 1))
    engine.run_once()
    engine.decoder.during_step = lambda: None
    assert engine.decoder.cancelled and engine.loop.status().computed_ahead == 3 * 16
    engine.run_once()
    assert calls[0].end
    engine.rest()
    assert engine.loop.status().computed_ahead == len(history) - len(HISTORY)
    assert not engine.loop.run_once() and cost(engine, history + NEXT) == len(NEXT)


@every_kind
def test_a_question_that_comes_early_goes_on_from_there(kind):
    engine = FakeEngine(**kind, read_ahead=True)
    history = chat(engine)
    begin(engine, 3)
    assert cost(engine, history + NEXT) == len(history + NEXT) - len(HISTORY) - 3 * 16
    engine.rest()
    assert engine.loop.status().computed_ahead == 3 * 16


@pytest.mark.parametrize("stale", [False, True])
def test_it_evicts_another_conversation_only_if_that_is_stale(stale, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(read_ahead.time, "monotonic", lambda: now[0])
    engine, other = FakeEngine(window=0, read_ahead=True, cache_bytes=80 * PAGE_BYTES[0]), message(3, 150)
    engine.run(other, 1)
    now[0] += read_ahead.STALE_SECONDS + (1 if stale else -1)
    chat(engine)
    engine.rest()
    assert (engine.loop.status().computed_ahead > 0) == (cost(engine, other) > 1) == stale


def test_it_waits_a_moment_and_skips_what_will_not_be_asked_for(monkeypatch):
    def refuse(text):
        raise RequestError("the template refuses it")

    engine = FakeEngine(read_ahead=True)
    chat(engine, next_prompt=refuse)
    engine.rest()
    chat(engine, cache_prompt=False)
    cancelled = engine.submit(PROMPT, 50, next_prompt=lambda text: (rendered(text), []))
    engine.run_once(5)
    engine.loop.cancel(cancelled.generation)
    engine.rest()
    monkeypatch.setattr(read_ahead, "IDLE_SECONDS", 1000)
    chat(engine)
    begin(engine, 3)
    assert engine.loop.status().computed_ahead == 0


def test_only_the_latest_reply_of_a_chat_is_read():
    engine, asked = FakeEngine(read_ahead=True), []
    for name in ("first", "regenerated"):
        chat(engine, next_prompt=lambda text, name=name: asked.append(name) or (rendered(text), []))
    engine.rest()
    assert asked == ["regenerated"]


@pytest.mark.parametrize("steps", [0, 2, 20])
def test_erasing_the_slot_erases_what_was_read_ahead(steps):
    engine = FakeEngine(read_ahead=True, parallel=1)
    chat(engine)
    begin(engine, steps)
    engine.loop.post(lambda scheduler: _erase(0, "", scheduler), 0)
    engine.rest()
    assert engine.cache.allocator.used == [0, 0, 0]
