"""The library's front door: a model that generates, chats and tokenizes."""

import os
import queue
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self, TypedDict, Unpack

from pyllama.engine.config import EngineConfig
from pyllama.engine.engine import Engine
from pyllama.engine.request import Done, Event, Failed, Request, Timings, Token
from pyllama.errors import RequestError
from pyllama.modelfile import resolve_model

Prompt = str | Sequence[int]
Messages = Sequence[Mapping[str, Any]]


class Settings(TypedDict, total=False):
    """What is fixed when the model loads."""

    context: int | None
    threads: int | None
    threads_batch: int | None
    ubatch: int
    parallel: int
    cache_type_k: str
    cache_type_v: str


class Options(TypedDict, total=False):
    """What one reply may set. Sampling that is left out, or None, comes from the model's file."""

    max_tokens: int | None
    stop: str | Sequence[str] | None
    top_logprobs: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    seed: int | None
    logit_bias: Mapping[int, float] | None
    ignore_eos: bool | None


@dataclass(frozen=True, kw_only=True)
class Completion:
    """A finished reply. The lists have an entry for every generated token, the one that ended the reply included."""

    text: str
    tokens: list[int]
    finish_reason: Literal["eos", "stop", "length", "context", "cancelled"]
    stop_string: str | None
    logprobs: list[float]  # empty unless the option `top_logprobs` is given
    top_logprobs: list[list[tuple[int, float]]]  # likewise; (token, log-prob), likeliest first
    timings: Timings


class Stream:
    """A reply as it is written: an iterator of text. Closing it, dropping it or Ctrl-C cancels the rest.

    One thread at a time may read it; any thread may close it.
    """

    def __init__(self, llm: "LLM", request: Request) -> None:
        self._llm = llm  # the model must stay loaded while its reply is read
        self._events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self._tokens: list[Token] = []
        self._end: Done | Failed | None = None
        ticket = llm._engine.submit(request, self._events.put)
        self._cancel = weakref.finalize(self, ticket.cancel)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        while self._end is None and self._cancel.alive:
            if text := self._receive():
                return text
        raise StopIteration

    def result(self) -> Completion:
        """Waits for the end, and gives the whole reply. After `close`, that is as far as the model had come."""
        while self._end is None:
            self._receive()
        if isinstance(self._end, Failed):
            raise self._end.error
        scored = [token for token in self._tokens if token.logprob is not None]
        return Completion(
            text="".join(token.text for token in self._tokens) + self._end.text,
            tokens=[token.id for token in self._tokens],
            finish_reason=self._end.reason,
            stop_string=self._end.stop_string,
            logprobs=[token.logprob for token in self._tokens if token.logprob is not None],
            top_logprobs=[list(token.top_logprobs) for token in scored],
            timings=self._end.timings,
        )

    def close(self) -> None:
        self._cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _receive(self) -> str:
        try:
            event = self._events.get()
        except BaseException:  # Ctrl-C; an interactive session keeps this object alive in its traceback
            self.close()
            raise
        if isinstance(event, Token):
            self._tokens.append(event)
        elif isinstance(event, Done | Failed):
            self._end = event
        if isinstance(event, Failed):
            raise event.error
        return event.text if isinstance(event, Token | Done) else ""


class LLM:
    """A loaded model. Any number of threads may share it, and their requests are computed together.

    `model` is a GGUF file, the first shard of one, or a folder of safetensors; or else `hf_repo` names a Hugging Face
    repository as "owner/name[:quant]". `on_load(done_bytes, total_bytes)` follows the load, and may raise to end it.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | None = None,
        *,
        hf_repo: str | None = None,
        hf_file: str | None = None,
        on_load: Callable[[int, int], None] | None = None,
        **settings: Unpack[Settings],
    ) -> None:
        _check_names(settings, Settings.__annotations__)
        config = EngineConfig(**settings)
        config = replace(config, batch=config.ubatch)  # `batch` only caps `ubatch`, for llama-server's command lines
        self._engine = Engine(resolve_model(model, hf_repo=hf_repo, hf_file=hf_file), config, on_load)
        self._close = weakref.finalize(self, self._engine.close)

    @property
    def context(self) -> int:
        """The most tokens that a prompt and its reply can have together."""
        return self._engine.context

    def generate(self, prompt: Prompt, **options: Unpack[Options]) -> Completion:
        """Continues a text, in which control tokens are recognised, or token ids, which are used as they are."""
        with self.stream(prompt, **options) as stream:
            return stream.result()

    def stream(self, prompt: Prompt, **options: Unpack[Options]) -> Stream:
        """`generate`, piece by piece. The work starts at once."""
        _check_names(options, Options.__annotations__)
        if isinstance(prompt, bytes | bytearray) or not isinstance(prompt, Iterable):
            raise RequestError(f"the prompt must be text or token ids, not {type(prompt).__name__}")
        given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
        stop = given.pop("stop", ())
        request = Request(
            prompt=self.tokenize(prompt, add_special=True) if isinstance(prompt, str) else list(prompt),
            max_tokens=given.pop("max_tokens", None),
            stop=list(stop) if isinstance(stop, Iterable) and not isinstance(stop, str) else [stop],
            top_logprobs=given.pop("top_logprobs", None),
            sampling=replace(self._engine.default_sampling, **given),
        )
        return Stream(self, request)

    def chat(
        self, messages: Messages, *, variables: Mapping[str, Any] | None = None, **options: Unpack[Options]
    ) -> Completion:
        """Answers OpenAI-shaped messages. `variables` go to the chat template, as `enable_thinking` does."""
        with self.stream_chat(messages, variables=variables, **options) as stream:
            return stream.result()

    def stream_chat(
        self, messages: Messages, *, variables: Mapping[str, Any] | None = None, **options: Unpack[Options]
    ) -> Stream:
        """`chat`, piece by piece. The work starts at once."""
        return self.stream(self._engine.template.render(messages, variables=variables).tokens, **options)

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


def _check_names(given: Iterable[str], known: Mapping[str, object]) -> None:
    for name in given:
        if name not in known:
            raise TypeError(f"unexpected keyword argument {name!r}; the choices are {', '.join(known)}")
