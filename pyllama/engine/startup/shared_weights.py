"""One model under several settings in turn, with its weights read once."""

import gc
from collections.abc import Sequence
from dataclasses import replace

from pyllama.engine.config import EngineConfig
from pyllama.engine.startup.loaded_model import LoadedModel
from pyllama.engine.startup.plan import Plan, make_plan
from pyllama.errors import ConfigError
from pyllama.hardware.pretend import as_pretended
from pyllama.hardware.threads import ThreadPlan
from pyllama.hardware.topology import read_topology
from pyllama.modelfile import ModelFile
from pyllama.models import describe
from pyllama.native.decoder import Decoder
from pyllama.native.runtime import Isa


class SharedWeights:
    """Threads, batch sizes, context and KV types may differ freely.

    The weights are read again only for settings that place them otherwise: on other nodes, for other CPUs, or in their
    files. Only one placement is in memory at a time.
    """

    def __init__(self, file: ModelFile, configs: Sequence[EngineConfig]) -> None:
        self._file, self._spec, self._configs = file, describe(file), configs
        gc.collect()  # whatever still holds another model's memory
        self._topology = as_pretended(read_topology())  # once, since loading changes what is free
        self._loaded: tuple[LoadedModel, Plan] | None = None
        self._plans = [self._plan(config) for config in configs]
        for plan in self._plans:
            if plan.memory.refusal:
                raise ConfigError(plan.memory.refusal)

    def use(self, index: int) -> LoadedModel:
        """The model under one of the configs. The caller must hold nothing of what this gave before."""
        plan = self._plans[index]
        if self._loaded and not _serves(self._loaded[1], plan):
            self._loaded = None
        gc.collect()  # a prefix cache has cycles, which hold its decoder
        self._loaded = self._loaded or self._load(index)
        model, whole = self._loaded
        workers = {cpu: worker for worker, cpu in enumerate(whole.threads.homes)}
        for team, cpus in enumerate(plan.threads.teams):
            model.pool.set_team(team, [workers[cpu] for cpu in cpus])
        weights = model.decoder.model
        del model.decoder  # and its KV, before the next has any
        model.decoder, model.kv = Decoder(weights, plan.limits), plan.kv
        return model

    def threads(self, index: int) -> ThreadPlan:
        return self._plans[index].threads

    def _plan(self, config: EngineConfig) -> Plan:
        return make_plan(self._spec, config, self._topology, Isa())

    def _load(self, index: int) -> tuple[LoadedModel, Plan]:
        """With workers enough for all the configs on the same nodes, if memory allows."""
        config, own = self._configs[index], self._plans[index]
        teams = [plan.threads.teams for plan in self._plans if plan.threads.nodes == own.threads.nodes]
        threads, threads_batch = (max(map(len, alike)) for alike in zip(*teams, strict=True))
        widest = replace(config, threads=threads, threads_batch=threads_batch)
        plan = self._plan(widest)
        if plan.memory.refusal or not _serves(plan, own):
            widest, plan = config, own
        return LoadedModel(self._file, self._spec, widest, topology=self._topology), plan


def _serves(loaded: Plan, wanted: Plan) -> bool:
    def placement(plan: Plan) -> tuple[object, ...]:
        return plan.threads.nodes, plan.threads.teams[0][0], plan.memory.bound, plan.memory.file_backed_bytes

    return placement(loaded) == placement(wanted) and wanted.threads.homes.items() <= loaded.threads.homes.items()
