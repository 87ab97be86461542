"""Request fields that would change the answer and are not implemented. Only a neutral value gets past."""

from collections.abc import Callable

from pyllama.errors import RequestError
from pyllama.server.wire import Json

Neutral = Callable[[object], bool]

_STAGES = {"top_k": "k", "top_p": "p", "nucleus": "p", "min_p": "m", "temperature": "t", "temp": "t"}


def _one_of(*values: object) -> Neutral:
    return lambda value: value in values


def _at_most(limit: float) -> Neutral:
    return lambda value: isinstance(value, int | float) and value <= limit


def _usual_order(samplers: object) -> bool:
    """The other stages may stand anywhere: their own fields are held neutral."""
    if isinstance(samplers, list):
        samplers = "".join(_STAGES.get(str(name).replace("-", "_"), "") for name in samplers)
    return isinstance(samplers, str) and [letter for letter in samplers if letter in "kpmt"] == list("kpmt")


_FIELDS: dict[str, Neutral] = {
    "repeat_penalty": _one_of(1),
    "frequency_penalty": _one_of(0),
    "presence_penalty": _one_of(0),
    "dry_multiplier": _one_of(0),
    "top_n_sigma": _at_most(0),
    "typical_p": _one_of(1),
    "tfs_z": _one_of(1),
    "xtc_probability": _one_of(0),
    "dynatemp_range": _at_most(0),
    "mirostat": _one_of(0),
    "adaptive_target": _one_of(-1),
    "min_keep": _at_most(1),
    "samplers": _usual_order,
    "banned_strings": _one_of([]),
    "grammar": _one_of(""),
    "json_schema": _one_of(),
    "response_format": _one_of({}, {"type": "text"}),
    "tools": _one_of([]),
    "tool_choice": _one_of("auto", "none"),
    "functions": _one_of([]),
    "function_call": _one_of("auto", "none"),
    "reasoning_format": _one_of("none"),
    "reasoning_effort": _one_of(),
    "thinking_budget_tokens": _one_of(-1),
    "reasoning_budget_tokens": _one_of(-1),
    "modalities": _one_of(["text"]),
    "n": _one_of(1),
    "n_cmpl": _one_of(1),
    "n_indent": _at_most(0),
    "t_max_predict_ms": _at_most(0),
    "post_sampling_probs": _one_of(False),
    "response_fields": _one_of([]),
    "lora": _one_of([]),
}


def refuse_unimplemented(fields: Json) -> None:
    refused = [name for name, neutral in _FIELDS.items() if name in fields and not neutral(fields[name])]
    if refused:
        raise RequestError(f"this server does not implement {', '.join(refused)}; leave that out of the request")
