"""Measures the server through HTTP, and prints a Markdown table of medians and ranges.

    python -m tools.bench_server MODEL.gguf reply clients regenerate
    python -m tools.bench_server SMALL_MODEL.gguf memory speculation
    python -m tools.bench_server MODEL.gguf disk -p 16384 -n 192

reply        one streamed reply, in turn with `pyllama bench` (so the model is in memory twice)
clients      total tokens a second for 1, 4 and 8 clients
regenerate   time to the first token of a long prompt: new, and sent again
disk         the disk cache: the first token of a long prompt after a restart, and speed with it on and off in turn
memory       the server's resident memory over many mixed requests
speculation  on and off in turn; it needs a model that can follow an instruction

Nothing else should run meanwhile.
"""

import argparse
import json
import os
import random
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cache, partial
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

from pyllama.cli import bench
from pyllama.cli.flags.bench import Benchmark, Test
from pyllama.engine.config import EngineConfig
from pyllama.modelfile import open_model
from tools.server_client import Server, serve

Row = tuple[str, str, Sequence[float]]  # what was measured, its unit, and the samples

CLIENTS = (1, 4, 8)
PASSAGE = (
    "The harbour opens at six, when the first ferry leaves for the islands. Fishing boats come in about an hour later "
    "and unload on the north quay, where buyers from the town are already waiting. By noon the market is over, the "
    "crates are stacked and the quay has been washed down. In the afternoon the harbour belongs to visitors, who hire "
    "small boats or walk out to the lighthouse. The last ferry returns at nine, and the gates close soon afterwards."
)
TASKS = {  # the instruction, the start of the answer, and the temperature
    "repeat a text": (f"Repeat this text exactly.\n\n{PASSAGE}", "The harbour opens", 0),
    "edit a text": (f"Repeat this text, but write port for harbour.\n\n{PASSAGE}", "The port opens", 0),
    "write freely": ("Write a long story about a lighthouse keeper.", "", 0.8),
}


def random_prompt(seed: int, length: int) -> list[int]:
    return random.Random(seed).choices(range(3, 300), k=length)


def reply(args: argparse.Namespace, server: Server) -> Iterator[Row]:
    """Both copies stay loaded: a virtual machine runs slowly for seconds after gigabytes were freed."""
    config = EngineConfig(parallel=1, threads=args.t, cache_type_k=args.kv, cache_type_v=args.kv)
    tests, settings = [Test(0, args.n, 0)] * args.rounds, Benchmark(repetitions=1)
    served, bare = [], []
    for seed, row in enumerate(bench.measure(open_model(args.model), [(config, tests)], settings)):
        bare.append(row["avg_ts"])
        served.append(server.complete(random_prompt(seed, 1), args.n + 1, ignore_eos=True, seed=seed).speed)
    yield f"tg{args.n}, `pyllama bench`", "tokens/s", bare
    yield f"tg{args.n}, streamed through HTTP", "tokens/s", served
    yield "HTTP against `pyllama bench`", "ratio", [a / b for a, b in zip(served, bare, strict=True)]


