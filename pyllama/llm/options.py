"""The library's keywords, and the engine's request that they stand for."""

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Literal, TypedDict

from pyllama.engine.config import EngineConfig
from pyllama.engine.engine import Engine
from pyllama.engine.reply_defaults import ReplyDefaults
from pyllama.engine.request import Request
from pyllama.errors import RequestError
from pyllama.models.overrides import Overrides
from pyllama.text import ChatTurn
from pyllama.text.grammar.grammar import Grammar
from pyllama.text.tokenizer.long_text import prompt_limit

Prompt = str | Sequence[int]
Messages = Sequence[Mapping[str, Any]]


class Settings(TypedDict, total=False):
    """What is fixed when the model loads."""

    context: int | None
    threads: int | None
    threads_batch: int | None
    cpus: Collection[int] | None
    ubatch: int
    parallel: int
    cache_type_k: str
    cache_type_v: str
    cache_ram: int | None
    cache_disk_path: str | os.PathLike[str] | None
    cache_disk: int | None
    read_ahead: bool
    speculate: bool
    draft_model: str | os.PathLike[str] | None
    draft_heads: int | None
    draft_max: int | None
    draft_min: int
    draft_p_min: float
    mmap: bool | None
    mlock: bool
    check_tensors: bool
    override_kv: Mapping[str, bool | int | float | str] | None
    rope_scaling: Literal["none", "linear", "yarn"] | None
    rope_scale: float | None
    rope_freq_base: float | None
    yarn_orig_ctx: int | None
    yarn_ext_factor: float | None
    yarn_attn_factor: float | None
    yarn_beta_fast: float | None
    yarn_beta_slow: float | None


class GenerateKeywords(TypedDict, total=False):
    """What one reply may set. Sampling that is left out, or None, comes from the model's file."""

    max_tokens: int | None
    stop: str | Sequence[str] | None
    banned_strings: Sequence[str] | None
    top_logprobs: int | None
    json_schema: Mapping[str, Any] | None
    grammar: str | None
    cache_prompt: bool | None
    cache_salt: str | None
    seed: int | None
    logit_bias: Mapping[int, float] | None
    ignore_eos: bool | None
    samplers: str | Sequence[str] | None
    temperature: float | None
    dynatemp_range: float | None
    dynatemp_exponent: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    typical_p: float | None
    top_n_sigma: float | None
    xtc_probability: float | None
    xtc_threshold: float | None
    min_keep: int | None
    repeat_last_n: int | None
    repeat_penalty: float | None
    frequency_penalty: float | None
    presence_penalty: float | None
    dry_multiplier: float | None
    dry_base: float | None
    dry_allowed_length: int | None
    dry_penalty_last_n: int | None
    dry_sequence_breakers: Sequence[str] | None
    mirostat: int | None
    mirostat_tau: float | None
    mirostat_eta: float | None


class ChatKeywords(GenerateKeywords, total=False):
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: Literal["auto", "none", "required"] | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    hold_calls: bool | None
    continue_final_message: bool | Literal["content", "reasoning_content"] | None
    reasoning: bool | None
    reasoning_budget: int | None
    variables: Mapping[str, Any] | None


@dataclass(frozen=True)
class Job:
    request: Request
    turn: ChatTurn | None = None  # None: the reply is plain text


def check_names(given: Iterable[str], known: Mapping[str, object]) -> None:
    for name in given:
        if name not in known:
            raise TypeError(f"unexpected keyword argument {name!r}; the choices are {', '.join(known)}")


def engine_config(settings: Settings) -> EngineConfig:
    check_names(settings, Settings.__annotations__)
    given: dict[str, Any] = dict(settings)
    overrides = Overrides(**{field.name: given.pop(field.name, None) for field in fields(Overrides)})
    config = EngineConfig(**given, overrides=overrides)
    return replace(config, batch=config.ubatch)  # `batch` only caps `ubatch`, for llama-server's command lines


def tokens_of(engine: Engine, prompt: Prompt) -> list[int]:
    if isinstance(prompt, str):
        return engine.tokenizer.encode(prompt, add_special=True, parse_special=True, limit=prompt_limit(engine.context))
    if isinstance(prompt, bytes | bytearray) or not isinstance(prompt, Iterable):
        raise RequestError(f"the prompt must be text or token ids, not {type(prompt).__name__}")
    return list(prompt)


def text_job(engine: Engine, options: GenerateKeywords, prompt: Prompt) -> Job:
    chosen = _over_defaults(engine, _given(options, GenerateKeywords.__annotations__))
    return Job(replace(chosen.request, prompt=tokens_of(engine, prompt)))


def score_job(engine: Engine, prompt: Prompt) -> Job:
    return Job(Request(prompt=tokens_of(engine, prompt), max_tokens=0, score_prompt=True))


def chat_job(engine: Engine, options: ChatKeywords, messages: Messages) -> Job:
    chosen = _over_defaults(engine, _given(options, ChatKeywords.__annotations__))
    turn = chosen.prepare(engine.template, messages, prompt_limit(engine.context))
    return Job(chosen.request_for(turn), turn)


def _given(options: Mapping[str, object], known: Mapping[str, object]) -> dict[str, Any]:
    check_names(options, known)
    return {name: value for name, value in options.items() if value is not None}


def _pop_grammar(given: dict[str, Any]) -> Grammar | None:
    if "json_schema" in given and "grammar" in given:
        raise RequestError("json_schema and grammar cannot be given together")
    if "json_schema" in given:
        return Grammar.json_schema(given.pop("json_schema"))
    return Grammar.gbnf(given.pop("grammar")) if "grammar" in given else None


def _over_defaults(engine: Engine, given: dict[str, Any]) -> ReplyDefaults:
    """Each keyword is taken out of `given` by the setting that it belongs to. Those that are left are for sampling."""
    defaults = ReplyDefaults.of(engine.default_sampling)
    request, chat = defaults.request, defaults.chat
    chat = replace(
        chat,
        tools=given.pop("tools", chat.tools),
        tool_choice=given.pop("tool_choice", chat.tool_choice),
        parallel_tool_calls=given.pop("parallel_tool_calls", chat.parallel_tool_calls),
        hold_calls=given.pop("hold_calls", chat.hold_calls),
        continue_final_message=given.pop("continue_final_message", chat.continue_final_message),
        reasoning=given.pop("reasoning", chat.reasoning),
        reasoning_budget=given.pop("reasoning_budget", chat.reasoning_budget),
        variables=given.pop("variables", chat.variables),
    )
    stop = given.pop("stop", request.stop)
    request = replace(
        request,
        stop=list(stop) if isinstance(stop, Iterable) and not isinstance(stop, str) else [stop],
        banned_strings=given.pop("banned_strings", request.banned_strings),
        max_tokens=given.pop("max_tokens", request.max_tokens),
        top_logprobs=given.pop("top_logprobs", request.top_logprobs),
        cache_prompt=given.pop("cache_prompt", request.cache_prompt),
        cache_salt=given.pop("cache_salt", request.cache_salt),
        grammar=_pop_grammar(given),
    )
    return ReplyDefaults(replace(request, sampling=replace(request.sampling, **given)), chat)
