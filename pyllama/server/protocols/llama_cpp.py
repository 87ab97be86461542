"""llama-server's own protocol: /completion and /infill."""

from collections.abc import Iterator
from typing import Annotated, Any

import msgspec

from pyllama.engine.request import Done, Progress, Token
from pyllama.server.choices import Choice, Update
from pyllama.server.exchange import Exchange
from pyllama.server.fields.generation import MAX_CHOICES, GenerationFields
from pyllama.server.fields.prompts import Prompts, Snippet, infill_prompt, tokenize_prompts
from pyllama.server.http.wire import Json
from pyllama.server.protocols import reports
from pyllama.server.service import Call, ServedModel
from pyllama.text import fold

MAX_SNIPPETS = 1024
MAX_RESPONSE_FIELDS = 256

_STOP_TYPES = {"eos": "eos", "stop": "word", "length": "limit", "context": "limit"}


class _Body(GenerationFields, kw_only=True):
    return_tokens: bool = False
    response_fields: Annotated[list[str], msgspec.Meta(max_length=MAX_RESPONSE_FIELDS)] | None = None

    def prompts(self, model: ServedModel) -> list[list[int]]:
        raise NotImplementedError


class _CompletionBody(_Body, kw_only=True):
    prompt: Prompts

    def prompts(self, model: ServedModel) -> list[list[int]]:
        return tokenize_prompts(model.engine, self.prompt, "prompt", MAX_CHOICES)


class _InfillBody(_Body, kw_only=True):
    input_prefix: str
    input_suffix: str
    input_extra: Annotated[list[Snippet], msgspec.Meta(max_length=MAX_SNIPPETS)] | None = None
    prompt: str = ""

    def prompts(self, model: ServedModel) -> list[list[int]]:
        prefix, extra = self.input_prefix + self.prompt, self.input_extra or ()
        return [infill_prompt(model, prefix, self.input_suffix, extra, self.length(model))]


class Completion(Exchange):
    _shape: type[_Body] = _CompletionBody

    def __init__(self, call: Call) -> None:
        self._model = model = call.model
        self._body = body = self._shape.read(call.body)
        self.streamed = body.stream
        self.choices = body.text_choices(model, body.prompts(model))

    def whole(self) -> object:
        results = []
        for choice in self.choices:
            ids = [token.id for token in choice.tokens] if self._body.return_tokens else []
            text = {"content": fold(choice.deltas).content, "tokens": ids}
            results.append(self._selected(self._ending(choice) | text | self._logprobs(choice, choice.tokens)))
        return results if len(results) > 1 else results[0]

    def events(self, update: Update) -> Iterator[Json]:
        choice, event = update.choice, update.event
        timings = {"timings": reports.timings(choice.timings)} if self._body.timings_per_token else {}
        if isinstance(event, Progress):
            if self._body.return_progress:
                yield self._part(choice, "") | {"prompt_progress": reports.progress(event)}
        elif isinstance(event, Token):
            yield self._part(choice, event.text) | {"tokens": [event.id]} | self._logprobs(choice, [event]) | timings
        elif isinstance(event, Done):
            if event.text:  # some clients do not read the content of the last event
                yield self._part(choice, event.text) | timings
            yield self._selected(self._ending(choice))

    def _part(self, choice: Choice, content: str) -> Json:
        return {
            "index": choice.index,
            "content": content,
            "tokens": [],
            "stop": False,
            "id_slot": -1,
            "tokens_predicted": len(choice.tokens),
            "tokens_evaluated": len(choice.request.prompt),
        }

    def _ending(self, choice: Choice) -> Json:
        request, done = choice.request, choice.done
        assert done is not None
        settings = {"stop": request.stop, "n_probs": self._body.n_probs, "stream": self.streamed}
        return self._part(choice, "") | {
            "stop": True,
            "id_slot": done.slot,
            "model": self._model.name,
            "generation_settings": reports.settings(request.sampling, request.max_tokens) | settings,
            "prompt": self._model.engine.tokenizer.decode(request.prompt, special=True),
            "has_new_line": "\n" in fold(choice.deltas).content,
            "truncated": done.reason == "context",
            "stop_type": _STOP_TYPES[done.reason],
            "stopping_word": done.stop_string or "",
            "tokens_cached": len(request.prompt) + max(len(choice.tokens) - 1, 0),  # the last token is never read back
            "timings": reports.timings(done.timings),
            **reports.unenforced(choice.request),
        }

    def _logprobs(self, choice: Choice, tokens: list[Token]) -> Json:
        if not self._body.n_probs:
            return {}
        return {"completion_probabilities": reports.logprobs(self._model.engine.tokenizer, choice.request, tokens)}

    def _selected(self, result: Json) -> Json:
        if not self._body.response_fields:
            return result
        return {path: value for path in self._body.response_fields if (value := _at(result, path)) is not None}


class Infill(Completion):
    _shape = _InfillBody


def _at(value: Any, path: str) -> Any:
    for name in path.split("/", 2):  # no reply is deeper
        value = value.get(name) if isinstance(value, dict) else None
    return value
