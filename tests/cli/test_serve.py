import io
import logging
import math
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import openai
import pytest

from pyllama.cli import serve
from pyllama.cli.main import main
from pyllama.cli.progress import load_progress
from pyllama.cli.serve_flags import COMMAND, engine_config, sampling_changes
from pyllama.engine.config import EngineConfig
from pyllama.errors import ModelError
from pyllama.modelfile import resolve_model
from tests.support.http import Client, finish, server_process
from tests.support.tiny_models import write_model

ROOT = Path(__file__).parents[2]
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    recommended = {"general.sampling.top_p": 0.8, "general.sampling.top_k": 7}
    return write_model("llama", tmp_path_factory.mktemp("serve") / "tiny é.gguf", metadata=recommended)


@pytest.mark.parametrize(
    "line",
    [
        "-m a.gguf -c 65536 -t 96 -tb 128 -b 4096 -ub 1024 -np 1 -ctk q8_0 -ctv f16 --no-mmap --jinja",
        "--model a.gguf --ctx-size 65536 --threads 96 --threads-batch 128 --batch-size 4096 --ubatch-size 1024 "
        "--parallel 1 --cache-type-k q8_0 --cache-type-v f16 --no-mmap",
    ],
)
def test_engine_flags(line):
    assert engine_config(COMMAND.parse(line.split())) == EngineConfig(
        context=65536,
        threads=96,
        threads_batch=128,
        batch=4096,
        ubatch=1024,
        parallel=1,
        cache_type_k="q8_0",
        mmap=False,
    )


def test_automatic_values():
    assert engine_config(COMMAND.parse(["-c", "0", "-t", "-1", "-np", "-1"])) == EngineConfig()


def test_sampling_flags():
    line = "--temp 0 --min-p 0.1 -s 3 -l 5+1.5 -l 6-inf -l 7-2 --ignore-eos"
    biases = {5: 1.5, 6: -math.inf, 7: -2}
    expected = {"temperature": 0, "min_p": 0.1, "seed": 3, "logit_bias": biases, "ignore_eos": True}
    assert sampling_changes(COMMAND.parse(line.split())) == expected


def test_the_docs_list_every_spelling():
    page = (ROOT / "docs/server.md").read_text().replace("`", " ").split()
    spellings = {spelling for group in COMMAND.groups.values() for flag in group for spelling in flag.spellings}
    assert spellings - set(page) == set()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ([], "no model was named"),
        (["-m", "absent.gguf"], "absent.gguf"),
        (["-m", __file__], "test_serve.py"),
        (["-m", "TINY", "-ctk", "q4_0"], "-ctk takes f16 or q8_0"),
        (["-m", "TINY", "-l", "9999+1"], "9999"),
        (["-m", "TINY", "-l", "5"], "signed bias"),
    ],
)
def test_a_bad_start_is_one_sentence(capsys, tiny, flags, words):
    assert main(["serve", "--port", "0", *(str(tiny) if flag == "TINY" else flag for flag in flags)]) == 1
    said = capsys.readouterr().err.splitlines()[-1]
    assert said.startswith("pyllama: ") and words in said


def test_the_port_is_open_while_loading_and_sigterm_ends_the_load(monkeypatch, caplog, tiny):
    real, replies = serve.Engine, []

    def on_load(done, total):
        url = next(record.args[0] for record in caplog.records if record.msg.startswith("listening"))
        replies.append(Client(url).get("/health"))
        os.kill(os.getpid(), signal.SIGTERM)

    monkeypatch.setattr(serve, "Engine", lambda path, config, _: real(path, config, on_load))
    assert main(["serve", "-m", str(tiny), "--port", "0"]) == 0
    assert "still loading" in replies[0].error(503, "unavailable_error")
    assert "ready" not in caplog.text


@pytest.mark.parametrize("terminal", [False, True])
def test_load_progress(monkeypatch, caplog, terminal):
    screen = io.StringIO()
    screen.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setenv("TERM", "xterm")
    with caplog.at_level(logging.INFO, "pyllama"), load_progress("m.gguf") as on_load:
        for done in range(101):
            on_load(done * 2**20, 100 * 2**20)
    tenths = [f"loaded {percent}% of 100 MiB" for percent in range(10, 101, 10)]
    assert caplog.messages == ["loading m.gguf", *([] if terminal else tenths)]
    assert ("100.0/100.0 MiB" in screen.getvalue()) == terminal


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT], ids=lambda number: number.name)
def test_flags_reach_replies_and_a_signal_ends_the_server_cleanly(tiny, number):
    with server_process("-m", tiny, "-t", 1, "--top-k", 40, "-n", 3, "--ignore-eos") as (process, client):
        reply = client.post("/completion", {"prompt": "x"}).json()
        settings = reply["generation_settings"]
        assert (reply["model"], reply["tokens_predicted"]) == ("tiny é.gguf", 3)
        assert (settings["top_k"], settings["top_p"], settings["min_p"]) == (40, 0.8, 0.05)  # flag, file, built in

        running = client.send("POST", "/completion", {"prompt": "x", "n_predict": -1, "stream": True})
        running.sock.recv(1, socket.MSG_PEEK)  # waits for the reply to begin
        process.send_signal(number)
        assert "shutting down" in finish(running).events()[-1]["error"]["message"]
        assert process.wait(30) == 0
        assert "Traceback" not in process.stderr.read()


def test_a_real_model_answers_through_the_openai_package():
    try:
        resolve_model(hf_repo=SMOLLM)
    except ModelError as error:
        if "is not in the cache" not in str(error):  # any other failure is ours, not the network's
            raise
        pytest.skip(f"the model cannot be downloaded: {error}")
    with server_process("-hf", SMOLLM, "-ctk", "q8_0", "-ctv", "q8_0", "-a", "smol") as (_, client):
        with openai.OpenAI(base_url=f"{client.url}/v1", api_key="unused", max_retries=0) as sdk:
            assert [model.id for model in sdk.models.list()] == ["smol"]
            messages = [{"role": "user", "content": "What is the capital of France?"}]
            [choice] = sdk.chat.completions.create(
                model="smol", messages=messages, temperature=0, max_tokens=64
            ).choices
        assert "Paris" in choice.message.content
        streamed = subprocess.check_output([sys.executable, ROOT / "examples/openai_client.py", client.url], text=True)
        assert streamed == choice.message.content + "\n"
