"""A loaded model that answers requests. The library and the server talk to it only by submit, cancel and events."""

import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from pyllama.engine.config import EngineConfig
from pyllama.engine.disk.disk_cache import Disk, open_folder
from pyllama.engine.disk.key import disk_key
from pyllama.engine.embedding import Embedding, Pooling, Vectors, default_pooling
from pyllama.engine.generation import Generation, validate
from pyllama.engine.kv.slot_file import Origin
from pyllama.engine.loop import Action, Loop
from pyllama.engine.request import Request, Sink
from pyllama.engine.scoring import ScoredGeneration, check_scoring
from pyllama.engine.slot_store import SlotStore
from pyllama.engine.startup.draft_heads import with_heads_in_use
from pyllama.engine.startup.loaded_model import LoadedModel
from pyllama.engine.startup.model_info import ModelInfo
from pyllama.engine.status import Status
from pyllama.engine.task import Task
from pyllama.errors import BusyError, EngineError
from pyllama.hardware.pulse import Pulse
from pyllama.hardware.topology import Topology
from pyllama.modelfile.fingerprint import fingerprint
from pyllama.models.loader import OnLoad

MAX_WAITING = 1024  # requests, beyond the running ones

T = TypeVar("T")


@dataclass(frozen=True)
class Ticket:
    cancel: Callable[[], None]  # from any thread, at any time; the request ends with Done("cancelled")


class Engine:
    def __init__(
        self,
        model: str | os.PathLike[str] | ModelInfo,
        config: EngineConfig | None = None,
        on_load: OnLoad | None = None,
        topology: Topology | None = None,
    ) -> None:
        self.config = config or EngineConfig()
        info = model if isinstance(model, ModelInfo) else ModelInfo(model, overrides=self.config.overrides)
        self.file = info.file
        self.spec = with_heads_in_use(info.file, info.spec, self.config)
        self.tokenizer = info.tokenizer
        self.template = info.template
        self.default_sampling = info.default_sampling
        self.pooling = default_pooling(self.file.metadata)
        self.disk_folder = open_folder(self.config)  # before the long load, since its path may be refused
        loaded = LoadedModel(self.file, self.spec, self.config, on_load, topology)
        self.kv = loaded.kv
        self.placement = loaded.placement
        self.context = loaded.kv.context
        origin = Origin(
            model=fingerprint(self.file),  # now, since the file may be replaced while the model runs
            kernels=loaded.decoder.model.isa.name,
            key_type=self.config.cache_type_k,
            value_type=self.config.cache_type_v,
            page_tokens=self.kv.page_tokens,
            position_bytes=loaded.decoder.sizes.position_bytes,
            hidden_bytes=loaded.decoder.sizes.hidden_bytes,
            state_bytes=self.kv.state_bytes,
        )
        disk = Disk(self.disk_folder, disk_key(origin, self.file)) if self.disk_folder else None
        self.slots = SlotStore(self.between_steps, self.kv, origin, disk.key.hex() if disk else "")
        self._process = os.getpid()
        self._lock = threading.RLock()  # so that nothing is posted to a loop that has stopped
        self._loop: Loop | None = Loop(loaded, self.config, disk)
        self._loop.thread.start()

    @property
    def error(self) -> EngineError | None:
        """Set once the engine has failed. It then refuses every request."""
        loop = self._loop
        return loop.error if loop else None

    def pulse(self) -> Pulse | None:
        """Takes no lock, so it answers whatever the engine's thread is stuck in. Not to be called during `close`."""
        loop = self._loop
        return loop.pulse() if loop else None

    def check(self, request: Request) -> None:
        """Raise the RequestError that `submit` would."""
        validate(request, self.tokenizer, self.kv)
        if request.score_prompt:
            check_scoring(request)

    def submit(self, request: Request, sink: Sink) -> Ticket:
        kind = ScoredGeneration if request.score_prompt else Generation
        return self._start(kind(request, sink, self.tokenizer, self.kv))

    def embed(
        self,
        prompt: Sequence[int],
        pooling: Pooling | None = None,
        normalize: bool = True,
        *,
        cache_salt: str = "",
        owner: str = "",
    ) -> Future[Vectors]:
        """One row, or with the pooling "none" a row for each token, never normalized. Cancel the future to give up."""
        request = Request(prompt=prompt, cache_salt=cache_salt, owner=owner)
        embedding = Embedding(request, pooling or self.pooling, normalize, self.spec.width, self.tokenizer, self.kv)
        embedding.answer.add_done_callback(lambda answer: self._cancel(embedding) if answer.cancelled() else None)
        self._start(embedding)
        return embedding.answer

    def _start(self, task: Task) -> Ticket:
        def submit(loop: Loop) -> None:
            if len(loop.unanswered) >= self.config.parallel + MAX_WAITING:
                raise BusyError(f"{MAX_WAITING} requests are waiting already; try again later")
            loop.submit(task)

        try:
            self._with_loop(submit)
            return Ticket(partial(self._cancel, task))
        except BaseException:  # after Ctrl-C it may be queued, and the caller has no ticket to cancel it with
            self._cancel(task)
            raise

    def between_steps(self, action: Action[T], slot: int | None = None) -> T:
        """Wait for `action` to be run on the engine's thread, once no request runs in `slot`."""
        return self._with_loop(lambda loop: loop.post(action, slot)).result()

    def status(self) -> Status:
        return self._with_loop(Loop.status)

    def close(self) -> None:
        """Cancel all requests, wait for their last events and for the disk cache, and free the memory."""
        if os.getpid() != self._process:
            return
        with self._lock:
            loop, self._loop = self._loop, None
        if loop:
            loop.stop()
            if loop.thread is not threading.current_thread():
                loop.thread.join()

    def _with_loop(self, use: Callable[[Loop], T]) -> T:
        """Not a context manager, since Ctrl-C on its way in or out would leave the lock held."""
        if os.getpid() != self._process:
            raise EngineError("a model cannot be used after fork; load it in the child process")
        with self._lock:
            loop = self._loop
            if loop is None or loop.error:
                raise EngineError(str(loop.error) if loop else "the model is closed")
            result = use(loop)
            if self._loop is None:  # a signal handler or a finalizer on this very thread closed it meanwhile
                raise EngineError("the model is closed")
            return result

    def _cancel(self, task: Task) -> None:
        if loop := self._loop:
            loop.cancel(task)