def clients(args: argparse.Namespace, server: Server) -> Iterator[Row]:
    def ask(seed: int) -> int:
        return len(server.complete(random_prompt(seed, 1), args.n // 2, ignore_eos=True, seed=seed).arrivals)

    totals: dict[int, list[float]] = {count: [] for count in CLIENTS}
    with ThreadPoolExecutor(max(CLIENTS)) as pool:
        for count in CLIENTS * args.rounds:
            started = time.perf_counter()
            totals[count].append(sum(pool.map(ask, range(count))) / (time.perf_counter() - started))
    for count, samples in totals.items():
        yield f"Clients: {count}, with {args.n // 2} tokens each", "tokens/s in all", samples


def regenerate(args: argparse.Namespace, server: Server) -> Iterator[Row]:
    prompt = random_prompt(1000, args.p)
    new, *again = (server.complete(prompt, 8, ignore_eos=True, seed=seed) for seed in range(1 + args.rounds))
    for name, replies in (("new", [new]), ("regenerated", again)):
        computed = max(each.timings["prompt_n"] for each in replies)
        samples = [1000 * each.arrivals[0] for each in replies]
        yield f"First token after {args.p} tokens, {name} ({computed} computed)", "ms", samples


def disk(args: argparse.Namespace) -> Iterator[Row]:
    """The folder is made beside the model. After a restart its files come from the disk, not from the page cache."""
    prompt = random_prompt(1000, args.p)
    off_flags = [*engine_flags(args), "-c", args.p + args.n + 64, "--no-speculate", "--cache-ram", 2048]
    with tempfile.TemporaryDirectory(dir=args.model.parent) as folder:
        on_flags = [*off_flags, "--cache-disk-path", folder]
        with serve(*off_flags) as off, serve(*on_flags) as on:
            computed, written = (server.complete(prompt, 1).arrivals[0] for server in (off, on))
            speeds = []
            for seed in range(args.rounds):  # each reply is new, so its pages are written
                fields = {"ignore_eos": True, "seed": seed, "temperature": 2}
                turns = (off, on) if seed % 2 else (on, off)
                replies = {server: server.complete(prompt, args.n, **fields) for server in turns}
                speeds.append((replies[off].speed, replies[on].speed))
            size = on.metric("pyllama:kv_disk_bytes")
            prompts = []
            for seed in range(args.rounds):
                turns = (off, on) if seed % 2 else (on, off)
                waits = {server: server.complete(random_prompt(seed, 512), 1).arrivals[0] for server in turns}
                prompts.append(waits[off] / waits[on])
        restarts = []
        for _ in range(3):
            _drop_from_page_cache(Path(folder))
            with serve(*on_flags) as on:
                again = on.complete(prompt, min(8, args.n), **fields)
            if again.timings["prompt_n"] != 1 or not replies[off].text.startswith(again.text.rstrip("\ufffd")):
                sys.exit(f"after a restart, {again.timings['prompt_n']} tokens were computed, giving {again.text!r}")
            restarts.append(again.arrivals[0])
    yield f"First token after {args.p} tokens, computed", "s", [computed]
    yield f"The same, while they are written to disk ({size / 2**20:.0f} MiB)", "s", [written]
    yield "The same, from disk after a restart", "s", restarts
    yield "Computed against from disk", "ratio", [computed / seconds for seconds in restarts]
    yield f"tg{args.n} after them, disk cache off", "tokens/s", [off for off, _ in speeds]
    yield "Disk cache on against off", "ratio", [on / off for off, on in speeds]
    yield "pp512, disk cache on against off", "ratio", prompts


def _drop_from_page_cache(folder: Path) -> None:
    os.sync()
    for path in folder.glob("*/*"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def mixed_request(server: Server, seed: int) -> None:
    """Mostly cached, so that a thousand take little time, yet each leaves a new page that another must give way to."""
    rng = random.Random(seed)
    text = f"{PASSAGE[: rng.choice([0, 200, 400])]} {rng.randrange(1000)}"
    chat: dict[str, Any] = {"messages": [{"role": "user", "content": text}], "max_tokens": 2}
    kinds: list[tuple[str, dict[str, Any], int]] = [
        ("/completion", {"prompt": text, "n_predict": 2, "n_probs": 5}, 200),
        ("/completion", {"prompt": text, "n_predict": 2, "json_schema": {"enum": [seed, text]}}, 200),
        ("/completion", {"prompt": text[-3:], "n_predict": 2, "cache_prompt": False}, 200),
        ("/completion", {"prompt": text, "n_predict": 500, "stream": True}, 200),  # the client leaves
        ("/completion", {"prompt": text, "top_p": 7}, 400),
        ("/v1/completions", {"prompt": text, "max_tokens": 1, "n": 2}, 200),
        ("/v1/chat/completions", chat | {"stream": True}, 200),
        ("/v1/messages", chat, 200),
    ]
    path, body, status = rng.choice(kinds)
    with server.post(path, body) as response:
        answer = response.readline() if body.get("n_predict") == 500 else response.read()
    if response.status != status:
        sys.exit(f"{path} answered {response.status}: {answer!r}")


def memory(args: argparse.Namespace) -> Iterator[Row]:
    marks = [args.requests * fifth // 5 for fifth in range(6)]
    with serve(*engine_flags(args), "-c", 2048, "--cache-ram", args.cache_ram) as server, ThreadPoolExecutor(4) as pool:
        for done, goal in pairwise(marks):
            list(pool.map(partial(mixed_request, server), range(done, goal)))
            cached, resident = server.metric("pyllama:kv_cache_bytes"), server.process.memory_info().rss
            yield f"Memory after {goal} mixed requests (cache: {cached / 2**20:.0f} MiB)", "MiB", [resident / 2**20]


def speculation(args: argparse.Namespace, plain: Server) -> Iterator[Row]:
    with serve(*engine_flags(args), "-c", 2048) as guessing:
        for task, (instruction, start, temperature) in TASKS.items():
            with plain.post("/apply-template", {"messages": [{"role": "user", "content": instruction}]}) as response:
                prompt = json.load(response)["prompt"] + start
            speeds = []
            for seed in range(args.rounds):
                fields = {"temperature": temperature, "seed": seed, "ignore_eos": True}
                off, on = (server.complete(prompt, args.n, **fields) for server in (plain, guessing))
                if on.text != off.text:
                    sys.exit(f"speculation changed the reply from {off.text!r} to {on.text!r}")
                speeds.append((off.speed, on.speed))
            print(f"{task}: {start + on.text!r}", file=sys.stderr)  # to see that the model did as it was asked
            yield f"Speculation off: {task}", "tokens/s", [off for off, _ in speeds]
            yield f"Speculation on against off: {task}", "ratio", [on / off for off, on in speeds]


def engine_flags(args: argparse.Namespace) -> list[object]:
    return ["-m", args.model.absolute(), "-t", args.t, "-ctk", args.kv, "-ctv", args.kv]


def main() -> None:
    shared: dict[str, Callable[[argparse.Namespace, Server], Iterator[Row]]] = {
        part.__name__: part for part in (reply, clients, regenerate, speculation)
    }
    alone = {part.__name__: part for part in (disk, memory)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("parts", nargs="+", choices=[*shared, *alone])
    parser.add_argument("-t", type=int, default=2, help="threads")
    parser.add_argument("-n", type=int, default=64, help="tokens of a reply")
    parser.add_argument("-p", type=int, default=4096, help="tokens of the long prompt")
    parser.add_argument("--kv", default="q8_0", help="the type of the KV cache")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--requests", type=int, default=1000, help="for the part on memory")
    parser.add_argument("--cache-ram", type=int, default=32, help="MiB, likewise; it should be full early on")
    args = parser.parse_args()

    print("| Measure | Median | Range | Unit | Samples |\n|---|--:|--:|---|--:|")
    flags = [*engine_flags(args), "-c", max(2048, args.p + 64), "-np", max(CLIENTS), "--no-speculate"]
    with ExitStack() as stack:
        server = cache(lambda: stack.enter_context(serve(*flags)))
        for part in args.parts:
            for name, unit, samples in alone[part](args) if part in alone else shared[part](args, server()):
                span = f"{min(samples):.2f}–{max(samples):.2f}" if len(samples) > 1 else ""
                print(f"| {name} | {median(samples):.2f} | {span} | {unit} | {len(samples)} |", flush=True)


if __name__ == "__main__":
    main()
