"""The flags that name a model and say how to compute it."""

import math
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from pyllama.cli.flags.drafts import DRAFTS, with_drafts
from pyllama.cli.flags.overrides import overrides
from pyllama.cli.flags.readers import choice, integer
from pyllama.cli.flags.table import Flag, Flags, fields_of, nothing
from pyllama.engine.config import MAX_BATCH, MAX_PARALLEL, NUMA_MODES, EngineConfig
from pyllama.engine.startup.preflight import check_loadable
from pyllama.hardware.topology import Topology
from pyllama.modelfile import ModelFile, preview_model, resolve_model
from pyllama.native.limits import KV_TYPES

_MAX_CPUS = 1 << 14
_KV_TYPE = choice(*KV_TYPES)
_KV_NAMES = ", ".join(KV_TYPES)
_LOAD_MODES = {
    "auto": EngineConfig(),
    "none": EngineConfig(mmap=False),
    "dio": EngineConfig(mmap=False),
    "mmap": EngineConfig(),
    "mlock": EngineConfig(mmap=False, mlock=True),
    "mmap+mlock": EngineConfig(mlock=True),
}


@dataclass(frozen=True)
class ModelSource:
    model: str | None = None
    hf_repo: str | None = None
    hf_file: str | None = None
    hf_token: str | None = field(default=None, repr=False)
    offline: bool = False

    @property
    def named(self) -> bool:
        return bool(self.model or self.hf_repo or self.hf_file)

    def path(self, config: EngineConfig, topology: Topology | None = None) -> Path:
        """The model's file, downloaded or converted if need be. One that `config` cannot load is not downloaded."""
        self._set_up_hub()
        check = partial(check_loadable, config=config, topology=topology)
        return resolve_model(self.model, hf_repo=self.hf_repo, hf_file=self.hf_file, show_progress=True, check=check)

    def preview(self) -> ModelFile:
        """The model's headers, without downloading its weights."""
        self._set_up_hub()
        return preview_model(self.model, hf_repo=self.hf_repo, hf_file=self.hf_file)

    def _set_up_hub(self) -> None:
        if self.hf_token:
            os.environ["HF_TOKEN"] = self.hf_token
        if self.offline:
            os.environ["HF_HUB_OFFLINE"] = "1"


@dataclass(frozen=True)
class _EngineParts:
    """The flags that have no field of EngineConfig to themselves."""

    cpu_mask: frozenset[int] = frozenset()
    cpu_range: frozenset[int] = frozenset()
    cpu_mask_batch: frozenset[int] = frozenset()
    cpu_range_batch: frozenset[int] = frozenset()
    load_mode: str | None = None


source, engine, _parts = fields_of(ModelSource), fields_of(EngineConfig), fields_of(_EngineParts)


def _count(most: float = math.inf) -> Callable[[str], int | None]:
    """0 and -1 leave the choice to us."""
    read = integer(-1, most)
    return lambda text: max(read(text), 0) or None


def cpu_mask(text: str) -> frozenset[int]:
    match = re.fullmatch(rf"(?:0x)?([0-9a-f]{{1,{_MAX_CPUS // 4}}})", text.replace(",", ""), re.IGNORECASE)
    if match is None:
        raise ValueError("a hexadecimal mask, such as 0xff00")
    mask = int(match[1], 16)
    return frozenset(cpu for cpu in range(mask.bit_length()) if mask >> cpu & 1)


def _cpu_ranges(text: str) -> frozenset[int]:
    cpus: set[int] = set()
    for item in text.split(","):
        match = re.fullmatch(r"([0-9]{0,5})(-([0-9]{0,5}))?", item.strip())
        first = int(match[1] or 0) if match else 0
        last = int(match[3] or _MAX_CPUS - 1) if match and match[2] else first
        if not (match and match[0] and first <= last < _MAX_CPUS):
            raise ValueError("ranges of CPU numbers, such as 0-31 or 0-15,64-79")
        cpus.update(range(first, last + 1))
    return frozenset(cpus)


