"""Everything that is decided about a model before any of its weights is read."""

from dataclasses import dataclass, replace

from pyllama.engine.config import MAX_CONTEXT, EngineConfig
from pyllama.engine.kv.pages import KvShape
from pyllama.hardware.memory import Demand, MemoryPlan, plan_memory
from pyllama.hardware.threads import ThreadPlan, plan_threads
from pyllama.hardware.topology import Topology
from pyllama.models import ModelSpec
from pyllama.native.decoder import STATE_LOG, measure
from pyllama.native.limits import FULL, STATE, WINDOW, Limits
from pyllama.native.model import Model
from pyllama.native.runtime import CHUNK_TOKENS, PAGE_TOKENS, Isa

_MAX_CACHE_PAGES = 1 << 25  # half of what a native pool can number


@dataclass(frozen=True)
class Plan:
    spec: ModelSpec  # what was asked for, but perhaps without its draft heads
    threads: ThreadPlan
    memory: MemoryPlan
    kv: KvShape
    limits: Limits
    model: Model  # with no memory yet

    @property
    def warnings(self) -> tuple[str, ...]:
        return self.threads.warnings + self.memory.warnings


def threads_for(config: EngineConfig, topology: Topology) -> ThreadPlan:
    """`distribute` and `numactl` are what happens anyway: every node that the inherited masks allow."""
    return plan_threads(
        topology,
        threads=config.threads,
        threads_batch=config.threads_batch,
        cpus=config.cpus,
        cpus_batch=config.cpus_batch,
        isolate=config.numa == "isolate",
    )


def make_plan(spec: ModelSpec, config: EngineConfig, topology: Topology, isa: Isa) -> Plan:
    """A model that does not fit gets a plan too, with `memory.refusal` set."""
    plan = _plan(spec, config, topology, isa)
    if spec.draft_heads and any(_shortage(plan)):
        plain = _plan(replace(spec, draft_heads=()), config, topology, isa)
        if _shortage(plain) < _shortage(plan):
            warnings = (*plain.memory.warnings, "the MTP heads are not used, since memory is too short for them")
            return replace(plain, memory=replace(plain.memory, warnings=warnings))
    return plan


def _shortage(plan: Plan) -> tuple[bool, bool]:
    """Whether it is refused, and whether experts stay in their files. Either costs more than drafts gain."""
    return plan.memory.refusal is not None, plan.memory.file_backed_bytes > 0


def _plan(spec: ModelSpec, config: EngineConfig, topology: Topology, isa: Isa) -> Plan:
    threads = threads_for(config, topology)
    resident, mapped = (Model(spec, isa, threads.shares, file_backed) for file_backed in (False, True))
    limits = Limits(
        tokens=max(config.step_tokens, config.parallel),
        sequences=config.parallel,
        context=1,
        key_type=config.cache_type_k,
        value_type=config.cache_type_v,
        pages=(0, 0),
    )
    sizes = measure(resident, limits)
    # A draft head's row at the start of its window reads the hidden state of the position before.
    reaches_back = any(head.layer.attention.window for head in spec.draft_heads)
    kv = KvShape(
        page_tokens=PAGE_TOKENS,
        page_bytes=sizes.page_bytes,
        window=resident.window + reaches_back,
        context=1,
        parallel=config.parallel,
        step_tokens=limits.tokens,
        cache_bytes=0,
        nodes=1 if sizes.kv_by_head else len(threads.nodes),
        chunk_pages=CHUNK_TOKENS // PAGE_TOKENS,
        state_bytes=sizes.state_bytes,
        state_log=STATE_LOG,
    )

    def at_context(tokens: int) -> tuple[int, int]:
        scratch = measure(resident, replace(limits, context=tokens)).shared_scratch
        return replace(kv, context=tokens).running_bytes, scratch

    demand = Demand(
        weights=resident.node_bytes,
        experts=[whole - rest for whole, rest in zip(resident.node_bytes, mapped.node_bytes, strict=True)],
        worker_scratch=sizes.worker_scratch,
        at_context=at_context,
        trained_context=min(spec.trained_context, MAX_CONTEXT),
        cache_mappings=sum(size > 0 for size in kv.unit_bytes),  # any kind of page may fill the cache
    )
    memory = plan_memory(
        topology, threads, demand, context=config.context, mmap=config.mmap, cache_ram=config.cache_ram
    )
    smallest_page = min(kv.charge(FULL), kv.charge(WINDOW if kv.window else STATE if kv.state_bytes else FULL))
    kv = replace(kv, context=memory.context, cache_bytes=min(memory.cache_bytes, _MAX_CACHE_PAGES * smallest_page))
    capacity = kv.capacity
    limits = replace(limits, context=memory.context, pages=(capacity[FULL], capacity[WINDOW]), states=capacity[STATE])
    return Plan(spec, threads, memory, kv, limits, mapped if memory.file_backed_bytes else resident)
