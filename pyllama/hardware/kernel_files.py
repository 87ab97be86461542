"""Reads the small text files of /proc and /sys. Any of them may be absent, as in a sandbox or on another kernel."""

import re
from collections.abc import Iterable
from itertools import groupby
from pathlib import Path


def text(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def sizes(path: Path) -> dict[str, int]:
    """The bytes in each line of the form `Node 0 MemFree: 12 kB` or `active_file 12288`."""
    lines = re.findall(r"([\w()]+):?[ \t]+([0-9]+)( kB)?$", text(path), re.MULTILINE)
    return {name: int(number) << (10 if unit else 0) for name, number, unit in lines}


def parse_ranges(ranges: str) -> frozenset[int]:
    """The numbers in a list such as `0-3,8`."""
    pairs = re.findall(r"([0-9]+)(?:-([0-9]+))?", ranges)
    return frozenset(number for low, high in pairs for number in range(int(low), int(high or low) + 1))


def format_ranges(numbers: Iterable[int]) -> str:
    runs = ([n for _, n in run] for _, run in groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0]))
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
