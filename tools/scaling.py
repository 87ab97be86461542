"""Projects how fast a full-size model would run on a machine with more cores than this one.

    python -m tools.scaling [--model Step-3.5-Flash] [--machines 1x28,2x128] [--tokens 1,16,512] [--depth 60000]

The real step is rehearsed: every worker plans its share as it would on that machine, and counts its work without
doing it. A phase takes as long as its busiest worker, or as the memory needs for all of its bytes, plus its barriers.
The counts are exact, and the times are projections from the costs below, which flags can change.
"""

import argparse
import ctypes
import dataclasses
import sys
from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from pyllama.modelfile import TensorInfo
from pyllama.models import ModelSpec, describe
from pyllama.native.decoder import PHASES, TALLIES, Decoder, measure
from pyllama.native.limits import PREFILL, Limits
from pyllama.native.model import Model
from pyllama.native.runtime import PAGE_TOKENS, Isa, Pool
from tools.shapes import FLAGSHIPS

L3_GROUP = 8  # cores
PR_SET_THP_DISABLE = 41


@dataclass(frozen=True)
class Machine:
    nodes: int
    workers: int  # in all
    lanes: int = 16  # rows in a panel: 16 with AVX-512, 8 with AVX2

    def __str__(self) -> str:
        return f"{self.nodes}x{self.workers / self.nodes:g}"


@dataclass(frozen=True)
class Costs:
    core_gbs: float = field(default=15, metadata={"help": "GB/s that a core reads; its arithmetic is counted in bytes"})
    node_gbs: float = field(default=400, metadata={"help": "GB/s of one node's memory"})
    remote_gbs: float = field(default=5, metadata={"help": "GB/s at which a core reads what other nodes wrote or hold"})
    barrier_us: float = field(default=3, metadata={"help": "microseconds for a barrier of all workers"})
    python_us: float = field(default=300, metadata={"help": "microseconds between two steps"})


@dataclass(frozen=True)
class Phase:
    """One phase of `repeats` layers that are alike. Work is counted in the time of reading one byte."""

    name: str
    repeats: int
    busiest: float
    mean: float
    bytes: float  # of weights or KV, by all workers
    barriers: int


