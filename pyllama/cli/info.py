"""`pyllama info`: the machine, and what `pyllama serve` would do on it with the same flags."""

import json
import logging
import shlex
from dataclasses import asdict, dataclass, replace
from typing import Any

from pyllama.cli import serve
from pyllama.cli.flags.engine import ModelSource, engine, engine_config
from pyllama.cli.flags.table import Flag, Flags, Given, fields_of
from pyllama.cli.process.logs import parse_and_log
from pyllama.cli.terminal import info_report
from pyllama.engine.config import EngineConfig
from pyllama.engine.startup import summary
from pyllama.engine.startup.draft_heads import with_heads_in_use
from pyllama.engine.startup.plan import Plan, make_plan, threads_for
from pyllama.errors import ConfigError
from pyllama.hardware import measure
from pyllama.hardware.advice import advise
from pyllama.hardware.cpu import read_processor
from pyllama.hardware.kernel_files import format_ranges
from pyllama.hardware.memory import format_size, usable_memory
from pyllama.hardware.pretend import as_pretended
from pyllama.hardware.threads import ThreadPlan
from pyllama.hardware.topology import Node, Topology, count_cores, read_topology
from pyllama.hardware.usage import machine_usage
from pyllama.hardware.workers import refusals, start_pool
from pyllama.modelfile import ModelFile
from pyllama.models import ModelSpec, describe
from pyllama.models.cost import token_cost
from pyllama.models.loader import check_types
from pyllama.native.limits import DECODE, PREFILL
from pyllama.native.runtime import Isa, supported_isas
from pyllama.version import __version__

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Report:
    json: bool = False
    measure: bool = False


_report = fields_of(_Report)

COMMAND = replace(
    serve.COMMAND,
    name="pyllama info",
    summary="Shows the machine, and with a model the plan that pyllama serve would follow. It takes all of serve's "
    "flags, and reads no weights.",
    groups={
        "Report": [
            Flag("--json", _report.json, "print JSON, with sizes in bytes"),
            Flag("--measure", _report.measure, "measure bandwidth between nodes, the int8 peak and the barrier"),
        ],
        **serve.COMMAND.groups,
    },
)


def main(argv: list[str]) -> int:
    flags = parse_and_log(COMMAND, argv)
    report = make_report(flags, as_pretended(read_topology()))
    print(json.dumps(report, indent=2) if flags.settings(_Report).json else info_report.render(report))
    return 0


def make_report(flags: Flags, topology: Topology) -> dict[str, Any]:
    config, isa, processor = engine_config(flags), Isa(), read_processor()
    threads = threads_for(config, topology)
    report: dict[str, Any] = {
        "version": __version__,
        "cpu": asdict(processor),
        "kernels": isa.name,
        "supported_kernels": supported_isas(),
        **_machine(topology),
        "usage": asdict(machine_usage()),
        "threads": {
            "generation": [cpu.id for cpu in threads.teams[DECODE]],
            "prompts": [cpu.id for cpu in threads.teams[PREFILL]],
            "nodes": threads.nodes,
        },
        "advice": [*threads.warnings, *advise(topology, threads, processor, isa.name)],
        "command": _command(flags, threads),
    }
    spec = None
    if (source := flags.settings(ModelSource)).named:
        file = config.overrides.apply(source.preview())
        spec = describe(file)
        check_types(file, isa)
        plan = make_plan(with_heads_in_use(file, spec, config), config, topology, isa)
        report |= {"model": _model(file, spec), "plan": _plan(plan, spec, config)}
        report["advice"] += spec.warnings + plan.memory.warnings
        report["command"] = None if plan.memory.refusal else _command(flags, threads, plan.kv.context)
    if flags.settings(_Report).measure:
        report["measured"] = measured = _measure(topology, threads, isa)
        if spec:
            read, operations = token_cost(spec)
            report["ceiling"] = {
                "generation_tokens_per_second": measured["read_bytes_per_second"] / read,
                "prompt_tokens_per_second": measured["int8_operations_per_second"] / operations,
            }
    return report


def _machine(topology: Topology) -> dict[str, Any]:
    return {
        "pretended": topology.pretended,
        "nodes": [_node(topology, node) for node in topology.nodes],
        "allowed_cpus": format_ranges(topology.allowed_cpus),
        "allowed_nodes": format_ranges(topology.memory_nodes),
        "memory_policy": f"{topology.policy} {format_ranges(topology.policy_nodes)}".strip(),
        "usable_memory": usable_memory(topology),
        "huge_pages": topology.huge_pages,
        "numa_balancing": topology.numa_balancing,
        "cgroup": asdict(topology.cgroup),
    }


