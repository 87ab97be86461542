"""What a command line of llama-server's comes to, without a model."""

import json
import math
import re
from collections import Counter
from dataclasses import replace
from itertools import chain

import pytest

from pyllama.cli.flags.engine import engine_config
from pyllama.cli.flags.http import server_options
from pyllama.cli.flags.reply import TemplateFlags, reply_defaults
from pyllama.cli.flags.table import fields_of
from pyllama.cli.serve import COMMAND
from pyllama.engine.config import EngineConfig
from pyllama.engine.reply_defaults import ReplyDefaults
from pyllama.engine.sampling.settings import Sampling
from pyllama.errors import ConfigError
from pyllama.server import ServedModel, ServerOptions
from pyllama.text.grammar.grammar import Grammar
from tools import flag_tables

SECRET = "s3cr3t"


def parse(line):
    return COMMAND.parse(line.split() if isinstance(line, str) else list(map(str, line)))


def refusal(line):
    with pytest.raises(ConfigError) as caught:
        parse(line)
    return str(caught.value)


def with_values(flag, spelling):
    return [spelling.replace("*", "other"), *["1"] * len(flag.value_name.split())]


def test_no_spelling_is_in_two_rows():
    groups = chain(COMMAND.groups.values(), COMMAND.ignored.values(), COMMAND.refused.values())
    counts = Counter(spelling for flag in chain(*groups) for spelling in flag.spellings)
    assert [spelling for spelling, count in counts.items() if count > 1] == []
    assert set(COMMAND.variables.values()) <= set(counts)


def test_only_two_flags_set_nothing():
    idle = [flag.usage for flag in chain(*COMMAND.groups.values()) if flag.field.owner is None]
    assert idle == ["-kvu --kv-unified", "--jinja"]


def test_the_docs_are_in_step():
    page = flag_tables.PAGE.read_text()
    assert page == flag_tables.updated(page), "run tools/flag_tables.py"
    assert set(COMMAND.known) - set(re.split(r"[`\s]", page)) == {"-h", "--help", "--usage", "--version"}


def test_defaults():
    values = parse("-c 0 -t -1 -np -1 -C 0 -lm auto --jinja -kvu")
    assert (engine_config(values), server_options(values), reply_defaults(values)) == (
        EngineConfig(),
        ServerOptions(),
        ReplyDefaults.of(Sampling()),
    )


def test_a_command_line_for_ik_llama_cpp(caplog):
    values = parse(
        "--model step-00001-of-00012.gguf --alias someone/Step-3.5-Flash --ctx-size 65536 -ctk q8_0 -ctv q8_0 -ub 4096 "
        "-b 4096 --parallel 1 --threads 96 --threads-batch 128 --numa numactl --host 127.0.0.1 --port 8080 --no-mmap "
        "--jinja --validate-quants"
    )
    assert engine_config(values) == EngineConfig(
        context=65536, cache_type_k="q8_0", cache_type_v="q8_0", ubatch=4096, batch=4096, parallel=1, threads=96,
        threads_batch=128, numa="numactl", mmap=False, check_tensors=True,
    )  # fmt: skip
    assert values.values[fields_of(ServedModel).aliases] == ["someone/Step-3.5-Flash"] and caplog.messages == []


def test_a_command_line_with_gpu_flags_gets_one_warning(caplog):
    values = parse(
        "--model trinity-00001-of-00006.gguf -ngl 99 --ctx-size 200000 --n-cpu-moe 63 --tensor-split 1,1 --threads 28 "
        "--threads-batch 28 -np 1 --host 0.0.0.0 --jinja --port 8080"
    )
    assert engine_config(values) == EngineConfig(context=200000, threads=28, threads_batch=28, parallel=1)
    assert caplog.messages == ["ignoring -ngl, --n-cpu-moe, --tensor-split (pyllama serve --help says why)"]


def test_all_ignored_flags_change_nothing_and_share_the_warning(caplog):
    flags = list(chain(*COMMAND.ignored.values()))
    line = [word for flag in flags for spelling in flag.spellings for word in with_values(flag, spelling)]
    assert parse(line) == parse("")
    [warning] = caplog.messages
    assert warning.count(",") == len(flags) - 1


def test_all_refused_flags_are_named():
    for flag in chain(*COMMAND.refused.values()):
        for spelling in flag.spellings if flag.stores else ():
            word, *values = with_values(flag, spelling)
            line = [word, *["on" if flag.help == "off" else "7" for _ in values]]
            assert refusal(line).startswith(f"{word} cannot be honoured: ")


