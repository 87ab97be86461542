"""The flags of `pyllama bench`, and the models, settings and tests that their lists come to."""

import itertools
import math
import os
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

from pyllama.cli.flags.engine import HUB, ModelSource, cpu_mask, engine, engine_config, source
from pyllama.cli.flags.measuring import MEASURED_ENGINE, bench_command
from pyllama.cli.flags.overrides import OVERRIDES
from pyllama.cli.flags.readers import boolean, choice, comma_list, integer, integer_list, number
from pyllama.cli.flags.table import Flag, Flags, fields_of
from pyllama.cli.process.logs import LOG
from pyllama.cli.terminal.bench_report import FORMATS
from pyllama.engine.config import MAX_BATCH, EngineConfig
from pyllama.errors import ConfigError
from pyllama.native.limits import KV_TYPES

MAX_TOKENS = 2**24
MAX_SETTINGS = 1000  # combinations of the engine's lists


@dataclass(frozen=True)
class Test:
    prompt: int
    reply: int
    depth: int


@dataclass(frozen=True, kw_only=True)
class Benchmark:
    models: Sequence[str] = ()
    repositories: Sequence[str] = ()
    prompts: Sequence[int] = (512,)
    replies: Sequence[int] = ()
    turns: Sequence[tuple[int, int]] = ()  # a prompt and a reply, timed together
    later_replies: Sequence[tuple[int, int]] = ()  # the same with only the reply timed
    depths: Sequence[int] = (0,)
    repetitions: int | None = None
    delay: float = 0.0
    sweep: bool = False
    context: int = 8192
    threads: Sequence[int] = ()
    threads_batch: Sequence[int] = ()
    thread_pairs: Sequence[tuple[int, int]] = ()
    masks: Sequence[frozenset[int]] = ()
    mapping: Sequence[bool] = ()
    batch: Sequence[int] = (EngineConfig.batch,)
    ubatch: Sequence[int] = (EngineConfig.ubatch,)
    cache_type_k: Sequence[str] = (EngineConfig.cache_type_k,)
    cache_type_v: Sequence[str] = (EngineConfig.cache_type_v,)
    output: str = "md"
    error_output: str | None = None
    profile: bool = False

    def sources(self, base: ModelSource) -> list[ModelSource]:
        local = [
            replace(base, model=model, hf_file=None if self.repositories else base.hf_file) for model in self.models
        ]
        return local + [replace(base, hf_repo=repository) for repository in self.repositories] or [base]

    def configs(self, base: EngineConfig) -> list[EngineConfig]:
        """What places the weights changes least often."""
        mapping = [None if mapped else False for mapped in self.mapping] or [base.mmap]
        cpus: list[Collection[int] | None] = [mask.union(base.cpus or ()) or None for mask in self.masks]
        threads = [(count, batch) for count in _or_none(self.threads) for batch in _or_none(self.threads_batch)]
        if self.thread_pairs:
            threads = [*filter(any, threads), *self.thread_pairs]
        lists: list[Sequence[Any]] = [mapping, cpus or [base.cpus], threads, self.batch, self.ubatch]
        lists += [self.cache_type_k, self.cache_type_v]
        if (count := math.prod(map(len, lists))) > MAX_SETTINGS:
            raise ConfigError(f"the lists make {count} settings of the engine, and at most {MAX_SETTINGS} are measured")
        return [
            replace(base, parallel=1, mmap=mmap, cpus=allowed, threads=generating, threads_batch=reading,
                    batch=batch, ubatch=ubatch, cache_type_k=keys, cache_type_v=values)
            for mmap, allowed, (generating, reading), batch, ubatch, keys, values in itertools.product(*lists)
        ]  # fmt: skip

    def tests(self, step_tokens: int) -> list[Test]:
        if self.sweep:
            return self._sweep(step_tokens)
        tests = [Test(count, 0, 0) for count in self.prompts] + [Test(0, count, 0) for count in self.replies or [128]]
        tests += [Test(prompt, reply, 0) for prompt, reply in self.turns]
        tests += [Test(0, reply, prompt) for prompt, reply in self.later_replies]
        tests = [test for test in tests if test.prompt or test.reply]
        if not tests:
            raise ConfigError("-p and -n are both 0, which leaves nothing to measure")
        return [replace(test, depth=depth + test.depth) for depth in self.depths for test in tests]

    def _sweep(self, size: int) -> list[Test]:
        replies = self.replies or [max(1, size // 4)]
        if len(replies) > 1 or not replies[0] or self.turns or self.later_replies:
            raise ConfigError("a sweep takes one -n, of at least 1, and no -pg or -gp")
        depths = range(0, self.context, size)
        return [test for depth in depths for test in (Test(0, replies[0], depth), Test(size, 0, depth))]


def _or_none(counts: Sequence[int]) -> Sequence[int | None]:
    return counts or [None]


def _paths(text: str) -> tuple[str, ...]:
    """A comma separates two, unless it is part of a file's name."""
    return (text,) if os.path.exists(os.path.expanduser(text)) else tuple(text.split(","))


def _pair(low: int) -> Callable[[str], tuple[tuple[int, ...]]]:
    def read(text: str) -> tuple[tuple[int, ...]]:
        if text.count(",") != 1:
            raise ValueError("two numbers with a comma between them")
        return (comma_list(integer(low, MAX_TOKENS))(text),)

    return read


def _list(usage: str, sets: object, meaning: str, read: Callable[[str], object]) -> Flag:
    return Flag(usage, sets, meaning, read, collects=True, stores=(True,))


_bench = fields_of(Benchmark)
_COUNTS, _KV_TYPES = integer_list(0, MAX_TOKENS), comma_list(choice(*KV_TYPES))
_LISTED = {"-c", "-t", "-tb", "-C", "--mmap", "-b", "-ub", "-ctk", "-ctv", "--warmup", "--no-warmup"}

# fmt: off
COMMAND = bench_command(
    "pyllama bench",
    "Measures tokens a second for prompts (pp) and generation (tg), with llama-bench's flags. Lists run in every "
    "combination. Write one as -p 8,512, as -p 8 -p 512, or as a range: 1-4, 0-96+32 or 1-64*2.",
    {
        "Model": [
            _list("-m --model PATH", _bench.models, "GGUF files, first shards, or folders of safetensors", _paths),
            _list("-hf -hfr --hf-repo REPO[:QUANT]", _bench.repositories, "Hugging Face repositories", comma_list(str)),
            Flag("-hff --hf-file FILE", source.hf_file, "the file to take from them"),
            *HUB,
        ],
        "Tests": [
            _list("-p --n-prompt N", _bench.prompts, "tokens of a prompt; 0: no such test", _COUNTS),
            _list("-n --n-gen N", _bench.replies, "tokens to generate (default: 128; in a sweep -ub / 4)", _COUNTS),
            _list("-pg PP,TG", _bench.turns, "a prompt and a reply, timed together", _pair(0)),
            _list("-gp PP,TG", _bench.later_replies, "a reply after a prompt that is not timed", _pair(0)),
            _list("-d --n-depth N", _bench.depths, "tokens of context before the test", _COUNTS),
            Flag("-r --repetitions -nrep --n-repetitions N", _bench.repetitions,
                 "timed runs of each test (default: 5; 1 in a sweep)", integer(1)),
            Flag("--delay SECONDS", _bench.delay, "a pause before each test", number(0, 3600)),
            Flag("-w --warmup -wb --warmup-batch [0|1]", engine.warmup,
                 "an untimed run first, as is the default", boolean),
            Flag("--no-warmup", engine.warmup, "the same as -w 0", stores=False),
            Flag("--sweep", _bench.sweep,
                 "as llama-sweep-bench: -ub prompt tokens and -n generated at each depth below -c"),
            Flag("-c --ctx-size N", _bench.context, "where a sweep ends", integer(1, MAX_TOKENS)),
        ],
        "Engine, as lists": [
            _list("-t --threads N", _bench.threads, "threads (default: one a core)", integer_list(1)),
            _list("-tb --threads-batch N", _bench.threads_batch,
                  "threads for prompts (default: as -t)", integer_list(1)),
            _list("-tgb --threads-gen-batch T,TB", _bench.thread_pairs, "one -t with one -tb", _pair(1)),
            _list("-C --cpu-mask HEX", _bench.masks, "the CPUs that threads may take; 0x0: any", comma_list(cpu_mask)),
            _list("-mmp --mmap [0|1]", _bench.mapping,
                  "1 leaves routed experts in their files if they do not fit, as is the default", comma_list(boolean)),
            _list("-b --batch-size N", _bench.batch, "an upper bound on -ub", integer_list(1)),
            _list("-ub --ubatch-size N", _bench.ubatch, "tokens a step", integer_list(1, MAX_BATCH)),
            _list("-ctk --cache-type-k TYPE", _bench.cache_type_k, f"for keys: {', '.join(KV_TYPES)}", _KV_TYPES),
            _list("-ctv --cache-type-v TYPE", _bench.cache_type_v, "the same for values", _KV_TYPES),
        ],
        "Engine": [flag for flag in MEASURED_ENGINE if flag.spellings[0] not in _LISTED],
        "Overrides": OVERRIDES,
        "Report": [
            Flag("-o --output --output-format FORMAT", _bench.output, ", ".join(FORMATS), choice(*FORMATS)),
            Flag("-oe --output-err FORMAT", _bench.error_output,
                 "a second report, on stderr at the end", choice(*FORMATS, "none")),
            Flag("--profile", _bench.profile, "show each phase's time against the machine's measured limits"),
        ],
        "General": LOG,
    },
)
# fmt: on


def benchmark(flags: Flags) -> tuple[Benchmark, list[ModelSource], list[EngineConfig]]:
    for field in {use.flag.field for use in flags.given if use.flag.collects and use.flag.field.owner is Benchmark}:
        flags = flags.with_value(field, tuple(itertools.chain(*flags.values[field])))  # each use gave a list
    bench = flags.settings(Benchmark)
    if bench.profile and "csv" in (bench.output, bench.error_output):
        raise ConfigError("CSV has no room for --profile; use -o md, json or jsonl")
    return bench, bench.sources(flags.settings(ModelSource)), bench.configs(engine_config(flags))
