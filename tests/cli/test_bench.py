"""`pyllama bench` and `pyllama perplexity` on tiny models. Speeds are not judged here."""

import json
import math

import numpy as np
import pytest

from pyllama.cli.main import main
from pyllama.modelfile import open_model
from pyllama.models import describe
from pyllama.text import Tokenizer
from tests.support.reference import reference_logits


def bench(capsys, path, flags):
    assert main(["bench", "-m", str(path), *flags.split()]) == 0
    return capsys.readouterr().out


def test_json_has_llama_benchs_fields_for_every_combination(tiny_file, capsys):
    rows = json.loads(bench(capsys, tiny_file("step35"), "-p 70 -n 3 -d 0,130,65 -ub 32,64 -r 2 -t 1 -o json"))
    expected = [(ub, d, p, n) for ub in (32, 64) for d in (0, 130, 65) for p, n in ((70, 0), (0, 3))]
    assert [(row["n_ubatch"], row["n_depth"], row["n_prompt"], row["n_gen"]) for row in rows] == expected
    for row in rows:
        rates = [(row["n_prompt"] + row["n_gen"]) * 1e9 / ns for ns in row["samples_ns"]]
        assert len(rates) == 2
        assert (row["avg_ts"], row["stddev_ts"]) == pytest.approx((np.mean(rates), np.std(rates, ddof=1)))


def test_sweep_has_a_row_for_each_depth(tiny_file, capsys):
    lines = bench(capsys, tiny_file("afmoe"), "--sweep -c 96 -ub 32").splitlines()
    cells = [[cell.strip() for cell in line.split("|")[1:4]] for line in lines]
    assert [cells[0], *cells[2:]] == [["PP", "TG", "N_KV"], ["32", "8", "0"], ["32", "8", "32"], ["32", "8", "64"]]


def test_profile_counts_the_work_that_was_asked_for(tiny_file, capsys):
    """So no repetition was served from a cache, and a reply reads each matrix once a token."""
    path = tiny_file("llama")
    (row,) = json.loads(bench(capsys, path, "-p 0 -n 5 -d 70 -r 3 --profile -o json"))
    read = {phase["name"]: phase["bytes"] for phase in row["profile"]["phases"]}
    assert read["down"] == 5 * sum(t.nbytes for name, t in open_model(path).tensors.items() if "ffn_down" in name)


@pytest.mark.parametrize("saved", [str.encode, lambda text: text.replace("\n", "\r\n").encode("utf-8-sig")])
def test_perplexity_against_numpy(tiny_file, tmp_path, capsys, saved):
    text = "".join(np.random.default_rng(0).choice(list("abcde \n"), 400)) + "."
    (tmp_path / "text").write_bytes(saved(text + "\n"))
    file = open_model(tiny_file("llama"))
    assert (
        main(
            ["perplexity", "-m", str(file.path), "-f", str(tmp_path / "text"), "-c", "64", "--chunks", "3", "-ub", "24"]
        )
        == 0
    )
    tokenizer, losses = Tokenizer(file.metadata), []
    tokens = tokenizer.encode(text, add_special=True)
    for start in (0, 64, 128):
        chunk = [tokenizer.bos if tokenizer.add_bos else tokens[start], *tokens[start + 1 : start + 64]]
        logits = reference_logits(describe(file), chunk).astype(np.float64)
        losses += [np.logaddexp.reduce(logits[i]) - logits[i, chunk[i + 1]] for i in range(32, 63)]
    last = capsys.readouterr().out.splitlines()[-1]
    assert last.startswith("Final estimate: PPL = ")
    assert float(last.split()[4]) == pytest.approx(math.exp(np.mean(losses)), rel=2e-3)


@pytest.mark.parametrize(("content", "cause"), [(b"short", "fewer than one chunk"), (b"\xff\xfea\0", "not UTF-8")])
def test_perplexity_names_what_is_wrong_with_a_text(tiny_file, tmp_path, capsys, content, cause):
    (tmp_path / "text").write_bytes(content)
    assert main(["perplexity", "-m", str(tiny_file("llama")), "-f", str(tmp_path / "text")]) == 1
    assert cause in capsys.readouterr().err