@pytest.mark.parametrize(
    "line",
    [
        "--context-shift off",
        "--context-shift 0 --no-context-shift",
        "--context-shift --no-context-shift",
        "--rope-freq-base 0 --rope-freq-scale 0 --yarn-ext-factor -1 -gan 4 -gan 1",
        "--tfs 1 --adaptive-target -1 --cfg-scale 1 --embd-normalize 2 -ser -1,0",
        "--lora-scaled a.gguf:0,b.gguf:0.0",
        "--lora-scaled a.gguf 0",
        "-fa",
        "-fa on",
        "--fit",
        "--fit off",
        "--cors-methods get,POST,DELETE --cors-headers * --cors-credentials --no-agent",
        "-lzm auto --moe-cache-mib 0 --log-jsonl --spec-draft-backend-sampling --no-spec-draft-backend-sampling",
        "--spec-default --spec-ngram-mod-n-max 16 --spec-replace a b",
    ],
)
def test_neutral_values_and_optional_words_leave_the_next_flag_alone(line):
    assert parse(f"{line} -c 5") == parse("-c 5")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--context-shift", "--context-shift cannot be honoured"),
        ("--context-shift auto", "raise -c"),
        ("--lora-scaled a.gguf 0.5", "--lora-scaled cannot"),
        ("--lora-scaled a.gguf:0,b.gguf:-1", "--lora-scaled cannot"),
        ("-gan 4 -gaw 1024", "-gan, -gaw cannot"),
        ("--cors-methods GET", "--cors-methods cannot"),
        ("--fim-qwen-1.5b-default", "give those, with -hf"),
        ("-dr ai/model", "-dr cannot"),
        ("-dr -c 5", "-dr cannot"),
        ("--n-gpu-layer 9", "did you mean --n-gpu-layers?"),
        ("-ctk iq4_nl", "-ctk takes f16 or bf16 or q8_0 or q6_0 or q5_0 or q4_0"),
        ("--top-p 7", "--top-p: top_p must be a number from 0 to 1"),
        ("--mirostat 3", "must be 0, 1 or 2"),
        ("--samplers top_k;best", "'best'"),
        ("-Cr 7-3", "-Cr takes ranges"),
        ("-Cr 0-99999", "-Cr takes ranges"),
        ("-C 0xfg", "hexadecimal"),
        ("-l 5", "signed bias"),
        ("--reasoning-tokens <think>", "two tags"),
        ("--chat-template-kwargs [1]", "--chat-template-kwargs: this is no JSON object"),
        ("-j " + "[" * 5000, "no JSON object"),
        ("--grammar-file absent.gbnf", "--grammar-file: absent.gbnf cannot be read"),
        ("--grammar-file /dev/zero", "larger than 4 MiB"),
        ("--chat-template-file /dev/null", "is empty"),
        ("--slot-save-path absent", "not a folder"),
        ("--api-key ,", "not empty"),
    ],
    ids=lambda text: text[:40],
)
def test_refusals(line, words):
    assert words in refusal(line)


@pytest.mark.parametrize(
    ("line", "settings"),
    [
        ("-C 0x13 -Cr 6-7,9", {"cpus": {0, 1, 4, 6, 7, 9}}),
        ("-Cb 1,00000000 -Crb -1", {"cpus_batch": {0, 1, 32}}),
        ("-lm mmap+mlock --no-warmup", {"mlock": True, "warmup": False}),
        ("--mlock -cram 0 --no-speculate", {"mlock": True, "cache_ram": 0, "speculate": False}),
        ("--no-mmap --mmap", {}),  # it only states llama.cpp's default
        ("-lm mmap", {}),
        ("--mmap-experts", {"mmap": True}),
    ],
)
def test_engine_flags(line, settings):
    assert engine_config(parse(line)) == EngineConfig(**settings)


def test_sampling_flags():
    line = (
        r"--temp 0 --top-k 40 -s 3 -l 5+1.5 -l 6-inf -l 7-2 --ignore-eos --typical 0.5 --mirostat-lr 0.2 "
        r"--dynatemp-exp 2 --sampler-seq kt --dry-sequence-breaker \n --dry-sequence-breaker a"
    )
    changes = {
        "temperature": 0, "top_k": 40, "seed": 3, "logit_bias": {5: 1.5, 6: -math.inf, 7: -2}, "ignore_eos": True,
        "typical_p": 0.5, "mirostat_eta": 0.2, "dynatemp_exponent": 2, "samplers": ("top_k", "temperature"),
        "dry_sequence_breakers": ["\n", "a"],
    }  # fmt: skip
    recommended = Sampling(top_p=0.5, top_k=3)
    assert reply_defaults(parse(line), recommended).request.sampling == replace(recommended, **changes)
    assert reply_defaults(parse("--dry-sequence-breaker none")).request.sampling == Sampling(dry_sequence_breakers=[])
    assert reply_defaults(parse(r"-r a\n\\n\q")).request.stop == ("a\n\\n\\q",)
    assert reply_defaults(parse(r"-r a\n --no-escape")).request.stop == ("a\\n",)


def test_chat_flags():
    line = '-rea off --reasoning-budget 0 --reasoning-tokens <a>,</a> --chat-template-kwargs {"clear_thinking":3}'
    options = reply_defaults(parse(f"{line} --reasoning-preserve --reasoning-effort low")).chat
    assert (options.reasoning, options.reasoning_budget, options.reasoning_tags) == (False, 0, ("<a>", "</a>"))
    assert {
        "reasoning_effort": "low",
        "preserve_thinking": True,
        "clear_thinking": 3,
    }.items() < options.variables.items()