# fmt: off
MODEL = [
    Flag("-m --model PATH", source.model, "a GGUF file, the first shard of one, or a folder of safetensors"),
    Flag("-hf -hfr --hf-repo REPO[:QUANT]", source.hf_repo, "a Hugging Face repository of GGUF files or safetensors"),
    Flag("-hff --hf-file FILE", source.hf_file, "the file to take from that repository"),
]
HUB = [
    Flag("-hft --hf-token TOKEN", source.hf_token, "for a private repository (default: HF_TOKEN)", secret=True),
    Flag("--offline", source.offline, "use only what is in the cache"),
]
ENGINE = [
    Flag("-c --ctx-size N", engine.context,
         "tokens of context; requests share them, and any one may use them all (default: the most that fit)", _count()),
    Flag("-np --parallel N", engine.parallel, "requests that run at once", _count(MAX_PARALLEL)),
    Flag("-kvu --kv-unified", nothing("-kvu"), "one KV cache for all requests, as is always so"),
    Flag("-ub --ubatch-size N", engine.ubatch, "tokens in one step", integer(1, MAX_BATCH)),
    Flag("-b --batch-size N", engine.batch, "an upper bound on -ub", integer(1)),
    Flag("-ctk --cache-type-k TYPE", engine.cache_type_k, f"the type of cached keys: {_KV_NAMES}", _KV_TYPE),
    Flag("-ctv --cache-type-v TYPE", engine.cache_type_v, "the same for values", _KV_TYPE),
    Flag("-cram --cache-ram MIB", engine.cache_ram,
         "KV kept for later requests; 0: none, -1: all that fits (default: from the free memory)", integer(-1)),
    Flag("--cache-disk-path DIR", engine.cache_disk_path,
         "also keep KV in this folder, where it outlives the process; it holds prompts unencrypted"),
    Flag("--cache-disk MIB", engine.cache_disk,
         "the most to keep there; 0: none, -1: all that fits (default: a quarter of the free space)", integer(-1)),
    Flag("--read-ahead", engine.read_ahead,
         "while idle, compute a chat as its next turn will render it, as is the default"),
    Flag("--no-read-ahead", engine.read_ahead, "compute only what requests ask for", stores=False),
    *DRAFTS,
    Flag("-t --threads N", engine.threads,
         "threads for generation (default: the fastest number, up to one for each core)", _count()),
    Flag("-tb --threads-batch N", engine.threads_batch, "threads for prompts (default: as -t)", _count()),
    Flag("--numa MODE", engine.numa,
         "distribute: use all nodes, as is the default; isolate: only the one where the process "
         "starts; numactl: those that it was given", choice(*NUMA_MODES)),
    Flag("-C --cpu-mask HEX", _parts.cpu_mask, "the CPUs that threads may take, as a mask", cpu_mask),
    Flag("-Cr --cpu-range LO-HI", _parts.cpu_range, "the same as ranges, which are added to the mask", _cpu_ranges),
    Flag("-Cb --cpu-mask-batch HEX", _parts.cpu_mask_batch, "-C for prompts (default: as -C)", cpu_mask),
    Flag("-Crb --cpu-range-batch LO-HI", _parts.cpu_range_batch, "-Cr for prompts (default: as -Cr)", _cpu_ranges),
    Flag("--mmap", engine.mmap, "leave routed experts in their files if they do not fit, as is the default",
         stores=None),
    Flag("--mmap-experts", engine.mmap, "leave them there even if they fit, which saves memory and is slower"),
    Flag("--no-mmap", engine.mmap, "read all weights into memory, or refuse to start", stores=False),
    Flag("--mlock", engine.mlock, "keep the weights out of swap"),
    Flag("-lm --load-mode MODE", _parts.load_mode,
         "the same as one word: auto, mmap, none or dio (--no-mmap), mlock, mmap+mlock", choice(*_LOAD_MODES)),
    Flag("--warmup", engine.warmup, "read experts that stay in their files once at the start, as is the default"),
    Flag("--no-warmup", engine.warmup, "read them only when they are used", stores=False),
    Flag("-vq --validate-quants --check-tensors", engine.check_tensors,
         "look for NaN and Inf in all weights while loading"),
]
# fmt: on


def engine_config(flags: Flags) -> EngineConfig:
    parts = flags.settings(_EngineParts)
    cpus, cpus_batch = parts.cpu_mask | parts.cpu_range, parts.cpu_mask_batch | parts.cpu_range_batch
    config = _LOAD_MODES[parts.load_mode or "auto"]
    config = replace(config, cpus=cpus or None, cpus_batch=cpus_batch or None, overrides=overrides(flags))
    return with_drafts(config, flags)
