"""llama-server's own protocol: /completion, /tokenize and /detokenize."""

import asyncio
from collections.abc import AsyncIterator, Sequence

import msgspec

from pyllama.engine.request import Done, Request, Token
from pyllama.errors import RequestError
from pyllama.server import reports, wire
from pyllama.server.fields import GenerationFields
from pyllama.server.generation import Generation
from pyllama.server.service import Call
from pyllama.server.wire import Json, Response
from pyllama.text import Tokenizer

_STOP_TYPES = {"eos": "eos", "stop": "word", "length": "limit", "context": "limit"}
_NO_SLOT = -1  # requests share one pool of memory, so none has a slot of its own


class _TokenizeBody(msgspec.Struct):
    content: str = ""
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False


class _DetokenizeBody(msgspec.Struct):
    tokens: list[int] = []


class _CompletionBody(GenerationFields):
    prompt: str | list[int | str | list[int | str]]
    return_tokens: bool = False


def tokenize(call: Call) -> Response:
    body = wire.validate(wire.read_object(call.body), _TokenizeBody)
    tokenizer = call.model.engine.tokenizer
    ids = tokenizer.encode(body.content, add_special=body.add_special, parse_special=body.parse_special)
    if not body.with_pieces:
        return wire.json_response({"tokens": ids})
    entries = {id: {"id": id, "piece": _text_or_bytes(tokenizer.piece(id, special=True))} for id in set(ids)}
    return wire.json_response({"tokens": [entries[id] for id in ids]})


def _text_or_bytes(piece: bytes) -> str | list[int]:
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return list(piece)


def detokenize(call: Call) -> Response:
    body = wire.validate(wire.read_object(call.body), _DetokenizeBody)
    try:
        return wire.json_response({"content": call.model.engine.tokenizer.decode(body.tokens, special=True)})
    except RequestError as error:
        raise RequestError(f"tokens is not valid: {error}") from None


async def completion(call: Call) -> Response:
    reply = await asyncio.to_thread(_Completion, call)
    generation = call.generate(reply.request)
    if reply.body.stream:
        return wire.event_response(reply.events(generation))
    return await asyncio.to_thread(reply.whole, *await generation.collect())


def _prompt_tokens(tokenizer: Tokenizer, prompt: str | Sequence[int | str | list[int | str]]) -> list[int]:
    """Text, ids or a mix. A list without any id is a list of prompts. Only a prompt that starts as text gets a BOS."""
    parts = [prompt] if isinstance(prompt, str) else prompt
    if len(parts) > 1 and not any(isinstance(part, int) for part in parts):
        raise RequestError("this server does not implement a list of prompts; send one request for each prompt")
    if len(parts) == 1 and isinstance(parts[0], list):
        parts = parts[0]
    tokens = []
    for index, part in enumerate(parts):
        if isinstance(part, list):
            raise RequestError(f"prompt[{index}] must be text or a token id, not a list")
        tokens += [part] if isinstance(part, int) else tokenizer.encode(part, add_special=index == 0)
    return tokens


class _Completion:
    def __init__(self, call: Call) -> None:
        self._name = call.model.name
        self._tokenizer = call.model.engine.tokenizer
        self.body = _CompletionBody.read(call.body)
        self.request = self.body.request(call.model, _prompt_tokens(self._tokenizer, self.body.prompt))

    def whole(self, tokens: list[Token], done: Done) -> Response:
        text = reports.text(tokens, done)
        ids = [token.id for token in tokens] if self.body.return_tokens else []
        return wire.json_response(self._ending(text, done) | {"content": text, "tokens": ids} | self._logprobs(tokens))

    async def events(self, generation: Generation) -> AsyncIterator[Json]:
        pieces: list[str] = []
        async for event in generation:
            if isinstance(event, Token):
                pieces.append(event.text)
                yield self._part(event.text, len(pieces)) | {"tokens": [event.id]} | self._logprobs([event])
            elif isinstance(event, Done):
                if event.text:  # some clients do not read the content of the last event
                    yield self._part(event.text, len(pieces))
                yield await asyncio.to_thread(self._ending, "".join(pieces) + event.text, event)

    def _part(self, content: str, predicted: int) -> Json:
        return {
            "index": 0,
            "content": content,
            "tokens": [],
            "stop": False,
            "id_slot": _NO_SLOT,
            "tokens_predicted": predicted,
            "tokens_evaluated": len(self.request.prompt),
        }

    def _ending(self, text: str, done: Done) -> Json:
        predicted = done.timings.generated_tokens
        return self._part("", predicted) | {
            "stop": True,
            "model": self._name,
            "generation_settings": _settings(self.request) | {"stream": self.body.stream},
            "prompt": self._tokenizer.decode(self.request.prompt, special=True),
            "has_new_line": "\n" in text,
            "truncated": done.reason == "context",
            "stop_type": _STOP_TYPES[done.reason],
            "stopping_word": done.stop_string or "",
            "tokens_cached": len(self.request.prompt) + max(predicted - 1, 0),  # the last token is never read back
            "timings": reports.timings(done.timings),
        }

    def _logprobs(self, tokens: list[Token]) -> Json:
        return {"completion_probabilities": reports.logprobs(self._tokenizer, tokens)} if self.body.n_probs else {}


def _settings(request: Request) -> Json:
    sampling = request.sampling
    length = -1 if request.max_tokens is None else request.max_tokens
    return vars(sampling) | {
        "seed": 2**32 - 1 if sampling.seed in (None, -1) else sampling.seed,
        "logit_bias": [{"token": token, "bias": bias} for token, bias in sampling.logit_bias.items()],
        "n_predict": length,
        "max_tokens": length,
        "stop": request.stop,
        "n_probs": request.top_logprobs or 0,
    }
