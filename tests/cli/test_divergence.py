"""`pyllama perplexity`'s base files and KL divergence, against a recorded run of llama-perplexity."""

import re
import struct
from types import SimpleNamespace

import numpy as np
import pytest

from pyllama.cli.divergence.base_file import BaseReader
from pyllama.cli.main import main
from tests.support.divergence import BASE, CASE, CHANGE, CHUNKS, REPORT, TEXT
from tests.support.records import F16_MEAN
from tests.support.tiny_models import VOCABULARY

FIGURE = re.compile(r" *-?[0-9]+\.[0-9]+(?![0-9]|%  )")
ROWS_AT, ROWS = 20 + 4 * 7 * 32, 7 * 15


@pytest.fixture
def run(tiny_file, tmp_path, capsys):
    (tmp_path / "text").write_text(TEXT)

    def run(base, *flags, status=0):
        files = ["-m", tiny_file(CASE), "-f", tmp_path / "text", "--kl-divergence-base", base]
        assert main(["perplexity", *map(str, files), *flags]) == status
        printed = capsys.readouterr()
        return printed.err if status else printed.out

    return run


def test_its_base_file_gives_its_report(run):
    ours, theirs = run(BASE, "--kl-divergence", *CHANGE), REPORT.read_text(encoding="utf-8")

    def layout(report):
        return FIGURE.sub(lambda figure: "#" * len(figure[0]), report)

    assert layout(ours) == layout(theirs)
    for line, expected in zip(ours.splitlines(), theirs.splitlines(), strict=True):
        figures, expected = ([float(figure) for figure in FIGURE.findall(text)] for text in (line, expected))
        least = 0.005 * expected[1] if "PPL(Q)-PPL" in line else 0.0015  # a small gap; a last digit
        assert figures == pytest.approx(expected, rel=0.005, abs=least), line


def test_our_base_file_is_the_same_as_its(run, tmp_path):
    def log_probs(path):
        with path.open("rb") as file:
            reader = BaseReader(file, VOCABULARY, None)
            return np.array([reader.read() for _ in range(ROWS)])

    run(tmp_path / "base", *CHUNKS)
    ours, theirs = (tmp_path / "base").read_bytes(), BASE.read_bytes()
    assert (len(ours), ours[:ROWS_AT]) == (len(theirs), theirs[:ROWS_AT])
    assert abs(log_probs(tmp_path / "base") - log_probs(BASE)).max() <= F16_MEAN


@pytest.mark.parametrize("size", ["4", "33"])
def test_a_model_does_not_diverge_from_itself(run, tmp_path, size):
    perplexity = float(run(tmp_path / "base", "-c", size, "--chunks", "1").split()[-3])
    lines = run(tmp_path / "base", "--kl-divergence").splitlines()
    figures = {line.split(":")[0].strip(): float(FIGURE.search(line)[0]) for line in lines if line[:1] in ("M", "S")}
    assert figures["Mean PPL(Q)"] == pytest.approx(perplexity)
    assert abs(figures["Maximum KLD"]) < 2e-4 and figures["Same top p"] == 100


def changed(at, form, value):
    return lambda data: data[:at] + struct.pack(form, value) + data[at + 4 :]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda _: b"", "is no base file"),
        (lambda _: TEXT.encode(), "is no base file"),
        (lambda data: data[:-1], "ends after 6 of its 7 chunks; add --chunks 6"),
        (changed(8, "<I", 2**32 - 1), "ends after 0 of its 7 chunks"),
        (changed(8, "<I", 2), "7 chunks of 2 tokens"),
        (changed(12, "<I", 388), "a vocabulary of 388 tokens, and this model has 387"),
        (changed(16, "<I", 0), "0 chunks"),
        (changed(16, "<I", 2**32 - 1), "ends after 0"),
        (changed(24, "<i", VOCABULARY), "outside the vocabulary"),
        (changed(ROWS_AT, "<f", float("nan")), "holds no probabilities"),
        (changed(ROWS_AT + 4, "<f", 0), "holds no probabilities"),
    ],
)
def test_a_faulty_base_file_is_named(run, tmp_path, damage, cause):
    (tmp_path / "base").write_bytes(damage(BASE.read_bytes()))
    assert cause in run(tmp_path / "base", "--kl-divergence", status=1)


def test_the_whole_chunks_of_an_unfinished_file_can_be_used(run, tmp_path):
    (tmp_path / "base").write_bytes(BASE.read_bytes()[:-1])
    part, whole = run(tmp_path / "base", "--kl-divergence", "--chunks", "6"), run(BASE, "--kl-divergence")
    assert part.splitlines()[:8] == [*whole.splitlines()[:7], ""]


def test_writing_replaces_only_a_base_file_and_needs_the_room(run, tmp_path, monkeypatch):
    assert "would overwrite" in run(tmp_path / "text", *CHUNKS, status=1)
    assert (tmp_path / "text").read_text() == TEXT
    assert "a folder that exists" in run(tmp_path / "absent" / "base", *CHUNKS, status=1)
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=100))
    assert "lower --chunks" in run(tmp_path / "base", *CHUNKS, status=1)
    (tmp_path / "base").write_bytes(BASE.read_bytes())
    run(tmp_path / "base", "-c", "32", "--chunks", "1")
    assert (tmp_path / "base").stat().st_size < BASE.stat().st_size
