"""Turns a model file and settings into a decoder on pinned workers."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from pyllama.engine.config import EngineConfig
from pyllama.engine.startup import summary
from pyllama.engine.startup.mapped_files import MappedFiles
from pyllama.engine.startup.plan import Plan, make_plan
from pyllama.engine.team.tuner import TeamTuner
from pyllama.errors import ConfigError
from pyllama.hardware.memory import format_size, whole_pages
from pyllama.hardware.page_location import Span, locate, lock
from pyllama.hardware.pretend import PRETENDED, as_pretended
from pyllama.hardware.topology import Topology, read_topology
from pyllama.hardware.workers import caller_pinned, refusals, start_pool
from pyllama.modelfile import ModelFile
from pyllama.models import ModelSpec
from pyllama.models.loader import OnLoad, check_types, load_weights
from pyllama.native.decoder import Decoder
from pyllama.native.limits import DECODE, PREFILL
from pyllama.native.runtime import Isa, Pool

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class NodePlacement:
    id: int
    threads: int
    threads_batch: int
    weight_bytes: int
    local: float | None  # the share of those bytes that is on this node; None if the kernel does not say
    huge: float | None  # the share that is in huge pages

    def __str__(self) -> str:
        shares = {"on this node": self.local, "in huge pages": self.huge}
        known = "".join(f", {share:.1%} {where}" for where, share in shares.items() if share is not None)
        return f"{self.threads}/{self.threads_batch} threads, {format_size(self.weight_bytes)} of weights{known}"


@dataclass(frozen=True)
class Placement:
    """Where the workers and the weights really are after loading, whatever was asked for."""

    kernels: str
    threads: int
    threads_batch: int
    pinned: bool
    file_backed_bytes: int
    nodes: tuple[NodePlacement, ...]


class LoadedModel:
    def __init__(
        self,
        file: ModelFile,
        spec: ModelSpec,
        config: EngineConfig,
        on_load: OnLoad | None = None,
        topology: Topology | None = None,
    ) -> None:
        isa, topology = Isa(), topology or as_pretended(read_topology())
        logger.info("build: %s", summary.build(isa))
        logger.info("system: %s", summary.system(topology))
        if topology.pretended:
            logger.warning("%s", PRETENDED)
        logger.info("model: %s", summary.model(file, spec))
        check_types(file, isa)
        plan = make_plan(spec, config, topology, isa)
        if plan.memory.refusal:
            raise ConfigError(plan.memory.refusal)
        for warning in spec.warnings + plan.warnings:
            logger.warning("%s", warning)
        if plan.spec.draft_heads:
            logger.info("drafts: %s", summary.draft_heads(plan.spec))
        logger.info("threads: %s", summary.threads(plan.threads))
        logger.info("memory: %s", summary.memory(plan))
        logger.info("KV: %s", summary.kv(plan, spec, config.context is None))

        self.kv = plan.kv
        self.draft_heads = plan.spec.draft_heads
        self.mapped_files = MappedFiles({plan.model.matrices[index].tensor.path for index in plan.model.file_backed})
        self.pool = start_pool(plan.threads, plan.memory.bound)
        try:
            self.decoder = self._load(plan, config, on_load)
        except MemoryError:
            raise ConfigError(
                f"the kernel refused to reserve {format_size(plan.memory.needed)} and room for the prompt cache; "
                "raise `ulimit -v`, set vm.overcommit_memory to 0, or lower -c and --cache-ram"
            ) from None
        if refused := refusals(self.pool):
            logger.warning("%s", refused)
        # Without -t, the engine looks for the fastest team among the planned workers.
        self.tuner = TeamTuner(self.pool, plan.threads) if config.threads is None else None
        self.placement = _find_placement(plan, self.pool)
        for node in self.placement.nodes:
            logger.info("node %d: %s", node.id, node)

    def pin_caller(self) -> None:
        """Pin the calling thread, which from now on makes the steps and works in them."""
        self.pool.pin_caller()

    def _load(self, plan: Plan, config: EngineConfig, on_load: OnLoad | None) -> Decoder:
        plan.model.allocate(self.pool)
        with caller_pinned(self.pool):
            mapped = load_weights(
                plan.model,
                on_load,
                check=config.check_tensors,
                warm=config.warmup and plan.memory.experts_fit,
                drop_cache=not plan.memory.files_fit,
            )
        if config.mlock:
            _lock_weights(plan, mapped)
        return Decoder(plan.model, plan.limits)


def _lock_weights(plan: Plan, mapped: Sequence[Span]) -> None:
    spans = [(block.address, whole_pages(block.size)) for block in plan.model.memory]
    if plan.memory.experts_fit:
        spans += mapped
    else:
        logger.warning("--mlock leaves out the routed experts, which do not fit in memory")
    if failure := lock(spans):
        logger.warning("%s", failure)


def _find_placement(plan: Plan, pool: Pool) -> Placement:
    blocks = plan.model.memory
    decode = plan.threads.counts(DECODE)
    prefill = plan.threads.counts(PREFILL)
    found = locate([(block.address, block.size) for block in blocks])
    nodes = []
    for node, threads, threads_batch, block, pages in zip(
        plan.threads.nodes, decode, prefill, blocks, found, strict=True
    ):
        local = pages.on_node.get(node, 0.0) if pages.on_node and not plan.threads.pretended else None
        nodes.append(NodePlacement(node, threads, threads_batch, block.size, local, pages.huge))
    return Placement(
        kernels=plan.model.isa.name,
        threads=sum(decode),
        threads_batch=sum(prefill),
        pinned=not (pool.pin_error or plan.threads.pretended),
        file_backed_bytes=plan.memory.file_backed_bytes,
        nodes=tuple(nodes),
    )
