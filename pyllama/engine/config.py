"""The settings that are fixed when a model is loaded."""

import os
from collections.abc import Collection
from dataclasses import dataclass, field

from pyllama.errors import ConfigError
from pyllama.models.overrides import Overrides
from pyllama.native.limits import KV_TYPES

NUMA_MODES = ("distribute", "isolate", "numactl")
MAX_PARALLEL = 256
MAX_BATCH = 65536
MAX_CONTEXT = 2**30


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    """None always means: choose from the model and the machine."""

    context: int | None = None  # -c: KV positions shared by all running requests; any one may use them all
    threads: int | None = None  # -t: workers for steps that only generate
    threads_batch: int | None = None  # -tb: workers for steps that read a prompt
    batch: int = 2048  # -b: an upper bound on ubatch
    ubatch: int = 512  # -ub: tokens in one step
    parallel: int = 4  # -np: requests that run at once
    cache_type_k: str = "f16"
    cache_type_v: str = "f16"
    cache_ram: int | None = None  # MiB of KV kept beyond the running requests; -1: as much as fits
    cache_disk_path: str | os.PathLike[str] | None = None  # a folder for a copy of that which outlives the process
    cache_disk: int | None = None  # MiB in that folder; -1: as much as fits
    read_ahead: bool = True  # while idle, compute a chat's history as its next turn will render it
    speculate: bool = True  # check drafts of the next tokens in each step; it changes no result
    draft_model: str | os.PathLike[str] | None = None  # -md: a file with the model's MTP heads
    draft_heads: int | None = None  # how many of the heads to use
    draft_max: int | None = None  # drafts in a step
    draft_min: int = 0  # if it reaches draft_max, a step checks that many whatever they cost
    draft_p_min: float = 0.0  # heads stop at a token to which they give less probability
    numa: str | None = None  # --numa: "isolate" stays on the node that the process started on
    cpus: Collection[int] | None = None  # -C, -Cr: the CPUs that workers may take
    cpus_batch: Collection[int] | None = None  # -Cb, -Crb: the same for steps that read a prompt
    mmap: bool | None = None  # whether routed experts stay in their files; by default only if they do not fit
    mlock: bool = False  # keep the weights out of swap
    check_tensors: bool = False  # look for NaN and Inf while loading
    warmup: bool = True  # read experts that stay in their files once at the start, if the page cache can hold them
    overrides: Overrides = field(default_factory=Overrides)  # of the file's keys

    def __post_init__(self) -> None:
        bounds = {
            "context": MAX_CONTEXT,
            "threads": 2**16,
            "threads_batch": 2**16,
            "batch": 2**31 - 1,
            "ubatch": MAX_BATCH,
            "parallel": MAX_PARALLEL,
        }
        for name, most in bounds.items():
            value = getattr(self, name)
            if value is not None and not (isinstance(value, int) and 1 <= value <= most):
                raise ConfigError(f"{name} must be a whole number from 1 to {most}, not {value!r}")
        for name in ("cache_ram", "cache_disk"):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, int) and value >= -1):
                raise ConfigError(f"{name} must be a whole number of MiB, or -1, not {value!r}")
        if self.cache_disk and self.cache_disk_path is None:
            raise ConfigError("--cache-disk needs a folder; name one with --cache-disk-path")
        for name in ("draft_heads", "draft_max", "draft_min"):
            value = getattr(self, name)
            if not (isinstance(value, int) and value >= 0) and (value is not None or name == "draft_min"):
                raise ConfigError(f"{name} must be a whole number from 0 on, not {value!r}")
        if not (isinstance(self.draft_p_min, int | float) and 0 <= self.draft_p_min <= 1):
            raise ConfigError(f"draft_p_min must be a number from 0 to 1, not {self.draft_p_min!r}")
        for name in ("draft_model", "cache_disk_path"):
            if not isinstance(path := getattr(self, name), str | os.PathLike | None):
                raise ConfigError(f"{name} must be a path, not {path!r}")
        if self.cache_disk_path == "":
            raise ConfigError("--cache-disk-path is empty; name a folder")
        for kind in (self.cache_type_k, self.cache_type_v):
            if not (isinstance(kind, str) and kind in KV_TYPES):
                raise ConfigError(f"the KV cache type {kind!r} is not implemented; use {', '.join(KV_TYPES)}")
        if self.numa is not None and self.numa not in NUMA_MODES:
            raise ConfigError(f"numa must be {' or '.join(NUMA_MODES)}, not {self.numa!r}")
        for name in ("cpus", "cpus_batch"):
            cpus = getattr(self, name)
            if cpus is not None and not (isinstance(cpus, Collection) and all(isinstance(cpu, int) for cpu in cpus)):
                raise ConfigError(f"{name} must be a collection of CPU numbers, not {cpus!r}")

    @property
    def drafts(self) -> bool:
        return self.speculate and self.draft_max != 0

    @property
    def step_tokens(self) -> int:
        return min(self.batch, self.ubatch)
