"""Turns a model file and settings into a decoder on pinned workers."""

import os
from dataclasses import replace

import psutil

from pyllama.engine.config import EngineConfig
from pyllama.engine.pages import KvShape
from pyllama.modelfile import ModelFile
from pyllama.models import ModelSpec
from pyllama.models.loader import OnLoad, check_types, load_weights
from pyllama.native.decoder import Decoder, measure
from pyllama.native.limits import Limits
from pyllama.native.model import Model
from pyllama.native.runtime import PAGE_TOKENS, Isa, Pool


class Runner:
    def __init__(self, file: ModelFile, spec: ModelSpec, config: EngineConfig, on_load: OnLoad | None = None) -> None:
        isa = Isa()
        check_types(file, isa)
        cpus = sorted(os.sched_getaffinity(0))
        threads = min(config.threads or psutil.cpu_count(logical=False) or len(cpus), len(cpus))
        batch_threads = min(config.threads_batch or threads, len(cpus))
        seats = [
            (cpu, 0, 0, (seat < threads) | (seat < batch_threads) << 1)
            for seat, cpu in enumerate(cpus[: max(threads, batch_threads)])
        ]
        model = Model(spec, isa, [1])
        limits = Limits(
            tokens=max(config.step_tokens, config.parallel),
            sequences=config.parallel,
            context=config.context or spec.trained_context,
            key_type=config.cache_type_k,
            value_type=config.cache_type_v,
            pages=(0, 0),
        )
        self.kv = KvShape(
            page_tokens=PAGE_TOKENS,
            page_bytes=measure(model, limits)[2],
            window=model.window,
            context=limits.context,
            parallel=config.parallel,
            step_tokens=limits.tokens,
            cache_bytes=config.cache_ram << 20
            if config.cache_ram is not None and config.cache_ram >= 0
            else min(8 << 30, psutil.virtual_memory().available // 4),
        )
        self.pool = Pool(seats, [-1], True)
        model.allocate(self.pool)
        load_weights(model, on_load)
        self.decoder = Decoder(model, replace(limits, pages=self.kv.capacity))

    def take_seat(self) -> None:
        """Pin the calling thread, which from now on makes the steps and works in them."""
        self.pool.take_seat()
