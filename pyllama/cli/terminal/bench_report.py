"""The benchmark's results: as Markdown that can be pasted into a report, or as JSON or CSV."""

import csv
import itertools
import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyllama.engine.startup.loaded_model import LoadedModel
from pyllama.hardware import measure
from pyllama.native.decoder import PHASES, TALLIES

FORMATS = ("md", "json", "jsonl", "csv")

Row = dict[str, Any]  # as `-o json` prints it
Column = tuple[str, int, Callable[[Row], object]]  # its heading, its width, and a row's cell


def profile(loaded: LoadedModel, team: int, tallies: NDArray[np.int64], elapsed_ns: int, runs: int) -> dict[str, Any]:
    """Each phase in one run. Times are means over the workers, so a phase lasts its busy time plus its wait."""
    working = tallies[tallies.any(axis=(1, 2))]
    phases = []
    for name, columns in zip(PHASES, working.transpose(1, 2, 0), strict=True):
        tally = dict(zip(TALLIES, columns / runs, strict=True))
        if tally["busy_ns"].any():
            phases.append({
                "name": name,
                "ms": (tally["busy_ns"].mean() + tally["wait_ns"].mean()) / 1e6,
                "wait_ms": tally["wait_ns"].mean() / 1e6,
                "bytes": tally["bytes"].sum(),
                "operations": tally["operations"].sum(),
            })  # fmt: skip
    isa = loaded.decoder.model.isa
    return {
        "ms": elapsed_ns / runs / 1e6,
        "phases": phases,
        "read_bytes_per_second": measure.read_bandwidth(isa, loaded.pool, team),
        "int8_operations_per_second": measure.int8_peak(isa, loaded.pool, team),
    }


def test_name(row: Row) -> str:
    name = "+".join(f"{kind}{row[key]}" for kind, key in (("pp", "n_prompt"), ("tg", "n_gen")) if row[key])
    return f"{name} @ d{row['n_depth']}" if row["n_depth"] else name


def setting_columns(files: Iterable[os.PathLike[str]], *, masks: bool, mapping: bool) -> list[Column]:
    """What tells the rows of one test apart. Most runs have only one mask of CPUs and one -mmp, and no such column."""

    def threads(row: Row) -> str:
        return "/".join(map(str, dict.fromkeys([row["n_threads"], row["n_threads_batch"]])))

    # Only as much of the paths as it takes to tell the files apart.
    paths = {os.path.abspath(file) for file in files}
    names = {path: os.path.basename(path) for path in paths}
    if len(set(names.values())) < len(paths):
        names = {path: os.path.relpath(path, os.path.commonpath(paths)) for path in paths}
    columns: list[Column] = [
        ("model", max(5, *map(len, names.values())), lambda row: names[os.path.abspath(row["model_filename"])]),
        ("quant", 7, lambda row: row["model_quant"]),
        ("size", 10, lambda row: f"{row['model_size'] / 2**30:.2f} GiB"),
        ("backend", 12, lambda row: row["backends"]),
        ("threads", 7, threads),
        ("n_ubatch", 8, lambda row: min(row["n_batch"], row["n_ubatch"])),
        ("KV", 10, lambda row: f"{row['type_k']},{row['type_v']}"),
    ]
    if masks:
        columns.append(("cpu_mask", 10, lambda row: row["cpu_mask"]))
    if mapping:
        columns.append(("mmap", 4, lambda row: int(row["use_mmap"])))
    return columns


def print_report(rows: Iterator[Row], form: str, settings: Sequence[Column], sweep: bool) -> None:
    """But for JSON's one array, each row is printed as soon as it is measured."""
    if form == "json":
        print(json.dumps(list(rows), indent=2))
    elif form == "jsonl":
        for row in rows:
            print(json.dumps(row), flush=True)
    elif form == "csv":
        _print_csv(rows)
    else:
        rows, again = itertools.tee(rows)
        (_print_sweeps if sweep else _print_tests)(rows, settings)
        for row in again:
            if "profile" in row:
                _print_profile(", ".join(filter(None, [test_name(row), _caption(row, settings)])), row["profile"])


