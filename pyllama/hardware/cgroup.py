"""The CPU quota and memory limit of this process, under cgroup v1 or v2. A parent's limits bind its children too."""

from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from pyllama.hardware.kernel_files import sizes, text

_NO_LIMIT = 1 << 60  # v1 spells "none" as a huge number


@dataclass(frozen=True)
class Cgroup:
    cpu_quota: float | None = None  # in CPUs
    memory_limit: int | None = None
    memory_free: int | None = None  # what is left of the limit, counting the page cache as free


def read_cgroup(root: Path) -> Cgroup:
    quotas = [quota for folder in _folders(root, "cpu") if (quota := _quota(folder))]
    memory = [pair for folder in _folders(root, "memory") if (pair := _memory(folder))]
    return Cgroup(
        min(quotas, default=None),
        min((limit for limit, _ in memory), default=None),
        min((free for _, free in memory), default=None),
    )


def _folders(root: Path, controller: str) -> list[Path]:
    """Those of our cgroup and of each ancestor that is visible."""
    lines = (line.split(":", 2) for line in text(root / "proc/self/cgroup").splitlines())
    paths = {name: PurePosixPath(path) for _, names, path in lines for name in names.split(",")}
    ours = paths.get(controller, paths.get(""))
    for line in text(root / "proc/self/mountinfo").splitlines():
        words = line.split(" ")
        top, mount, kind, options = words[3], words[4], words[-3], words[-1].split(",")
        matches = kind == "cgroup" and controller in options if controller in paths else kind == "cgroup2"
        if matches and ours and ours.is_relative_to(top):
            inner = ours.relative_to(top)
            return [root / mount.lstrip("/") / path for path in (inner, *inner.parents)]
    return []


def _quota(folder: Path) -> float | None:
    words = text(folder / "cpu.max").split() or [text(folder / f"cpu.cfs_{name}_us") for name in ("quota", "period")]
    return int(words[0]) / int(words[1]) if words[0].isdigit() else None


def _memory(folder: Path) -> tuple[int, int] | None:
    words = (text(folder / f"memory.{name}") for name in ("max", "high", "limit_in_bytes"))
    limit = min((int(word) for word in words if word.isdigit()), default=_NO_LIMIT)
    if limit >= _NO_LIMIT:
        return None
    used = int(text(folder / "memory.current") or text(folder / "memory.usage_in_bytes") or 0)
    stat = sizes(folder / "memory.stat")
    cached = sum(stat.get(f"total_{name}", stat.get(name, 0)) for name in ("active_file", "inactive_file"))
    return limit, max(0, min(limit, limit - used + cached))
