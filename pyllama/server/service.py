"""What a route works with: the served model, and the call that it answers."""

import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field

from pyllama.engine.engine import Engine
from pyllama.engine.request import Request
from pyllama.engine.sampling import Sampling
from pyllama.server.errors import UnavailableError
from pyllama.server.generation import Generation


@dataclass(frozen=True, kw_only=True)
class Model:
    """A loaded engine, the name that it goes by, and the settings for what a request leaves out."""

    engine: Engine
    name: str
    sampling: Sampling
    max_tokens: int | None = None
    stop: Sequence[str] = ()
    created: int = field(default_factory=lambda: int(time.time()))


class Service:
    """The state of a server, which listens before it has a model. Any thread may change it."""

    def __init__(self) -> None:
        self._state: Model | str = "the model is still loading; try again shortly"

    def open(self, model: Model) -> None:
        self._state = model

    def close(self) -> None:
        """Refuses further calls. The engine is its owner's to close."""
        self._state = "the server is shutting down"

    def model(self) -> Model:
        state = self._state
        if isinstance(state, str):
            raise UnavailableError(state)
        if state.engine.error is not None:
            raise UnavailableError(f"{state.engine.error}; restart the server")
        return state


@dataclass(frozen=True)
class Call:
    """One HTTP request. The work that it starts ends with it, however it ends."""

    model: Model
    body: bytes
    cleanup: ExitStack

    def generate(self, request: Request) -> Generation:
        generation = Generation(self.model.engine, request)
        self.cleanup.callback(generation.cancel)
        return generation
