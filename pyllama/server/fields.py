"""The generation fields that the native and the OpenAI routes share, and the engine's request made of them."""

import math
from dataclasses import replace
from reprlib import repr as brief
from typing import Annotated, Self

import msgspec

from pyllama.engine.generation import MAX_TOP_LOGPROBS
from pyllama.engine.request import Request
from pyllama.errors import RequestError
from pyllama.server import wire
from pyllama.server.service import Model
from pyllama.server.unimplemented import refuse_unimplemented
from pyllama.text import Tokenizer

Length = Annotated[int, msgspec.Meta(ge=-1)]  # -1: no limit
LogprobCount = Annotated[int, msgspec.Meta(ge=0, le=MAX_TOP_LOGPROBS)]
Bias = float | bool  # false bans the token

_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "seed", "ignore_eos")


class GenerationFields(msgspec.Struct, kw_only=True):
    """None leaves a setting to the server's flags, and then to the model's file."""

    stream: bool = False
    n_predict: Length | None = None
    max_completion_tokens: Length | None = None
    max_tokens: Length | None = None
    stop: str | list[str] | None = None
    n_probs: LogprobCount = 0
    cache_prompt: bool = True
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    ignore_eos: bool | None = None
    logit_bias: list[tuple[int | str, Bias]] | dict[str, Bias] | None = None

    @classmethod
    def read(cls, body: bytes) -> Self:
        fields = wire.read_object(body)
        valid = wire.validate(fields, cls)
        refuse_unimplemented(fields)
        return valid

    def logprob_count(self) -> int | None:
        return self.n_probs or None

    def request(self, model: Model, prompt: list[int]) -> Request:
        changes = {name: value for name in _SAMPLING if (value := getattr(self, name)) is not None}
        if self.logit_bias is not None:
            changes["logit_bias"] = self._biases(model.engine.tokenizer)
        lengths = (self.n_predict, self.max_completion_tokens, self.max_tokens, model.max_tokens)
        length = next((length for length in lengths if length is not None), -1)
        stop = [self.stop] if isinstance(self.stop, str) else self.stop
        return Request(
            prompt=prompt,
            sampling=replace(model.sampling, **changes),
            max_tokens=None if length < 0 else length,
            stop=stop or model.stop,
            top_logprobs=self.logprob_count(),
            cache_prompt=self.cache_prompt,
        )

    def _biases(self, tokenizer: Tokenizer) -> dict[int, float]:
        pairs = self.logit_bias or []
        if len(pairs) > tokenizer.size:
            raise RequestError(f"logit_bias has more entries than the model has tokens ({tokenizer.size})")
        if isinstance(pairs, dict):
            pairs = [(_id_or_text(key), bias) for key, bias in pairs.items()]
        biases: dict[int, float] = {}
        for key, bias in pairs:
            if bias is True:
                raise RequestError(f"logit_bias for {brief(key)} must be a number or false")
            for token in [key] if isinstance(key, int) else tokenizer.encode(key, parse_special=False):
                biases[token] = biases.get(token, 0.0) + (-math.inf if bias is False else bias)
        return biases


def _id_or_text(key: str) -> int | str:
    """The keys of a JSON object are all strings, ids included."""
    try:
        return int(key)
    except ValueError:
        return key
