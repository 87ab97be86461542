"""`pyllama bench`, by llama-bench's method: random tokens, no sampling, no cache hits and no speculation."""

import itertools
import statistics
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from dataclasses import replace

import numpy as np

from pyllama.cli.flags.bench import COMMAND, Benchmark, Test, benchmark
from pyllama.cli.process.logs import parse_and_log
from pyllama.cli.terminal import bench_report
from pyllama.cli.terminal.bench_report import Row
from pyllama.engine.config import EngineConfig
from pyllama.engine.single_sequence import SingleSequence
from pyllama.engine.startup import summary
from pyllama.engine.startup.loaded_model import LoadedModel
from pyllama.engine.startup.shared_weights import SharedWeights
from pyllama.hardware.threads import ThreadPlan
from pyllama.modelfile import ModelFile, open_model
from pyllama.models import describe
from pyllama.native.limits import DECODE, PREFILL
from pyllama.native.runtime import Isa
from pyllama.version import __version__


def main(argv: list[str]) -> int:
    bench, sources, configs = benchmark(parse_and_log(COMMAND, argv))
    runs = [(config, bench.tests(config.step_tokens)) for config in configs]
    files = [configs[0].overrides.apply(open_model(source.path(configs[0]))) for source in sources]
    for file in files:
        describe(file)  # so that a fault of the last shows before the first has been measured
    columns = bench_report.setting_columns(
        [file.path for file in files], masks=len(bench.masks) > 1, mapping=len(bench.mapping) > 1
    )
    if bench.sweep and len(files) * len(runs) == 1:
        columns = []  # nothing to tell apart
    rows, again = itertools.tee(row for file in files for row in measure(file, runs, bench))
    bench_report.print_report(rows, bench.output, columns, bench.sweep)
    if bench.error_output in bench_report.FORMATS:
        with redirect_stdout(sys.stderr):
            bench_report.print_report(again, bench.error_output, columns, bench.sweep)
    return 0


def measure(file: ModelFile, runs: Sequence[tuple[EngineConfig, list[Test]]], bench: Benchmark) -> Iterator[Row]:
    configs = [
        replace(config, context=max(test.depth + test.prompt + test.reply for test in tests)) for config, tests in runs
    ]
    weights = SharedWeights(file, configs)
    for index, (config, tests) in enumerate(runs):
        settings = _settings(file, config, weights.threads(index))
        for result in _results(weights.use(index), tests, bench, config.warmup):
            yield settings | result


def _results(loaded: LoadedModel, tests: list[Test], bench: Benchmark, warm_up: bool) -> Iterator[Row]:
    loaded.decoder.timed = bool(bench.profile)
    sequence = SingleSequence(loaded)
    rng = np.random.default_rng(0)

    def random_tokens(count: int) -> list[int]:
        return list(map(int, rng.integers(0, loaded.decoder.model.vocabulary, count)))

    def timed(depth: int, prompt: int, reply: int) -> int:
        sequence.rewind(depth)
        steps = [random_tokens(prompt), *([token] for token in random_tokens(reply))]
        start = time.perf_counter_ns()
        for tokens in filter(None, steps):
            sequence.compute(tokens)
        return time.perf_counter_ns() - start

    for index, test in enumerate(tests):
        sequence.rewind(min(sequence.length, test.depth))
        sequence.compute(random_tokens(test.depth - sequence.length), 0)
        time.sleep(bench.delay)
        if warm_up and (index < 2 or not bench.sweep):
            timed(test.depth, test.prompt, min(test.reply, 1))
        before = loaded.decoder.tallies()
        repetitions = bench.repetitions or (1 if bench.sweep else 5)
        samples = [timed(test.depth, test.prompt, test.reply) for _ in range(repetitions)]
        result = _figures(test, samples)
        if bench.profile:
            team = PREFILL if test.prompt > 1 else DECODE
            result["profile"] = bench_report.profile(
                loaded, team, loaded.decoder.tallies() - before, sum(samples), len(samples)
            )
        yield result


def _settings(file: ModelFile, config: EngineConfig, threads: ThreadPlan) -> Row:
    """With llama-bench's names, here and in the figures."""
    return {
        "build_commit": __version__,
        "backends": f"CPU {Isa().name}",
        "model_filename": str(file.path),
        "model_type": file.metadata["general.architecture"],
        "model_quant": summary.quantization(file),
        "model_size": file.size,
        "model_n_params": file.parameters,
        "n_batch": config.batch,
        "n_ubatch": config.ubatch,
        "n_threads": len(threads.teams[DECODE]),
        "n_threads_batch": len(threads.teams[PREFILL]),
        "cpu_mask": hex(sum(1 << cpu for cpu in config.cpus or ())),
        "type_k": config.cache_type_k,
        "type_v": config.cache_type_v,
        "use_mmap": config.mmap is not False,
    }


def _figures(test: Test, samples: list[int]) -> Row:
    rates = [(test.prompt + test.reply) * 1e9 / sample for sample in samples]
    return {
        "n_prompt": test.prompt,
        "n_gen": test.reply,
        "n_depth": test.depth,
        "avg_ns": round(statistics.mean(samples)),
        "stddev_ns": round(statistics.stdev(samples)) if len(samples) > 1 else 0,
        "avg_ts": statistics.mean(rates),
        "stddev_ts": statistics.stdev(rates) if len(rates) > 1 else 0.0,
        "samples_ns": samples,
        "samples_ts": rates,
    }
