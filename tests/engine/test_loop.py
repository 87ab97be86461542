"""The engine's thread answers everybody, whatever happens on it."""

import logging
import threading
from types import SimpleNamespace

import pytest

from pyllama.engine import task
from pyllama.engine.request import Failed
from pyllama.errors import EngineError, RequestError
from tests.support.fake_model import FakeEngine, reply_to
from tests.support.scripted_engine import PATIENCE


def raising(error):
    def action(*_):
        raise error

    return action


def run_to_the_end(engine):
    """Starts the thread, and stops it once a callback that needs the first slot is answered."""
    engine.loop.thread.start()
    engine.loop.post(lambda _: None).exception(PATIENCE)
    engine.loop.post(lambda _: None, slot=0).exception(PATIENCE)
    engine.loop.stop()
    engine.loop.thread.join(PATIENCE)
    assert not engine.loop.thread.is_alive()


@pytest.mark.parametrize("error", [ZeroDivisionError(), SystemExit(), KeyboardInterrupt()], ids=repr)
@pytest.mark.parametrize("place", ["pin", "step", "release", "callback"])
def test_a_failure_anywhere_answers_every_request_and_callback(place, error):
    engine = FakeEngine(parallel=1)
    calls = [engine.submit([token], 3) for token in range(3)]
    engine.run_once()
    callbacks = [engine.loop.post(lambda _: None, slot=0)]
    if place == "callback":
        callbacks.append(engine.loop.post(raising(error)))
    else:
        owner, name = {
            "pin": (engine.model, "pin_caller"),
            "step": (engine.decoder, "step"),
            "release": (engine.cache, "release"),
        }[place]
        setattr(owner, name, raising(error))
    engine.loop.thread.start()
    assert all(isinstance(callback.exception(PATIENCE), EngineError) for callback in callbacks)
    calls.append(engine.submit([1], 3))
    late = engine.loop.post(lambda _: None)
    engine.loop.stop()
    engine.loop.thread.join(PATIENCE)
    assert repr(error) in str(engine.loop.error) and late.exception(0) is engine.loop.error
    for call in calls:
        assert [event for event in call.events if isinstance(event, Failed)] == [call.end] == [Failed(late.exception())]


def test_a_callback_may_refuse_and_a_listener_may_fail_without_harm():
    engine = FakeEngine()
    good, broken = engine.submit([1], 9), engine.submit([2], 300)
    broken.generation._sink = raising(SystemExit())
    refused = engine.loop.post(raising(RequestError("no")))
    run_to_the_end(engine)
    assert isinstance(refused.exception(), RequestError) and engine.loop.error is None
    assert (good.end.reason, broken.generation.end.reason) == ("length", "cancelled")


def test_a_callback_waits_for_its_slot_and_comes_before_the_next_request():
    engine = FakeEngine(parallel=1)
    first = engine.submit([1, 2], 4)
    engine.submit([3], 4)
    engine.run_once()
    seen = engine.loop.post(lambda scheduler: scheduler.slots.conversations[0].tokens, slot=0)
    engine.run_once()
    assert not seen.done()
    engine.finish()
    assert seen.result(0) == [1, 2, *first.reply[:3]]


def test_status_is_there_in_the_middle_of_a_step_and_stop_abandons_it():
    engine = FakeEngine(parallel=2)
    inside, go_on = threading.Event(), threading.Event()
    running = engine.submit([1] * 100, 5)
    engine.run_once()
    engine.decoder.during_step = lambda: (inside.set(), go_on.wait(PATIENCE))
    engine.loop.thread.start()
    assert inside.wait(PATIENCE)
    waiting, callback = engine.submit([2], 5), engine.loop.post(lambda _: None)
    status = engine.loop.status()
    assert ([slot.running for slot in status.slots], status.waiting) == ([True, False], 1)
    assert status.slots[0].request.computed_tokens == status.totals.prompt_tokens == 16

    engine.loop.stop()
    go_on.set()
    engine.loop.thread.join(PATIENCE)
    assert (running.end.reason, waiting.end.reason, len(engine.decoder.steps)) == ("cancelled", "cancelled", 1)
    assert "closed" in str(callback.exception(0))


@pytest.mark.parametrize("place", ["sampling", "listener", "drafting", "step"])
def test_running_out_of_memory_fails_one_request_alone(place):
    engine = FakeEngine(speculate=True, parallel=1 if place == "drafting" else 2)
    unlucky, other = engine.submit([1], 20), engine.submit([2], 20)
    engine.run_once(2)
    owner, name = {
        "sampling": (unlucky.generation._sampler, "quick_draw"),
        "listener": (unlucky.generation, "_sink"),
        "drafting": (unlucky.generation, "forced_tokens"),
        "step": (engine.decoder, "step"),
    }[place]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, raising(MemoryError()))
        engine.run_once()
    engine.finish()
    assert isinstance(unlucky.end, Failed) and "no memory left" in str(unlucky.end.error)
    assert other.reply == reply_to([2], 20) and engine.run([1], 20)


def test_a_reply_ends_at_its_limit_of_log_probs(caplog):
    engine = FakeEngine()
    call = engine.submit([1], 100, top_logprobs=4, max_logprobs=54)
    engine.finish()
    assert (call.reply, call.end.reason) == (reply_to([1], 10), "length") and "limit of 54 log-probs" in caplog.text


def test_a_long_prompt_logs_its_progress_and_the_time_left(caplog, monkeypatch):
    engine = FakeEngine(step_tokens=16)
    monkeypatch.setattr(task, "time", SimpleNamespace(monotonic=lambda: 1 + 4 * len(engine.decoder.steps)))
    with caplog.at_level(logging.INFO, "pyllama"):
        request = f"request {engine.run([1] * 144, 1).generation.log.id}"
    assert caplog.messages == [
        f"{request}: reusing 0 of 144 tokens: no cached text starts like this one",
        f"{request}: prompt: 48 of 144 tokens at 4.0/s, about 24 s left",
        f"{request}: prompt: 96 of 144 tokens at 4.0/s, about 12 s left",
    ]
