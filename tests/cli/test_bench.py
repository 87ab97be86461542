"""`pyllama bench` and `pyllama perplexity` on tiny models. Speeds are not judged here."""

import csv
import gc
import json
import math
import os
import weakref

import numpy as np
import pytest

from pyllama.cli.main import main
from pyllama.engine.single_sequence import SingleSequence
from pyllama.engine.startup import loaded_model
from pyllama.modelfile import open_model
from pyllama.models import describe
from pyllama.text import Tokenizer
from tests.support.draft_models import write_with_heads
from tests.support.reference import reference_logits
from tests.support.tiny_models import Q4_0, write_model


@pytest.fixture(autouse=True, scope="module")
def quick_collections():
    """`bench` collects garbage before each setting, which would go through all that the other tests have left."""
    gc.freeze()
    yield
    gc.unfreeze()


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


def cells(line):
    return [cell.strip() for cell in line.split("|")[1:-1]]


def test_every_model_is_measured_and_named_with_its_quantization(tiny_file, tmp_path, capsys):
    first, second = tiny_file("llama", Q4_0), tiny_file("afmoe")
    third = write_model("llama", tmp_path / "with,comma.gguf", metadata={"general.file_type": 15})
    lines = bench(capsys, f"{first},{second}", f"-m {third} -p 4 -n 0 -r 1").splitlines()
    expected = [[first.name, "Q4_0"], [second.name, "F32"], [third.name, "Q4_K_M"]]
    assert [cells(line)[:2] for line in lines[2:]] == expected


def test_a_faulty_last_model_shows_before_the_first_is_measured(tiny_file, capsys):
    assert main(["bench", "-m", str(tiny_file("llama")), "-m", "absent.gguf"]) == 1
    printed = capsys.readouterr()
    assert "absent.gguf" in printed.err and not printed.out


@pytest.fixture
def loads(monkeypatch):
    """The nodes of each reading of weights. None may begin while an earlier model is in memory."""
    nodes, earlier = [], []

    class Watched(loaded_model.LoadedModel):
        def __init__(self, *arguments, **options):
            assert not any(reference() for reference in earlier)
            super().__init__(*arguments, **options)
            earlier.append(weakref.ref(self))
            nodes.append(self.pool.nodes)

    monkeypatch.setattr("pyllama.engine.startup.shared_weights.LoadedModel", Watched)
    return nodes


def test_lists_of_settings_take_effect_on_weights_that_are_read_once(tiny_file, capsys, monkeypatch, loads):
    monkeypatch.setenv("PYLLAMA_PRETEND", "2x4")
    steps, compute = [], SingleSequence.compute

    def watched(sequence, tokens, outputs=1):
        model = sequence._model
        before = model.decoder.tallies()
        compute(sequence, tokens, outputs)
        if tokens:
            workers = (model.decoder.tallies() - before).any(axis=(1, 2)).sum()
            steps.append((len(tokens), workers, model.kv.step_tokens, sum(model.decoder.page_bytes)))

    monkeypatch.setattr(SingleSequence, "compute", watched)
    bench(capsys, tiny_file("llama"), "-p 16 -n 1 -r 1 -w 0 -t 2,5 -tb 3 -tgb 4,8 -ub 8,16 -ctk f16,q4_0")
    pages = [3 * 2 * 64 * 2 * (64 + key_bytes) for key_bytes in (64, 18)]  # layers, heads, positions, blocks
    assert steps == [
        (tokens, workers, ubatch, page)
        for team, batch_team in [(2, 3), (5, 3), (4, 8)]
        for ubatch in (8, 16)
        for page in pages
        for tokens, workers in [(16, batch_team), (1, team)]
    ]
    assert loads == [2]


def test_weights_are_read_again_only_for_other_nodes_or_another_model(tiny_file, capsys, monkeypatch, loads):
    monkeypatch.setenv("PYLLAMA_PRETEND", "2x4")
    bench(capsys, tiny_file("llama"), f"-m {tiny_file('afmoe')} -p 4 -n 0 -r 1 -t 1-3 -mmp 1")
    assert loads == [1, 2, 1, 2]


def test_llama_benchs_command_line_gives_its_csv(tiny_file, capsys, caplog):
    cpu = min(os.sched_getaffinity(0))
    flags = f"-fa 1 -ngl 0 -rtr 1 -thp -ger 0 --numa distribute -C 0x0,{1 << cpu:#x} -Cr {cpu}-{cpu} -mmp 0 -r 1"
    printed = bench(capsys, tiny_file("llama"), f"{flags} -p 2-8*2 -p 3 -n 0 -pg 6,2 -gp 7,3 -o csv")
    rows = list(csv.DictReader(printed.splitlines()))
    tests = ["2 0 0", "4 0 0", "8 0 0", "3 0 0", "6 2 0", "0 3 7"]
    assert [f"{row['n_prompt']} {row['n_gen']} {row['n_depth']}" for row in rows] == tests * 2
    assert {(row["cpu_mask"], row["n_threads"], row["use_mmap"]) for row in rows} == {(hex(1 << cpu), "1", "0")}
    assert float(rows[4]["avg_ts"]) == pytest.approx(8e9 / int(rows[4]["avg_ns"]))
    assert "ignoring -fa, -ngl, -rtr, -thp (" in caplog.text


