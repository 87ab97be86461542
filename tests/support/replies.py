"""Requests to a real Engine, and replies in a form that compares bit for bit."""

import queue
import threading
from contextlib import closing

from pyllama.engine.config import EngineConfig
from pyllama.engine.engine import Engine
from pyllama.engine.request import Done, Failed, Request, Token
from pyllama.engine.sampling.settings import Sampling
from tests.support.scripted_engine import PATIENCE
from tests.support.tiny_models import VOCABULARY, random_integers


def open_engine(path, **settings):
    usual = {"context": 1024, "threads": 1, "speculate": False, "cache_ram": 64}
    return closing(Engine(path, EngineConfig(**usual | settings)))


def random_prompt(label, length):
    return [3 + int(value) % (VOCABULARY - 3) for value in random_integers(str(label), length)]


class Reply:
    """`tokens` has each token with its text and log-probs."""

    def __init__(self, engine, prompt, length, **sampling):
        sampling = Sampling(**{"seed": 1, "ignore_eos": True} | sampling)
        self._events = queue.SimpleQueue()
        engine.submit(Request(prompt=prompt, max_tokens=length, sampling=sampling, top_logprobs=5), self._events.put)

    def wait(self):
        self.tokens = []
        while not isinstance(event := self._events.get(timeout=PATIENCE), Done):
            assert not isinstance(event, Failed), event
            self.tokens += [event] if isinstance(event, Token) else []
        self.ids = [token.id for token in self.tokens]
        self.drafted, self.accepted = event.timings.drafted_tokens, event.timings.accepted_tokens
        self.cached, self.slot = event.timings.cached_tokens, event.slot
        return self


def ask(engine, prompt, length, **sampling):
    return Reply(engine, prompt, length, **sampling).wait()


def together(engine, submit):
    """What `submit` gives, called while the engine's thread is held, so that the schedule is always the same."""
    held, release = threading.Event(), threading.Event()
    engine._loop.post(lambda _: (held.set(), release.wait(PATIENCE)))
    assert held.wait(PATIENCE)
    try:
        return submit()
    finally:
        release.set()
