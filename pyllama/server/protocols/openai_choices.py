"""What OpenAI's chat and text completions share: the envelope of choices, usage and timings."""

import time
from abc import abstractmethod
from collections.abc import Iterator, Sequence

from pyllama.engine.request import Done, Progress, Token
from pyllama.server.choices import Choice, Update
from pyllama.server.exchange import Exchange
from pyllama.server.fields.generation import GenerationFields
from pyllama.server.http.wire import Json
from pyllama.server.protocols import reports
from pyllama.server.service import ServedModel
from pyllama.text import Delta
from pyllama.version import __version__

_FINISH_REASONS = {"eos": "stop", "stop": "stop", "length": "length", "context": "length", "calls": "tool_calls"}


class OpenAIChoices(Exchange):
    last_frame = b"data: [DONE]\n\n"
    id_prefix: str
    whole_object: str
    chunk_object: str

    def _begin(self, model: ServedModel, body: GenerationFields, choices: list[Choice]) -> None:
        self.choices, self.streamed = choices, body.stream
        self._tokenizer = model.engine.tokenizer
        self._fields = body
        self._head = {
            "id": reports.new_id(self.id_prefix),
            "object": self.chunk_object if body.stream else self.whole_object,
            "created": int(time.time()),
            "model": model.name,
            "system_fingerprint": f"pyllama-{__version__}",
        }

    @abstractmethod
    def _whole_text(self, choice: Choice) -> Json: ...

    @abstractmethod
    def _piece(self, delta: Delta | None) -> Json:
        """A chunk's part of a choice. None: a chunk that adds no text."""

    def _logprobs(self, choice: Choice, tokens: Sequence[Token]) -> Json:
        return {"content": reports.logprobs(self._tokenizer, choice.request, tokens)}

    def _whole_logprobs(self, choice: Choice) -> Json:
        return self._logprobs(choice, choice.tokens)

    def whole(self) -> Json:
        choices = [
            {"index": choice.index, **self._whole_text(choice), "finish_reason": _FINISH_REASONS[choice.ending]}
            | {"logprobs": None if choice.request.top_logprobs is None else self._whole_logprobs(choice)}
            for choice in self.choices
        ]
        return self._head | {"choices": choices} | self._totals() | reports.unenforced(self.choices[0].request)

    def events(self, update: Update) -> Iterator[Json]:
        choice, event = update.choice, update.event
        if isinstance(event, Progress) and self._fields.return_progress:
            yield self._chunk(choice, self._piece(None)) | {"prompt_progress": reports.progress(event)}
        pieces = [self._piece(delta) for delta in update.deltas]
        if isinstance(event, Token) and event.logprob is not None:  # also of a token whose text is held back
            pieces = pieces or [self._piece(None)]
            pieces[0] |= {"logprobs": self._logprobs(choice, [event])}
        timings = {"timings": reports.timings(choice.timings)} if self._fields.timings_per_token else {}
        for piece in pieces:
            yield self._chunk(choice, piece) | timings
        if isinstance(event, Done):
            if not self._fields.stream_options.include_usage:
                timings = {"timings": reports.timings(event.timings)}
            last = self._chunk(choice, self._piece(None) | {"finish_reason": _FINISH_REASONS[choice.ending]})
            yield last | timings | reports.unenforced(choice.request)

    def closing(self) -> Iterator[Json]:
        if self._fields.stream_options.include_usage:
            yield self._head | {"choices": []} | self._totals()

    def _chunk(self, choice: Choice, piece: Json) -> Json:
        return self._head | {"choices": [{"index": choice.index, "finish_reason": None, **piece}]}

    def _totals(self) -> Json:
        return {"usage": _usage(self.choices), "timings": reports.timings(self.choices[0].timings)}


def _usage(choices: Sequence[Choice]) -> Json:
    """Every reply counts, and each prompt once."""
    prompts = [choice.timings for choice in choices if choice.request.choice == 0]
    read = sum(prompt.prompt_tokens for prompt in prompts)
    written = sum(choice.timings.generated_tokens for choice in choices)
    return {
        "prompt_tokens": read,
        "completion_tokens": written,
        "total_tokens": read + written,
        "prompt_tokens_details": {"cached_tokens": sum(prompt.cached_tokens for prompt in prompts)},
    }