def _node(topology: Topology, node: Node) -> dict[str, Any]:
    cpus = [cpu for cpu in topology.cpus if cpu.node == node.id]
    return {
        "id": node.id,
        "cpus": format_ranges(cpu.id for cpu in cpus),
        "cores": count_cores(cpus),
        "l3_groups": len({cpu.l3 for cpu in cpus}),
        "memory": node.memory,
        "free": node.free,
        "distances": list(node.distances.values()),
    }


def _model(file: ModelFile, spec: ModelSpec) -> dict[str, Any]:
    return {
        "summary": summary.model(file, spec),
        "path": str(file.path),
        "architecture": spec.architecture,
        "parameters": file.parameters,
        "size": file.size,
        "types": summary.types(file),
        "layers": len(spec.layers),
        "window_layers": sum(layer.attention.window > 0 for layer in spec.layers),
        "recurrent_layers": sum(layer.attention.kind == "recurrent" for layer in spec.layers),
        "trained_context": spec.trained_context,
        "read_per_token": token_cost(spec)[0],
    }


def _plan(plan: Plan, spec: ModelSpec, config: EngineConfig) -> dict[str, Any]:
    memory, counts = plan.memory, (plan.threads.counts(DECODE), plan.threads.counts(PREFILL))
    return {
        "summary": {"memory": summary.memory(plan), "kv": summary.kv(plan, spec, config.context is None)},
        "fits": memory.refusal is None,
        "refusal": memory.refusal,
        "context": memory.context,
        "needed": memory.needed,
        "kv": plan.kv.running_bytes,
        "cache": plan.kv.cache_bytes,
        "draft_heads": len(plan.spec.draft_heads),
        "file_backed": memory.file_backed_bytes,
        "bound": memory.bound,
        "nodes": [
            asdict(node) | {"threads": threads, "threads_batch": batch}
            for node, threads, batch in zip(memory.nodes, *counts, strict=True)
        ],
    }


def _measure(topology: Topology, threads: ThreadPlan, isa: Isa) -> dict[str, Any]:
    """With the workers that generation would have; the peak with those for prompts."""
    count = len(threads.nodes)
    room = min(usable_memory(topology) // count, *(topology.memory_nodes[node].free for node in threads.nodes))
    if room < measure.READ_BYTES:
        raise ConfigError(
            f"--measure needs {format_size(measure.READ_BYTES)} on each node, but {format_size(room)} is free; "
            "stop what else runs on the machine"
        )
    pool = start_pool(threads, topology.has_numa)

    def pair(reader: int, source: int) -> float:
        return measure.read_bandwidth(isa, pool, DECODE, [source if n == reader else None for n in range(count)])

    pairs = [[pair(reader, source) for source in range(count)] for reader in range(count)]
    measured = {
        "read_bytes_per_second": measure.read_bandwidth(isa, pool, DECODE) if count > 1 else pairs[0][0],
        "read_bytes_per_second_by_pair": pairs,
        "int8_operations_per_second": measure.int8_peak(isa, pool, PREFILL),
        "barrier_seconds": measure.barrier_seconds(isa, pool, DECODE),
    }
    if refused := refusals(pool):
        logger.warning("%s", refused)
    return measured


def _command(flags: Flags, threads: ThreadPlan, context: int | None = None) -> str:
    """The user's own flags and variables, with the threads and the context that the plan chose.

    It adds no -t, which would keep the server from finding its fastest team.
    """
    decode, prefill = map(len, threads.teams)
    chosen = {engine.threads: f"-t {decode}", engine.threads_batch: f"-tb {prefill}"}
    if engine_config(flags).threads is None:
        del chosen[engine.threads]
    if context is not None:
        chosen[engine.context] = f"-c {context}"
    kept = [use for use in flags.given if use.flag.field.owner is not _Report and use.flag.sets not in chosen]
    model = [] if flags.settings(ModelSource).named else ["-m MODEL.gguf"]
    return " ".join(["pyllama serve", *model, *map(_as_typed, kept), *chosen.values()])


def _as_typed(use: Given) -> str:
    """A report gets pasted into public places, so a shell variable stands for a key."""
    spelling = use.name if use.name.startswith("-") else use.flag.spellings[-1]
    if use.flag.secret and use.flag.value_name != "FILE":
        return f'{spelling} "${use.flag.spellings[-1].lstrip("-").replace("-", "_").upper()}"'
    return shlex.join([spelling, *use.words])