class Simulator:
    """A model laid out on a machine. Its weights are never written, so they take no memory."""

    def __init__(self, spec: ModelSpec, machine: Machine, tokens: int, context: int) -> None:
        self.machine = machine
        # The last layer stands alone, since it does less for tokens that get no logits.
        kinds = [_outline(layer) for layer in spec.layers[:-1]]
        self.repeats = {kinds.index(kind): count for kind, count in Counter(kinds).items()}
        self.repeats |= {len(kinds): 1, len(spec.layers): 1}

        shares = [len(range(node, machine.workers, machine.nodes)) for node in range(machine.nodes)]
        workers = [(-1, node, core // L3_GROUP, 3) for node, share in enumerate(shares) for core in range(share)]
        model = Model(spec, Isa(), shares, panel_rows=machine.lanes)
        limits = Limits(tokens=tokens, sequences=16, context=context, key_type="q8_0", value_type="q8_0", pages=(1, 1))
        self.kv_by_head = measure(model, limits).kv_by_head
        with _small_pages():
            model.allocate(Pool(workers, [-1] * machine.nodes, False))
            self.decoder = Decoder(model, limits)
        self.table = np.zeros(context // PAGE_TOKENS + 1, np.int32)

    def step(self, tokens: int, depth: int, clients: int = 1) -> list[Phase]:
        """Each client has so many tokens at that depth. Up to 16 all get logits, as drafts do; of more, the last."""
        sequence = ([0] * tokens, depth, tokens if tokens <= 16 else 1, (self.table, self.table))
        phases = []
        for layer, repeats in self.repeats.items():
            before = self.decoder.tallies()
            with _small_pages():
                self.decoder.step([sequence] * clients, PREFILL, rehearsed_layer=layer)
            for name, counts in zip(PHASES, (self.decoder.tallies() - before).transpose(1, 2, 0), strict=True):
                tally: dict[str, NDArray[np.int64]] = dict(zip(TALLIES, counts, strict=True))
                busiest, mean = float(tally["cost"].max()), float(tally["cost"].mean())
                barriers = int(tally["barriers"].max())
                phases.append(Phase(name, repeats, busiest, mean, float(tally["bytes"].sum()), barriers))
        return phases

    def seconds(self, phase: Phase, costs: Costs) -> float:
        """For all its repeats. Row work and the fold read what all nodes wrote; so may attention, if KV is by page."""
        nodes = self.machine.nodes
        reads_everywhere = phase.name in ("rows", "fold") or (phase.name == "attention" and not self.kv_by_head)
        remote_share = (nodes - 1) / nodes if reads_everywhere else 0
        remote_bytes = remote_share * (phase.busiest if phase.name == "rows" else phase.bytes / self.machine.workers)
        core = (phase.busiest - remote_bytes) / costs.core_gbs + remote_bytes / costs.remote_gbs
        memory = phase.bytes / nodes / costs.node_gbs
        return phase.repeats * (max(core, memory) / 1e9 + phase.barriers * costs.barrier_us / 1e6)


def imbalance(phases: list[Phase]) -> float:
    """The critical path's work, over that of an even split."""
    return sum(p.repeats * p.busiest for p in phases) / sum(p.repeats * p.mean for p in phases)


def _outline(part: object) -> Hashable:
    """A layer without its tensors' names and places."""
    if isinstance(part, TensorInfo):
        return part.type, part.shape
    if dataclasses.is_dataclass(part):
        return tuple(_outline(getattr(part, member.name)) for member in dataclasses.fields(part))
    return repr(part)


@contextmanager
def _small_pages() -> Iterator[None]:
    """Each worker touches a few lines of its scratch. With huge pages the kernel would clear a gigabyte for that."""
    prctl = ctypes.CDLL(None).prctl
    prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0)
    try:
        yield
    finally:
        prctl(PR_SET_THP_DISABLE, 0, 0, 0, 0)


def _summary(simulator: Simulator, phases: list[Phase], tokens: int, costs: Costs) -> list[str]:
    machine = simulator.machine
    seconds = sum(simulator.seconds(phase, costs) for phase in phases) + costs.python_us / 1e6
    cores_limit = sum(p.repeats * p.mean for p in phases) / costs.core_gbs
    memory_limit = sum(p.repeats * p.bytes for p in phases) / machine.nodes / costs.node_gbs
    efficiency = max(cores_limit, memory_limit) / 1e9 / seconds
    barriers = sum(p.repeats * p.barriers for p in phases)
    return [
        str(machine),
        str(tokens),
        f"{imbalance(phases):.3f}",
        str(barriers),
        f"{tokens / seconds:.1f}",
        f"{efficiency:.0%}",
    ]


def _print_phases(simulator: Simulator, phases: list[Phase], costs: Costs) -> None:
    for name in PHASES:
        same = [phase for phase in phases if phase.name == name and phase.mean]
        if same:
            milliseconds = 1e3 * sum(simulator.seconds(phase, costs) for phase in same)
            print(f"| | {name} | {imbalance(same):.3f} | | {milliseconds:.2f} ms | |")


def _numbers(text: str) -> list[int]:
    return [int(word) for word in text.split(",")]


def _nodes_and_cores(text: str) -> list[tuple[int, int]]:
    pairs = (machine.lower().split("x") for machine in text.split(","))
    return [(int(nodes), int(cores)) for nodes, cores in pairs]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", choices=FLAGSHIPS, default="Step-3.5-Flash")
    parser.add_argument(
        "--machines", type=_nodes_and_cores, default="1x28,1x96,2x128,8x30", help="nodes x cores on each"
    )
    parser.add_argument("--lanes", type=int, choices=(8, 16), default=16, help="8 for AVX2, 16 for AVX-512")
    parser.add_argument("--tokens", type=_numbers, default="1,4,16,100,512", help="in a step")
    parser.add_argument("--depth", type=int, default=60000)
    parser.add_argument("--phases", action="store_true", help="list each phase too")
    for cost in dataclasses.fields(Costs):
        flag = "--" + cost.name.replace("_", "-")
        parser.add_argument(flag, type=float, default=cost.default, help=f"{cost.metadata['help']} (%(default)s)")
    args = parser.parse_args()
    costs = Costs(**{cost.name: getattr(args, cost.name) for cost in dataclasses.fields(Costs)})
    if min(args.tokens) < 1 or args.depth < 0 or min(map(min, args.machines)) < 1:
        sys.exit("nodes, cores and tokens must be positive, and the depth must not be negative")

    spec = describe(FLAGSHIPS[args.model]().headers())
    print(f"Projections for {args.model} at depth {args.depth} with a q8_0 KV cache, from {costs}\n")
    print("| Machine | Tokens | Busiest over mean | Barriers | Projected tokens/s | Projected efficiency |")
    print("|---|--:|--:|--:|--:|--:|")
    for nodes, cores in args.machines:
        most = max(args.tokens)
        simulator = Simulator(spec, Machine(nodes, nodes * cores, args.lanes), most, args.depth + most)
        for tokens in args.tokens:
            phases = simulator.step(tokens, args.depth)
            print("|", " | ".join(_summary(simulator, phases, tokens, costs)), "|")
            if args.phases:
                _print_phases(simulator, phases, costs)


if __name__ == "__main__":
    main()
