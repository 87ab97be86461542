"""OpenAI's chat completions."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator
from typing import Any

import msgspec

from pyllama.engine.request import Done, Token
from pyllama.errors import RequestError
from pyllama.server import reports, wire
from pyllama.server.fields import GenerationFields, LogprobCount
from pyllama.server.generation import Generation
from pyllama.server.service import Call
from pyllama.server.wire import Json, Response
from pyllama.text.messages import normalize
from pyllama.version import __version__

_FINISH_REASONS = {"eos": "stop", "stop": "stop", "length": "length", "context": "length"}
_DEFAULT_TOP_LOGPROBS = 20


class _StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


class _Body(GenerationFields):
    messages: list[Any]  # the chat template checks them
    logprobs: bool = False
    top_logprobs: LogprobCount | None = None
    stream_options: _StreamOptions = msgspec.field(default_factory=_StreamOptions)
    chat_template_kwargs: dict[str, Any] | None = None
    add_generation_prompt: bool = True

    def logprob_count(self) -> int | None:
        if self.logprobs:
            return _DEFAULT_TOP_LOGPROBS if self.top_logprobs is None else self.top_logprobs
        if self.top_logprobs:
            raise RequestError("top_logprobs needs logprobs to be true")
        return super().logprob_count()


async def chat_completions(call: Call) -> Response:
    reply = await asyncio.to_thread(_Chat, call)
    generation = call.generate(reply.request)
    if reply.body.stream:
        return wire.event_response(reply.chunks(generation), last=b"data: [DONE]\n\n")
    return await asyncio.to_thread(reply.whole, *await generation.collect())


class _Chat:
    def __init__(self, call: Call) -> None:
        self.body = body = _Body.read(call.body)
        prompt = call.model.engine.template.render(
            body.messages, add_generation_prompt=body.add_generation_prompt, variables=body.chat_template_kwargs
        )
        self.request = body.request(call.model, prompt.tokens)
        self._tokenizer = call.model.engine.tokenizer
        self._head = {
            "id": f"chatcmpl-{secrets.token_hex(16)}",
            "created": int(time.time()),
            "model": call.model.name,
            "system_fingerprint": f"pyllama-{__version__}",
        }
        # A final assistant message is continued. As in llama-server, a whole reply repeats it and a stream does not.
        [last] = normalize(body.messages[-1:])
        continued = body.add_generation_prompt and last["role"] == "assistant" and "tool_calls" not in last
        self._begun: str = last["content"] if continued else ""

    def whole(self, tokens: list[Token], done: Done) -> Response:
        message = {"role": "assistant", "content": self._begun + reports.text(tokens, done)}
        choice = {"index": 0, "message": message, "finish_reason": _FINISH_REASONS[done.reason]}
        return wire.json_response(
            {
                **self._head,
                "object": "chat.completion",
                "choices": [choice | self._logprobs(tokens)],
                "usage": reports.usage(done.timings),
                "timings": reports.timings(done.timings),
            }
        )

    async def chunks(self, generation: Generation) -> AsyncIterator[Json]:
        yield self._chunk({"role": "assistant", "content": None})
        async for event in generation:
            if isinstance(event, Token) and (event.text or event.logprob is not None):
                yield self._chunk({"content": event.text}, **self._logprobs([event]))
            elif isinstance(event, Done):
                if event.text:
                    yield self._chunk({"content": event.text})
                last = self._chunk({}, finish_reason=_FINISH_REASONS[event.reason])
                if self.body.stream_options.include_usage:
                    yield last
                    last = last | {"choices": [], "usage": reports.usage(event.timings)}
                yield last | {"timings": reports.timings(event.timings)}

    def _chunk(self, delta: Json, **more: object) -> Json:
        choice = {"index": 0, "delta": delta, "finish_reason": None, **more}
        return {**self._head, "object": "chat.completion.chunk", "choices": [choice]}

    def _logprobs(self, tokens: list[Token]) -> Json:
        if self.request.top_logprobs is None:
            return {}
        return {"logprobs": {"content": reports.logprobs(self._tokenizer, tokens)}}