def _print_csv(rows: Iterator[Row]) -> None:
    """As llama-bench's: every cell is quoted, a switch is 0 or 1, and the samples are left out."""
    writer = csv.writer(sys.stdout, quoting=csv.QUOTE_ALL, lineterminator="\n")
    for index, row in enumerate(rows):
        cells = {key: value for key, value in row.items() if not isinstance(value, list)}
        if index == 0:
            print(",".join(cells))
        writer.writerow(int(value) if isinstance(value, bool) else value for value in cells.values())
        sys.stdout.flush()


def _print_tests(rows: Iterator[Row], settings: Sequence[Column]) -> None:
    speed: Column = ("t/s", 18, lambda row: f"{row['avg_ts']:.2f} ± {row['stddev_ts']:.2f}")
    headings, widths, cells = zip(*settings, ("test", 16, test_name), speed, strict=True)
    for index, row in enumerate(rows):
        if index == 0:
            print_heading(headings, widths)
        print_cells([cell(row) for cell in cells], widths)


def _print_sweeps(rows: Iterator[Row], settings: Sequence[Column]) -> None:
    """Each is llama-sweep-bench's table, which scripts read by its columns. So the settings stand above it."""
    widths = (6, 6, 7, 8, 9, 8, 9)
    for index, (reply, prompt) in enumerate(zip(rows, rows, strict=True)):
        if prompt["n_depth"] == 0:
            if settings:
                print("\n" * bool(index) + _caption(prompt, settings), end="\n\n")
            print_heading(("PP", "TG", "N_KV", "T_PP s", "S_PP t/s", "T_TG s", "S_TG t/s"), widths)
        figures = [text for row in (prompt, reply) for text in (f"{row['avg_ns'] / 1e9:.3f}", f"{row['avg_ts']:.2f}")]
        print_cells((prompt["n_prompt"], reply["n_gen"], prompt["n_depth"], *figures), widths)


def _caption(row: Row, settings: Sequence[Column]) -> str:
    return ", ".join(f"{heading} {cell(row)}" for heading, _, cell in settings)


def _print_profile(test: str, report: dict[str, Any]) -> None:
    read, peak, phases = report["read_bytes_per_second"], report["int8_operations_per_second"], report["phases"]
    print(f"\n{test}, against measured limits of {read / 1e9:.1f} GB/s and {peak / 1e9:.0f} Gop/s:\n")
    widths = (16, 9, 6, 9, 7, 7, 7, 7)
    print_heading(("phase", "ms", "share", "wait ms", "GB/s", "of read", "Gop/s", "of peak"), widths)
    total: dict[str, Any] = {
        key: sum(phase[key] for phase in phases) for key in ("ms", "wait_ms", "bytes", "operations")
    }
    outside: Row = {**dict.fromkeys(total, 0), "name": "Python, waking", "ms": max(1e-9, report["ms"] - total["ms"])}
    lines: list[Row] = [*phases, outside, total | {"name": "all", "ms": report["ms"]}]
    for phase in lines:
        rate, speed = (phase[key] / phase["ms"] * 1e3 for key in ("bytes", "operations"))
        cells = (
            phase["name"], f"{phase['ms']:.2f}", f"{phase['ms'] / report['ms']:.1%}", f"{phase['wait_ms']:.2f}",
            f"{rate / 1e9:.1f}", f"{rate / read:.0%}", f"{speed / 1e9:.0f}", f"{speed / peak:.0%}",
        )  # fmt: skip
        print_cells(cells, widths)


def print_heading(names: Sequence[str], widths: Sequence[int]) -> None:
    print_cells(names, widths)
    print_cells(["-" * (width - 1) + ":" for width in widths], widths)


def print_cells(cells: Sequence[object], widths: Sequence[int]) -> None:
    print("|", " | ".join(f"{cell:>{width}}" for cell, width in zip(cells, widths, strict=True)), "|", flush=True)
