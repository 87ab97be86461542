"""A user's changes to a model's keys: llama-server's --override-kv, and its RoPE and YaRN flags.

Both come down to other metadata. So an architecture needs no code for them, and the fingerprint in a slot file covers
them.
"""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from pyllama.errors import ConfigError, ModelError
from pyllama.modelfile import ModelFile
from pyllama.models import rope
from pyllama.models.architectures import architecture_of, describe
from pyllama.models.faults import quote
from pyllama.models.keys import MAX_INTEGER, MAX_SCALE, Keys

logger = logging.getLogger(__name__)

KeyValue = bool | int | float | str

_RANGES = {
    "rope_scale": (1 / MAX_SCALE, MAX_SCALE),
    "rope_freq_base": (rope.MIN_BASE, rope.MAX_BASE),
    "yarn_ext_factor": (0, 1),
    "yarn_attn_factor": (1 / MAX_SCALE, MAX_SCALE),
    "yarn_beta_fast": (1 / MAX_SCALE, MAX_SCALE),
    "yarn_beta_slow": (1 / MAX_SCALE, MAX_SCALE),
}


@dataclass(frozen=True, kw_only=True)
class Overrides:
    """None always means: as the file says."""

    override_kv: Mapping[str, KeyValue] | None = None  # by their full names; the settings below come on top of these
    rope_scaling: str | None = None
    rope_scale: float | None = None  # this and the base leave sliding-window layers alone, as in llama.cpp
    rope_freq_base: float | None = None
    yarn_orig_ctx: int | None = None
    yarn_ext_factor: float | None = None  # the weight of YaRN's ramp. 0 turns YaRN off, and any other value on
    yarn_attn_factor: float | None = None  # multiplies queries and keys, but as in llama.cpp only without YaRN
    yarn_beta_fast: float | None = None
    yarn_beta_slow: float | None = None

    def __post_init__(self) -> None:
        if self.rope_scaling is not None and self.rope_scaling not in rope.SCALINGS:
            raise ConfigError(f"rope_scaling must be {' or '.join(rope.SCALINGS)}, not {self.rope_scaling!r}")
        for name, (low, high) in _RANGES.items():
            value = getattr(self, name)
            if value is not None and not (isinstance(value, int | float) and low <= value <= high):
                raise ConfigError(f"{name} must be a number from {low:g} to {high:g}, not {value!r}")
        context = self.yarn_orig_ctx
        if context is not None and not (isinstance(context, int) and 1 <= context <= MAX_INTEGER):
            raise ConfigError(f"yarn_orig_ctx must be a whole number from 1 to {MAX_INTEGER}, not {context!r}")
        if self.override_kv is not None and not _maps_names_to_values(self.override_kv):
            raise ConfigError("override_kv must map the names of keys to booleans, finite numbers or strings")

    def apply(self, file: ModelFile) -> ModelFile:
        """The same model with the changed keys. Raises ConfigError if it could run without them but not with them."""
        if self == Overrides():
            return file
        try:
            changed = self.applied_to_keys(file)
            describe(changed)
        except ModelError as error:
            describe(file)
            cause = str(error).rpartition("; ")[0]  # without the advice, which is for a faulty file
            raise ConfigError(f"{cause}; correct --override-kv and the RoPE flags") from None
        return changed

    def applied_to_keys(self, file: ModelFile) -> ModelFile:
        """Without checking that the result is a model."""
        given = self.override_kv or {}
        changed = replace(file, metadata={**file.metadata, **given})
        architecture = architecture_of(changed)
        for name in given:
            if name not in file.metadata and name.partition(".")[0] not in (architecture, "general", "tokenizer"):
                logger.warning("the key %s has no effect on a model of the architecture %s", quote(name), architecture)
        rope_keys = self._rope_keys(Keys(changed, architecture))
        named = {f"{architecture}.{name}": value for name, value in rope_keys.items() if value is not None}
        return replace(changed, metadata=changed.metadata | named)

    def _rope_keys(self, keys: Keys) -> dict[str, Any]:
        """Without the architecture's prefix. One that is None stays as it is."""
        if replace(self, override_kv=None) == Overrides():
            return {}
        context = keys.integer("context_length")
        trained = rope.read_scaling(keys, context)
        kind = self.rope_scaling or keys.text(rope.KIND, "linear")
        factor = 1.0 if kind == "none" else self.rope_scale or rope.read_factor(keys)
        yarn = kind == "yarn" if self.yarn_ext_factor is None else self.yarn_ext_factor > 0
        original_context = self.yarn_orig_ctx or trained.original_context
        if yarn and factor != trained.factor:
            context = min(round(original_context * factor), MAX_INTEGER)
        if yarn and self.yarn_attn_factor is not None:
            logger.warning("--yarn-attn-factor has no effect while YaRN is on, as in llama.cpp")
        return {
            "context_length": context,
            rope.TRAINED_CONTEXT: keys.integer("context_length"),
            rope.KIND: "yarn" if yarn else "linear",
            rope.FACTOR: factor,
            rope.TRAINED_FACTOR: trained.factor,
            rope.BASE: self.rope_freq_base,
            rope.TRAINED_BASE: self.rope_freq_base and rope.read_base(keys),
            rope.ORIGINAL_CONTEXT: original_context,
            rope.RAMP_WEIGHT: self.yarn_ext_factor,
            rope.MAGNITUDE: trained.magnitude * (1.0 if yarn else self.yarn_attn_factor or 1.0),
            rope.FAST_TURNS: self.yarn_beta_fast,
            rope.SLOW_TURNS: self.yarn_beta_slow,
        }


def _maps_names_to_values(given: object) -> bool:
    def is_value(value: object) -> bool:
        return math.isfinite(value) if isinstance(value, float) else isinstance(value, int | str)

    return isinstance(given, Mapping) and all(isinstance(name, str) and is_value(given[name]) for name in given)
