"""A loaded model, and the ways to ask it."""

import asyncio
import os
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from numbers import Number
from typing import Any, Self, Unpack, overload

import numpy as np

from pyllama.engine.embedding import Pooling, Vectors
from pyllama.engine.engine import Engine
from pyllama.engine.startup.model_info import ModelInfo
from pyllama.engine.startup.preflight import check_loadable
from pyllama.errors import EngineError, RequestError
from pyllama.llm.completion import Completion
from pyllama.llm.options import (
    ChatKeywords,
    GenerateKeywords,
    Job,
    Messages,
    Prompt,
    Settings,
    chat_job,
    engine_config,
    score_job,
    text_job,
    tokens_of,
)
from pyllama.llm.stream import Stream
from pyllama.modelfile import resolve_model

Prompts = list[str] | Sequence[Sequence[int]]

# A batch, or an event loop, keeps this many requests for each slot in the engine: enough to fill the slots, too few to
# fill the queue.
_AHEAD = 4


class LLM:
    """A loaded model. Any number of threads and tasks may share it, and their requests are computed together.

    `model` is a GGUF file, the first shard of one, or a folder of safetensors; or else `hf_repo` names a Hugging Face
    repository as "owner/name[:quant]". `on_load(done_bytes, total_bytes)` follows the load, and may raise to end it.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | None = None,
        *,
        hf_repo: str | None = None,
        hf_file: str | None = None,
        chat_template: str | None = None,
        on_load: Callable[[int, int], None] | None = None,
        **settings: Unpack[Settings],
    ) -> None:
        config = engine_config(settings)
        path = resolve_model(model, hf_repo=hf_repo, hf_file=hf_file, check=partial(check_loadable, config=config))
        headers = ModelInfo(path, chat_template, config.overrides)
        self._engine = Engine(headers, config, on_load)
        self._close = weakref.finalize(self, self._engine.close)
        self._ahead = _AHEAD * config.parallel
        # A semaphore works on one event loop only. Each lives for as long as a call uses it.
        self._turns: weakref.WeakValueDictionary[asyncio.AbstractEventLoop, asyncio.Semaphore] = (
            weakref.WeakValueDictionary()
        )

    @property
    def context(self) -> int:
        """The most tokens that a prompt and its reply can have together."""
        return self._engine.context

    @overload
    def generate(self, prompt: Prompt, **options: Unpack[GenerateKeywords]) -> Completion: ...
    @overload
    def generate(self, prompt: Prompts, **options: Unpack[GenerateKeywords]) -> list[Completion]: ...
    def generate(self, prompt: Prompt | Prompts, **options: Unpack[GenerateKeywords]) -> Completion | list[Completion]:
        """Continues a text, in which control tokens are recognised, or token ids; or each in a list of them."""
        return self._answer(partial(text_job, self._engine, options), prompt, Number)

    @overload
    def chat(self, messages: Messages, **options: Unpack[ChatKeywords]) -> Completion: ...
    @overload
    def chat(self, messages: Sequence[Messages], **options: Unpack[ChatKeywords]) -> list[Completion]: ...
    def chat(
        self, messages: Messages | Sequence[Messages], **options: Unpack[ChatKeywords]
    ) -> Completion | list[Completion]:
        """Answers a conversation of OpenAI-shaped messages, or each in a list of them."""
        return self._answer(partial(chat_job, self._engine, options), messages, Mapping | str)

    async def agenerate(self, prompt: Prompt, **options: Unpack[GenerateKeywords]) -> Completion:
        """`generate` for asyncio. Cancelling the task cancels the reply."""
        return await self._aresult(partial(text_job, self._engine, options, prompt))

    async def achat(self, messages: Messages, **options: Unpack[ChatKeywords]) -> Completion:
        """`chat` for asyncio. Cancelling the task cancels the reply."""
        return await self._aresult(partial(chat_job, self._engine, options, messages))

    def stream(self, prompt: Prompt, **options: Unpack[GenerateKeywords]) -> Stream:
        """`generate`, piece by piece. The work starts at once."""
        return self._start(text_job(self._engine, options, prompt))

    def stream_chat(self, messages: Messages, **options: Unpack[ChatKeywords]) -> Stream:
        """`chat`, piece by piece. The work starts at once."""
        return self._start(chat_job(self._engine, options, messages))

    @overload
    def score(self, prompt: Prompt) -> list[float]: ...
    @overload
    def score(self, prompt: Prompts) -> list[list[float]]: ...
    def score(self, prompt: Prompt | Prompts) -> list[float] | list[list[float]]:
        """The log-probability of each token but the first, given those before it; or those of each text in a list."""

        def logprobs(scored: Completion) -> list[float]:
            if scored.finish_reason == "cancelled":  # a part must not pass for the whole
                raise EngineError("the model is closed")
            return scored.logprobs

        answer = self._answer(partial(score_job, self._engine), prompt, Number)
        return list(map(logprobs, answer)) if isinstance(answer, list) else logprobs(answer)

    def embed(
        self,
        prompt: Prompt | Prompts,
        *,
        pooling: Pooling | None = None,
        normalize: bool = True,
        cache_salt: str | None = None,
    ) -> Vectors:
        """A vector for one text, and a row for each in a list. The pooling "none" gives a row for each token."""
        batch = _as_batch(prompt, Number)
        if batch is not None and pooling == "none":
            raise RequestError('the pooling "none" takes one text at a time')
        given: Sequence[Any] = [prompt] if batch is None else batch
        prompts = [tokens_of(self._engine, each) for each in given]
        embed = partial(
            self._engine.embed,
            pooling=pooling,
            normalize=normalize,
            cache_salt="" if cache_salt is None else cache_salt,
        )
        parts = [np.empty((0, self._engine.spec.width), np.float32)]
        pending: deque[Future[Vectors]] = deque()
        try:
            for tokens in prompts:
                if len(pending) == self._ahead:
                    parts.append(pending[0].result())
                    pending.popleft()
                pending.append(embed(tokens))
            rows = np.concatenate([*parts, *(future.result() for future in pending)])
        finally:
            for future in pending:
                future.cancel()
        return rows[0] if batch is None and pooling != "none" else rows

    def tokenize(self, text: str, *, add_special: bool = False, parse_special: bool = True) -> list[int]:
        """`add_special` adds BOS and EOS if the model wants them. Without `parse_special`, control tokens are text."""
        return self._engine.tokenizer.encode(text, add_special=add_special, parse_special=parse_special)

    def detokenize(self, tokens: Iterable[int], *, special: bool = True) -> str:
        """Without `special`, control tokens are left out."""
        return self._engine.tokenizer.decode(tokens, special=special)

    def close(self) -> None:
        """Cancels the running replies and frees the model's memory. Closing twice is harmless."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _start(self, job: Job) -> Stream:
        stream = Stream(self, job)
        try:
            stream._submit(self._engine)
            return stream
        except BaseException:  # Ctrl-C, whose traceback may keep the stream alive for long
            stream.close()
            raise

    async def _aresult(self, prepare: Callable[[], Job]) -> Completion:
        """Any number of tasks may call it: those that the engine has no use for yet wait here, in order."""
        turns = self._turns.setdefault(asyncio.get_running_loop(), asyncio.Semaphore(self._ahead))
        async with turns:
            with await asyncio.to_thread(lambda: Stream(self, prepare())) as stream:
                await asyncio.to_thread(stream._submit, self._engine)
                return await stream.aresult()

    def _answer(self, prepare: Callable[[Any], Job], given: Any, part: Any) -> Completion | list[Completion]:
        batch = _as_batch(given, part)
        if batch is None:
            return self._results([prepare(given)])[0]
        jobs = []
        for index, item in enumerate(batch):  # a bad last one must not waste hours of work on the others
            try:
                jobs.append(prepare(item))
                self._engine.check(jobs[-1].request)
            except RequestError as error:
                error.add_note(f"in item {index} of the batch")
                raise
        return self._results(jobs)

    def _results(self, jobs: Iterable[Job]) -> list[Completion]:
        """The next few are under way too. Each stream is listed before it starts, so Ctrl-C leaves none running."""
        completions = []
        pending: deque[Stream] = deque()
        try:
            for job in jobs:
                if len(pending) == self._ahead:
                    completions.append(pending[0].result())
                    pending.popleft()
                pending.append(Stream(self, job))
                pending[-1]._submit(self._engine)
            return completions + [stream.result() for stream in pending]
        finally:
            for stream in pending:
                stream.close()


def _as_batch(given: Any, part: Any) -> Sequence[Any] | None:
    """None if it is one request: anything but a list, or a list of tokens or messages, which are of the type `part`."""
    is_list = isinstance(given, list | tuple) or (isinstance(given, np.ndarray) and given.ndim > 0)
    return given if is_list and not (len(given) and isinstance(given[0], part)) else None
