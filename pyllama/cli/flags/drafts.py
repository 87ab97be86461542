"""The flags for speculation, as llama-server and ik_llama.cpp spell them."""

import logging
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from pyllama.cli.flags.readers import integer, number
from pyllama.cli.flags.table import Flag, Flags, fields_of
from pyllama.engine.config import EngineConfig

logger = logging.getLogger(__name__)

_HEAD_TYPES = {"draft-mtp", "mtp"}
_FREE_TYPES = re.compile(r"none|suffix|ngram.*")
# ik_llama.cpp's options after a type, and the settings that they stand for.
_OPTIONS = {
    "n_max": ("draft_max", integer(0)),
    "n_min": ("draft_min", integer(0)),
    "p_min": ("draft_p_min", number(0, 1)),
    "heads": ("draft_heads", lambda text: integer(0)(text) or None),  # 0: all
}


class _Types(NamedTuple):
    names: list[str]
    settings: dict[str, Any]


@dataclass(frozen=True)
class _DraftParts:
    types: tuple[_Types, ...] = ()


def _types(text: str) -> _Types:
    """`draft-mtp,ngram-mod`, or `mtp:n_max=1,p_min=0.0`. Options count only for heads; the others tune themselves."""
    listed, _, options = text.lower().partition(":")
    names, settings = [name.strip() for name in listed.split(",")], {}
    for option in options.split(",") if _HEAD_TYPES.intersection(names) else ():
        name, _, value = option.partition("=")
        if known := _OPTIONS.get(name.strip()):
            try:
                settings[known[0]] = known[1](value)
            except ValueError as error:
                raise ValueError(f"{error} after {name.strip()}=") from None
    return _Types(names, settings)


def _most(text: str) -> int | None:
    count = integer(-1)(text)
    return None if count < 0 else count


_engine, _parts = fields_of(EngineConfig), fields_of(_DraftParts)

# fmt: off
DRAFTS = [
    Flag("--no-speculate", _engine.speculate, "check no drafts of the next tokens; results are the same", stores=False),
    Flag("--spec-type TYPES", _parts.types,
         "draft-mtp or mtp[:n_max=N,n_min=N,p_min=X,heads=N]: use MTP heads too, as is the default; "
         "ngram-*: draft only from the context and the grammar; none: as --no-speculate", _types, collects=True),
    Flag("-md --model-draft --spec-draft-model FILE", _engine.draft_model, "a file with the model's MTP heads"),
    Flag("-mtp --multi-token-prediction", _engine.draft_heads, "use MTP heads, as is the default", stores=None),
    Flag("-no-mtp --no-multi-token-prediction", _engine.draft_heads, "leave them unloaded", stores=0),
    Flag("--spec-draft-n-max --draft --draft-n --draft-max N", _engine.draft_max,
         "the most drafts that a step checks for one reply (default: 11, and from heads 3)", _most),
    Flag("--spec-draft-n-min N", _engine.draft_min,
         "if it equals the most, check that many whatever they cost; else the count follows their cost", integer(0)),
    Flag("--spec-draft-p-min --draft-p-min X", _engine.draft_p_min,
         "heads stop at a token to which they give less probability", number(0, 1)),
]
# fmt: on


def with_drafts(config: EngineConfig, flags: Flags) -> EngineConfig:
    """With all the fields that flags set. One of its own wins over an option of --spec-type."""
    config = flags.over(_with_types(config, flags))
    if config.draft_model is not None and not Path(config.draft_model).expanduser().is_file():
        name = [use.name for use in flags.given if use.flag.sets is _engine.draft_model][-1]
        logger.warning("ignoring %s, since there is no file %r", name, config.draft_model)
        return replace(config, draft_model=None)
    return config


def _with_types(config: EngineConfig, flags: Flags) -> EngineConfig:
    given = flags.settings(_DraftParts).types
    names = {name for types in given for name in types.names}
    unknown = sorted(name for name in names - _HEAD_TYPES if not _FREE_TYPES.fullmatch(name))
    if unknown:
        logger.warning("ignoring --spec-type %r: pyllama drafts from MTP heads and from the context", ",".join(unknown))
    if names == {"none"}:
        return replace(config, speculate=False)
    if names and not unknown and not names & _HEAD_TYPES:
        return replace(config, draft_heads=0)
    return replace(config, **{name: value for types in given for name, value in types.settings.items()})