@pytest.mark.parametrize(("line", "shown"), [("--webui", True), ("--webui llamacpp", True), ("--webui none", False)])
def test_the_page_switch_of_either_server(line, shown):
    assert server_options(parse(f"--no-webui {line} --metrics")) == ServerOptions(webui=shown, metrics=True)


@pytest.mark.parametrize(
    ("variables", "line"),
    [
        ("LLAMA_ARG_MODEL=a.gguf LLAMA_ARG_CTX_SIZE=5\r LLAMA_ARG_PORT=", "-m a.gguf -c 5"),
        ("LLAMA_ARG_BATCH=9 LLAMA_ARG_UBATCH=8 LLAMA_ARG_N_PARALLEL=7 LLAMA_ARG_N_PREDICT=6", "-b 9 -ub 8 -np 7 -n 6"),
        ("LLAMA_ARG_THINK=none LLAMA_ARG_THINK_BUDGET=5", "--reasoning-format none --reasoning-budget 5"),
        ("LLAMA_API_KEY=a,b LLAMA_ARG_MODEL_ALIAS=c LLAMA_LOG_VERBOSITY=1", "--api-key a,b -a c -lv 1"),
        ("LLAMA_ARG_ENDPOINT_METRICS=Enabled LLAMA_ARG_ENDPOINT_SLOTS=0", "--metrics --no-slots"),
        ("LLAMA_ARG_MMAP=false LLAMA_ARG_MLOCK=off", "--no-mmap"),
        ("LLAMA_ARG_WARMUP=1 LLAMA_ARG_NO_WARMUP=0 LLAMA_ARG_NO_ENDPOINT_SLOTS=", "--no-warmup --no-slots"),
        ("LLAMA_ARG_WEBUI=false LLAMA_ARG_CONTEXT_SHIFT=off LLAMA_ARG_RERANKING=0", "--no-webui"),
    ],
)
def test_variables(monkeypatch, caplog, variables, line):
    expected = parse(line)
    for variable in variables.split(" "):
        monkeypatch.setenv(*variable.split("="))
    assert parse("") == expected and caplog.messages == []


def test_a_flag_beats_its_variable_and_the_log_says_so(monkeypatch, caplog):
    for name in ("CTX_SIZE", "CONTEXT_SHIFT", "N_GPU_LAYERS", "CTX_SISE"):
        monkeypatch.setenv(f"LLAMA_ARG_{name}", "1")
    assert engine_config(parse("-c 5 --no-context-shift -fa")).context == 5
    assert caplog.messages == [
        "--no-context-shift overrides LLAMA_ARG_CONTEXT_SHIFT",
        "ignoring LLAMA_ARG_CTX_SISE, which pyllama serve does not know",
        "-c overrides LLAMA_ARG_CTX_SIZE",
        "ignoring LLAMA_ARG_N_GPU_LAYERS, -fa (pyllama serve --help says why)",
    ]
    assert refusal("").startswith("LLAMA_ARG_CONTEXT_SHIFT cannot be honoured")
    monkeypatch.setenv("LLAMA_ARG_MLOCK", "perhaps")
    assert "LLAMA_ARG_MLOCK takes on or off, not 'perhaps'" in refusal("")


@pytest.mark.parametrize(
    "line",
    [
        [f"--api-key={SECRET}"],
        [f"--api_key {SECRET}"],
        [f"--api-key{SECRET}"],
        [f"--API-KEY:{SECRET}"],
        [f"--apikey={SECRET}"],
        [f"--api-keys={SECRET}"],
        [f"LLAMA_API_KEY={SECRET}"],
        ["--apikey", SECRET],
        ["--apikey", f"-{SECRET}"],
        ["--key", SECRET],
        ["--api-key", "a,", SECRET],
        ["--api-key", "a", f"-{SECRET}"],
        ["--api-key", "--api-key", SECRET],
        ["-m", "--api-key", SECRET],
        ["-c", f"--api-key={SECRET}"],
        ["--api-key-file", SECRET],
        [f"--hf-token={SECRET}"],
    ],
    ids=" ".join,
)
def test_no_error_repeats_a_key(line):
    assert SECRET not in refusal(line)


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_files_as_they_are_saved_on_windows(tmp_path, encoding, newline):
    texts = {
        "--api-key-file": "one\n\n# the second\n two \n",
        "--chat-template-file": "{{ messages[0].content }}\né\n",
        "--grammar-file": 'root ::= a\na ::= "é"\n',
        "-jf": json.dumps({"const": "é"}, indent=1, ensure_ascii=False),
    }
    for flag, text in texts.items():
        (tmp_path / flag).write_text(text, encoding, newline=newline)
    values = parse(["--api-key", "a, b", *chain(*((flag, tmp_path / flag) for flag in texts))])
    assert server_options(values).api_keys == ("a", "b", "one", "two")
    assert values.settings(TemplateFlags).source == texts["--chat-template-file"]
    grammars = {"--grammar-file": Grammar.gbnf(texts["--grammar-file"]), "-jf": Grammar.json_schema({"const": "é"})}
    for flag, grammar in grammars.items():
        assert reply_defaults(parse([flag, tmp_path / flag])).request.grammar == grammar
