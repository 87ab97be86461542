"""The flags that `bench` and `perplexity` take and have no setting for, so that a command line carries over."""

from collections.abc import Sequence
from dataclasses import replace

from pyllama.cli.flags import foreign
from pyllama.cli.flags.drafts import DRAFTS
from pyllama.cli.flags.engine import ENGINE, engine
from pyllama.cli.flags.http import ROUTES, SERVER
from pyllama.cli.flags.parser import Command
from pyllama.cli.flags.readers import boolean, comma_list
from pyllama.cli.flags.reply import CHAT, REPLIES, SAMPLING
from pyllama.cli.flags.table import Flag, Groups, nothing

_SERVING_SETTINGS = (engine.parallel, engine.cache_disk_path, engine.cache_disk, engine.read_ahead)
_ENGINE_FOR_SERVING = [*DRAFTS, *(flag for flag in ENGINE if flag.sets in _SERVING_SETTINGS)]
MEASURED_ENGINE = [flag for flag in ENGINE if flag not in _ENGINE_FOR_SERVING]

_FOR_SERVING = [*SERVER, *ROUTES, *CHAT, *REPLIES, *SAMPLING, *_ENGINE_FOR_SERVING]
_IGNORED = {
    **foreign.IGNORED,
    "one sequence is computed, and nothing is served, sampled or drafted": [
        Flag(flag.usage, nothing(flag.usage), "", secret=flag.secret) for flag in _FOR_SERVING
    ],
}


def _any_on(text: str) -> bool:
    return any(comma_list(boolean)(text))


def _with_values(groups: Groups) -> dict[str, Sequence[Flag]]:
    """llama-bench writes a switch with a list of 0 and 1, and llama-sweep-bench without."""

    def with_value(flag: Flag) -> Flag:
        return flag if flag.value_name or not flag.stores else replace(flag, usage=f"{flag.usage} [0|1]", read=_any_on)

    return {reason: [with_value(flag) for flag in flags] for reason, flags in groups.items()}


def _without(groups: Groups, own: Groups) -> Groups:
    """Less the spellings to which a command gives a meaning of its own."""
    taken = {spelling for flags in own.values() for flag in flags for spelling in flag.spellings}

    def rest(flag: Flag) -> Flag:
        return replace(flag, usage=" ".join(word for word in flag.usage.split() if word not in taken))

    return {reason: [flag for flag in map(rest, flags) if flag.spellings] for reason, flags in groups.items()}


def bench_command(name: str, summary: str, groups: Groups) -> Command:
    ignored = _without(_IGNORED | foreign.BENCH_IGNORED, {**groups, **foreign.BENCH_REFUSED})
    refused = _without(foreign.REFUSED | foreign.BENCH_REFUSED, groups)
    return Command(name, summary, groups, ignored=_with_values(ignored), refused=_with_values(refused))


def perplexity_command(name: str, summary: str, groups: Groups) -> Command:
    ignored = _without(_IGNORED | foreign.PERPLEXITY_IGNORED, groups)
    return Command(name, summary, groups, ignored=ignored, refused=foreign.REFUSED | foreign.PERPLEXITY_REFUSED)
