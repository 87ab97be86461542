"""Measures what the drafts of a model's MTP heads cost, and projects their gain at some rates of acceptance.

    python -m tools.bench_drafts step35-mtp.gguf [--rates 0.85,0.65] [--depth 512]

A slice's heads are random, so their drafts are always wrong. A step takes as long with wrong drafts as with right ones.
The last row is the engine's own policy with these useless heads. All settings share one loaded model, and take turns.
"""

import argparse
import copy
import queue
import time
from dataclasses import replace
from pathlib import Path
from statistics import median

import numpy as np

from pyllama.engine.config import EngineConfig
from pyllama.engine.generation import Generation
from pyllama.engine.loop import Loop
from pyllama.engine.request import Event, Request
from pyllama.engine.sampling.settings import Sampling
from pyllama.engine.startup.draft_heads import with_heads_in_use
from pyllama.engine.startup.loaded_model import LoadedModel
from pyllama.engine.startup.model_info import ModelInfo
from pyllama.engine.startup.plan import make_plan
from pyllama.hardware.topology import read_topology
from pyllama.native.decoder import Decoder
from pyllama.native.runtime import Isa

WARM_UP_STEPS = 4  # in which the heads catch up with the prompt


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--counts", type=int, nargs="*", default=[1, 2, 3], help="of drafts in a step")
    parser.add_argument("--rates", default="0.85,0.65", help="the chance that a draft is right if those before are")
    parser.add_argument("--depth", type=int, default=512, help="tokens of the prompt")
    parser.add_argument("-n", type=int, default=8, help="steps in one turn")
    parser.add_argument("-t", type=int, default=2, help="threads")
    parser.add_argument("--rounds", type=int, default=40)
    args = parser.parse_args()

    info = ModelInfo(args.model)
    context = args.depth + (1 + max([3, *args.counts])) * (args.n * args.rounds + WARM_UP_STEPS) + 64
    config = EngineConfig(
        read_ahead=False,
        context=context,
        parallel=1,
        cache_ram=0,
        threads=args.t,
        cache_type_k="q8_0",
        cache_type_v="q8_0",
    )
    spec = with_heads_in_use(info.file, info.spec, config)
    if not spec.draft_heads:
        parser.error(f"{args.model} has no MTP heads")
    model = LoadedModel(info.file, spec, config)
    limits = make_plan(spec, config, read_topology(), Isa()).limits
    model.pin_caller()
    settings = [
        replace(config, speculate=False),
        *(replace(config, draft_min=n, draft_max=n) for n in args.counts),
        config,
    ]
    loops = []
    for index, each in enumerate(settings):
        own = copy.copy(model)  # the same weights, with KV pages of its own
        own.decoder = Decoder(model.decoder.model, limits)
        loops.append(loop := Loop(own, each))
        prompt = np.random.default_rng(0).integers(3, spec.vocabulary, args.depth).tolist()
        sampling = Sampling(seed=index, top_k=0, min_p=0, top_p=1, ignore_eos=True)  # so that no text repeats
        events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        task = Generation(Request(prompt=prompt, sampling=sampling), events.put, info.tokenizer, model.kv)
        loop.submit(task)
        while task.generated < WARM_UP_STEPS:
            loop.run_once()

    def seconds(loop: Loop) -> float:
        started = time.perf_counter()
        for _ in range(args.n):
            loop.run_once()
        return float(time.perf_counter() - started) / int(args.n)

    plain, *fixed, default = np.array([[seconds(loop) for loop in loops] for _ in range(args.rounds)]).T
    rates = [float(rate) for rate in args.rates.split(",")]
    print(f"A plain step takes {1000 * median(plain):.1f} ms.\n")
    print("| Drafts | Cost, in plain steps | Quartiles |", *(f"Projected gain at {rate:.0%} |" for rate in rates))
    print("|--:|--:|--:|" + "--:|" * len(rates))
    for count, times in zip(args.counts, fixed, strict=True):
        low, cost, high = np.percentile(times / plain, [25, 50, 75])
        gains = (sum(rate**right for right in range(count + 1)) / cost for rate in rates)
        print(f"| {count} | {cost:.2f} | {low:.2f}–{high:.2f} |", *(f"{gain:.2f} |" for gain in gains))
    totals = loops[-1].status().totals
    print(
        f"\nBy default, {totals.steps} steps checked {totals.drafted_tokens} drafts, {totals.accepted_tokens} of them "
        f"right, at {plain.sum() / default.sum():.3f} times the speed of plain steps."
    )


if __name__ == "__main__":
    main()
