"""The flags of `pyllama serve`, in llama-server's spellings.

A key that is a field of EngineConfig or Sampling sets that field, so a new setting needs only a row here.
"""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import fields
from typing import Any

from pyllama.cli.flags import Command, Flag, choice, integer, number
from pyllama.cli.foreign_flags import IGNORED, REFUSED, VARIABLES
from pyllama.cli.http_flags import SERVER
from pyllama.engine.config import KV_TYPES, MAX_BATCH, MAX_PARALLEL, EngineConfig
from pyllama.engine.sampling import Sampling

_ENGINE, _SAMPLING = EngineConfig(), Sampling()
_KV_TYPE = choice(*KV_TYPES)
_KV_NAMES = " or ".join(KV_TYPES)


def _count(most: float = math.inf) -> Callable[[str], int | None]:
    """0 and -1 leave the choice to us."""
    read = integer(-1, most)
    return lambda text: max(read(text), 0) or None


def _bias(text: str) -> tuple[int, float]:
    match = re.fullmatch(r"([0-9]{1,10})([+-][0-9]{0,30}\.?[0-9]+|-inf)", text, re.IGNORECASE)
    if match is None:
        raise ValueError("a token id and a signed bias, such as 15043+1.5 or 15043-inf")
    return int(match[1]), float(match[2])


# fmt: off
MODEL = [
    Flag("-m --model PATH", "model", "a GGUF file, the first shard of one, or a folder of safetensors"),
    Flag("-hf -hfr --hf-repo REPO[:QUANT]", "hf_repo", "a Hugging Face repository of GGUF files or safetensors"),
    Flag("-hff --hf-file FILE", "hf_file", "the file to take from that repository"),
    Flag("--jinja", "jinja", "use the model's own chat template, as is always done"),
]
ENGINE = [
    Flag("-c --ctx-size N", "context", "tokens of context, shared by all requests (default: from the model)", _count()),
    Flag("-t --threads N", "threads", "threads for generation (default: from the machine)", _count()),
    Flag("-tb --threads-batch N", "threads_batch", "threads for prompts (default: as -t)", _count()),
    Flag("-b --batch-size N", "batch", "an upper bound on -ub", integer(1), default=_ENGINE.batch),
    Flag("-ub --ubatch-size N", "ubatch", "tokens in one step", integer(1, MAX_BATCH), default=_ENGINE.ubatch),
    Flag("-np --parallel N", "parallel", "requests that run at once", _count(MAX_PARALLEL), default=_ENGINE.parallel),
    Flag("-ctk --cache-type-k TYPE", "cache_type_k", f"keys as {_KV_NAMES}", _KV_TYPE, default=_ENGINE.cache_type_k),
    Flag("-ctv --cache-type-v TYPE", "cache_type_v", f"values as {_KV_NAMES}", _KV_TYPE, default=_ENGINE.cache_type_v),
    Flag("-cram --cache-ram MIB", "cache_ram", "KV kept for later requests; -1: all that fits", integer(-1)),
    Flag("--no-speculate", "speculate", "do not guess tokens from the context (results are the same)", stores=False),
    Flag("--no-mmap", "mmap", "read the weights into the process's own memory, as is always done", stores=False),
    Flag("--mmap", "mmap", "accepted, but the weights are repacked and so cannot be mapped"),
]
REPLIES = [
    Flag("-n --predict --n-predict N", "max_tokens", "the length of a reply; -1: no limit", integer(-1), default=-1),
    Flag("--temp --temperature X", "temperature", f"0: the best token (built in: {_SAMPLING.temperature})", number()),
    Flag("--top-k N", "top_k", f"keep the N best tokens; 0: all (built in: {_SAMPLING.top_k})", integer()),
    Flag("--top-p X", "top_p", f"keep the best that sum to X; 1: all (built in: {_SAMPLING.top_p})", number(0, 1)),
    Flag("--min-p X", "min_p", f"drop those below X times the best (built in: {_SAMPLING.min_p})", number(0, 1)),
    Flag("-s --seed N", "seed", "the seed; -1: a new one for each request", integer(-1, 2**64 - 1)),
    Flag("-l --logit-bias ID+BIAS", "logit_bias", "add to a logit; ID-inf bans; repeatable", _bias, collects=True),
    Flag("--ignore-eos", "ignore_eos", "never let the model end a reply"),
    Flag("-r --reverse-prompt TEXT", "stop", "a stop string; repeatable", collects=True),
]
# fmt: on

COMMAND = Command(
    "pyllama serve",
    "Serves a model over HTTP, with llama-server's flags and routes. pyllama-server is the same command.",
    {
        "Model": MODEL,
        "Engine": ENGINE,
        "Replies (a request overrides these, and these override the model's own settings)": REPLIES,
        "Server": SERVER,
        "General": [Flag("-v --verbose", "verbose", "log in more detail")],
    },
    ignored=IGNORED,
    refused=REFUSED,
    variables=VARIABLES,
)


def engine_config(values: Mapping[str, Any]) -> EngineConfig:
    return EngineConfig(**_given(values, EngineConfig))


def sampling_changes(values: Mapping[str, Any]) -> dict[str, Any]:
    """Only what a flag has set, since the rest comes from the model's file."""
    return _given({**values, "logit_bias": dict(values["logit_bias"])}, Sampling)


def _given(values: Mapping[str, Any], settings: type[EngineConfig | Sampling]) -> dict[str, Any]:
    return {field.name: values[field.name] for field in fields(settings) if values.get(field.name) is not None}
