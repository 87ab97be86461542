import re
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import pyllama
from pyllama import LLM, ConfigError, ContextOverflowError, EngineError, ModelError, RequestError
from tests.support.scripted_engine import ScriptedEngine
from tests.support.tiny_models import EOS, write_model

ROOT = Path(__file__).parents[1]
HI = [{"role": "user", "content": "Hi"}]
STEADY = {"max_tokens": 16, "seed": 1, "ignore_eos": True}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_model("step35", tmp_path_factory.mktemp("llm") / "tiny.gguf")


@pytest.fixture(scope="module")
def llm(path):
    with LLM(path, context=512, threads=1, parallel=2) as llm:
        yield llm


@pytest.fixture
def scripted(path, monkeypatch):
    """An LLM whose replies never end by themselves, and its engine."""
    engine = ScriptedEngine(path)
    engine.text, engine.ending = "AB", None
    monkeypatch.setattr("pyllama.llm.Engine", lambda *_: engine)
    with LLM(path) as llm:
        yield llm, engine


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=60, check=True)


def test_text_ids_and_streams_agree(llm):
    reply = llm.generate("the rain", **STEADY)
    ids = llm.tokenize("the rain", add_special=True)
    assert (len(reply.tokens), reply.finish_reason, reply.logprobs) == (16, "length", [])
    assert (reply.timings.prompt_tokens, reply.timings.generated_tokens) == (len(ids), 16)
    assert reply.text == llm.detokenize(reply.tokens, special=False)
    assert llm.generate(np.array(ids), **STEADY).tokens == reply.tokens
    with llm.stream(ids, **STEADY) as stream:
        pieces = list(stream)
    assert all(pieces) and "".join(pieces) == reply.text == stream.result().text


def test_chat_uses_the_template(llm):
    expected = llm.generate("<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n", **STEADY)
    assert llm.chat(HI, **STEADY).tokens == expected.tokens
    assert "".join(llm.stream_chat(HI, **STEADY)) == expected.text


def test_endings(llm):
    letter = 3 + ord("A")
    stopped = llm.generate("x", logit_bias={letter: 100}, stop="AAA")
    assert (stopped.text, stopped.tokens, stopped.finish_reason, stopped.stop_string) == (
        "",
        [letter] * 3,
        "stop",
        "AAA",
    )
    ended = llm.generate("x", logit_bias={EOS: 100}, temperature=None)
    assert (ended.text, ended.tokens, ended.finish_reason) == ("", [EOS], "eos")


def test_log_probs(llm):
    reply = llm.generate("x", max_tokens=3, temperature=0, top_logprobs=2)
    assert [top[0] for top in reply.top_logprobs] == list(zip(reply.tokens, reply.logprobs, strict=True))
    assert [len(top) for top in reply.top_logprobs] == [2, 2, 2]


def test_threads_share_a_model(llm):
    def reply(index):
        return llm.generate(f"prompt {index}", **STEADY).tokens

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(reply, range(6))) == [reply(index) for index in range(6)]


@pytest.mark.parametrize(
    ("prompt", "options", "error", "words"),
    [
        ([5] * 512, {}, ContextOverflowError, "512"),
        (b"bytes", {}, RequestError, "prompt"),
        (None, {}, RequestError, "prompt"),
        (["a", "b"], {}, RequestError, "prompt"),
        ([1.5], {}, RequestError, "prompt"),
        ("x", {"top_p": 7}, RequestError, "top_p"),
        ("x", {"max_tokens": -2}, RequestError, "max_tokens"),
        ("x", {"max_tokens": "5"}, RequestError, "max_tokens"),
        ("x", {"top_logprobs": 1.5}, RequestError, "log-probs"),
        ("x", {"stop": 5}, RequestError, "stop"),
        ("x", {"temprature": 1}, TypeError, "temprature"),
    ],
)
def test_bad_requests(llm, prompt, options, error, words):
    with pytest.raises(error, match=words):
        llm.generate(prompt, **options)
    assert len(llm.generate("x", **STEADY).tokens) == 16


def test_bad_settings(path, tmp_path):
    with pytest.raises(ModelError, match="absent"):
        LLM(tmp_path / "absent.gguf")
    with pytest.raises(ConfigError, match="threads"):
        LLM(path, threads=0)
    with pytest.raises(TypeError, match="n_ctx"):
        LLM(path, n_ctx=5)


def test_closing_the_model_ends_its_streams(path):
    loaded = []
    with LLM(path, threads=1, on_load=lambda done, total: loaded.append(done / total)) as llm:
        stream = llm.stream("x", ignore_eos=True)
    assert loaded[-1] == 1
    assert stream.result().finish_reason == "cancelled"
    with pytest.raises(EngineError, match="closed"):
        llm.generate("x")
    llm.close()


def test_closing_a_stream_cancels(scripted):
    llm, _ = scripted
    with llm.stream("x") as stream:
        assert next(stream) == "A"
    assert list(stream) == []
    assert (stream.result().text, stream.result().finish_reason) == ("AB", "cancelled")


def test_dropping_a_stream_cancels(scripted):
    llm, engine = scripted
    assert next(llm.stream("x")) == "A"
    assert engine.next_ticket().cancelled.is_set()


def test_ctrl_c_cancels(scripted):
    llm, engine = scripted
    stream = llm.stream("x")
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.2, signal.pthread_kill, [threading.get_ident(), signal.SIGINT]).start()
        stream.result()
    assert engine.next_ticket().cancelled.is_set()


def test_a_failure_is_raised(scripted):
    llm, engine = scripted
    engine.ending = EngineError("a step failed")
    stream = llm.stream("x")
    for read in (list, pyllama.Stream.result):
        with pytest.raises(EngineError, match="a step failed"):
            read(stream)


def test_a_program_may_end_in_mid_reply_and_nothing_is_printed(path):
    code = "import sys, pyllama; stream = pyllama.LLM(sys.argv[1]).stream('x', ignore_eos=True); next(stream)"
    run = python("-c", code, path)
    assert run.stdout + run.stderr == ""


def test_the_example(path):
    assert re.search(
        r"\n\[\d+ tokens, ended by (eos|length)\]\n$", python(ROOT / "examples/stream_chat.py", path).stdout
    )


def test_importing_is_light():
    assert python("-c", "import sys, pyllama; print({'numpy', 'aiohttp'} & set(sys.modules))").stdout == "set()\n"


def test_every_public_name_exists_and_is_documented():
    page = (ROOT / "docs/library.md").read_text()
    for name in pyllama.__all__:
        assert getattr(pyllama, name) and f"`{name}" in page