def test_a_second_report_goes_to_stderr(tiny_file, capsys):
    flags = "-p 0 -n 0 -pg 6,2 -d 3 -mmp 0,1 -r 1 -oe jsonl -lv 0"
    assert main(["bench", "-m", str(tiny_file("llama")), *flags.split()]) == 0
    printed = capsys.readouterr()
    assert [cells(line)[-3:-1] for line in printed.out.splitlines()[2:]] == [[m, "pp6+tg2 @ d3"] for m in "01"]
    assert [json.loads(line)["use_mmap"] for line in printed.err.splitlines()] == [False, True]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("-pg 512", "two numbers"),
        ("-p 8-4", "ranges that rise"),
        ("-p 0-8*2", "ranges that rise"),
        ("-p 1-5000", "at most 1000"),
        ("-t 1-100 -ub 1-100", "10000 settings"),
        ("-embd 0,1", "embeddings are not timed"),
        ("-ger 1", "cannot be honoured"),
        ("--sweep -pg 4,4", "no -pg"),
        ("--profile -o csv", "no room"),
    ],
)
def test_bench_names_what_is_wrong_with_its_flags(capsys, flags, cause):
    assert main(["bench", "-m", "absent.gguf", *flags.split()]) == 1
    assert cause in capsys.readouterr().err


def test_llama_sweep_benchs_flags_are_taken_and_those_for_drafts_are_said_to_do_nothing(tiny_file, capsys, caplog):
    flags = "--sweep -c 16 -ub 16 -fa -wb -nrep 2 --output-format jsonl -mtp --spec-type mtp --draft-max 3"
    rows = map(json.loads, bench(capsys, tiny_file("llama"), flags).splitlines())
    assert [len(row["samples_ns"]) for row in rows] == [2, 2]
    assert "ignoring -fa, -mtp, --spec-type, --draft-max (" in caplog.text


@pytest.mark.parametrize("name", ["qwen35moe", "step35"])
def test_a_model_with_draft_heads_is_timed_without_them_at_any_depth(tmp_path, capsys, monkeypatch, loads, name):
    """Going back to a depth may cost a recurrent model tokens, but none that is timed."""
    timed, compute = [], SingleSequence.compute

    def watched(sequence, tokens, outputs=1):
        assert not sequence._model.draft_heads
        timed.extend([(sequence.length, len(tokens))] * outputs)
        compute(sequence, tokens, outputs)

    monkeypatch.setattr(SingleSequence, "compute", watched)
    path = write_with_heads(name, tmp_path / "model.gguf")
    bench(capsys, path, "-p 0 -n 0 -pg 9,1 -d 70,5 -r 2 -w 0 -t 1 -ub 8,64 -ctk f16,q4_0")
    assert timed == ([(70, 9), (79, 1)] * 2 + [(5, 9), (14, 1)] * 2) * 4
    assert loads == [1]


def test_several_sweeps_are_told_apart(tiny_file, capsys):
    lines = bench(capsys, tiny_file("llama"), "--sweep -c 16 -ub 16 -ctk f16,q5_0").splitlines()
    assert [line.split("KV ")[1] for line in lines if line.startswith("model ")] == ["f16,f16", "q5_0,f16"]


def test_sweep_has_a_row_for_each_depth(tiny_file, capsys):
    lines = bench(capsys, tiny_file("afmoe"), "--sweep -c 96 -ub 32").splitlines()
    rows = [cells(line)[:3] for line in lines]
    assert [rows[0], *rows[2:]] == [["PP", "TG", "N_KV"], ["32", "8", "0"], ["32", "8", "32"], ["32", "8", "64"]]


def test_profile_counts_the_work_that_was_asked_for(tiny_file, capsys):
    """So no repetition was served from a cache, and a reply reads each matrix once a token."""
    path = tiny_file("llama")
    (row,) = json.loads(bench(capsys, path, "-p 0 -n 5 -d 70 -r 3 --profile -o json"))
    read = {phase["name"]: phase["bytes"] for phase in row["profile"]["phases"]}
    assert read["down"] == 5 * sum(t.nbytes for name, t in open_model(path).tensors.items() if "ffn_down" in name)


def as_on_windows(text):
    return text.replace("\n", "\r\n").encode("utf-8-sig")


@pytest.mark.parametrize(("name", "saved"), [("llama", str.encode), ("llama", as_on_windows), ("qwen35", str.encode)])
def test_perplexity_against_numpy(tiny_file, tmp_path, capsys, name, saved):
    text = "".join(np.random.default_rng(0).choice(list("abcde \n"), 400)) + "."
    (tmp_path / "text").write_bytes(saved(text + "\n"))
    file, flags = open_model(tiny_file(name)), "-c 64 --chunks 3 -ub 24"
    assert main(["perplexity", "-m", str(file.path), "-f", str(tmp_path / "text"), *flags.split()]) == 0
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


def test_perplexity_takes_its_peers_command_lines(tiny_file, tmp_path, capsys, caplog):
    (tmp_path / "text").write_text("some text " * 20)

    def run(flags):
        status = main(["perplexity", "-m", str(tiny_file("llama")), "-f", str(tmp_path / "text"), *flags.split()])
        return status, *capsys.readouterr()

    cpu = min(os.sched_getaffinity(0))
    idle = "-fa -ngl 99 --seed 1337 -mla 3 -fmoe -amb 512 -ot exps=CPU -np 2 --temp 0 --cache-disk 5"
    works = f"--numa distribute -C {1 << cpu:x} -Cr {cpu}-{cpu} -t 1 -tb 1 -mmp 0 --ppl-stride 0 --chunks -1"
    assert run(f"-c 32 {idle} {works}")[:2] == run("-c 32")[:2]
    assert "ignoring -fa, -ngl, --seed, -mla, -fmoe, -amb, -ot, -np, --temp, --cache-disk" in caplog.text
    for flags, cause in [("--hellaswag", "cannot be honoured"), ("--kl-divergence", "--kl-divergence-base")]:
        status, _, error = run(flags)
        assert status == 1 and cause in error
