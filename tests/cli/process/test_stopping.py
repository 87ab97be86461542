"""SIGTERM in each phase of the installed server, and its end after a failure."""

import http.server
import json
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager
from pathlib import Path

from tests.support.checkpoints import write_checkpoint
from tests.support.http import SCRIPTS, Client, finish, server_process
from tests.support.tiny_models import Q8_0


def stop(process):
    """The time allowed only tells an exit from a hang."""
    process.terminate()
    assert process.wait(30) == 0
    log = process.stderr.read()
    assert "Traceback" not in log and log.endswith("stopped\n")


@contextmanager
def stalled(stall, *flags):
    """The server, once it has called a `hang` that the statement `stall` has put into its code."""
    program = f"""
import signal, sys, time
from pyllama.cli.main import server_main

def hang(*_, **__):
    print(flush=True)
    time.sleep(600)

{stall}
sys.exit(server_main())
"""
    command = [sys.executable, "-c", program, "--port", "0", *map(str, flags)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def test_while_importing():
    with subprocess.Popen([SCRIPTS / "pyllama-server", "--port", "0"], stderr=subprocess.PIPE, text=True) as process:
        while "numpy" not in Path(f"/proc/{process.pid}/maps").read_text():
            assert process.poll() is None
            time.sleep(0.005)
        stop(process)


def test_while_downloading(tmp_path, monkeypatch):
    sending, ended, tokens = threading.Event(), threading.Event(), []

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self, size=1 << 20):
            self.send_response(200)
            for name, value in {"Content-Length": size, "ETag": '"e"', "X-Repo-Commit": "0" * 40}.items():
                self.send_header(name, str(value))
            self.end_headers()

        def do_GET(self):
            if "a/b" in self.path:  # the hub's library also asks things of its own
                tokens.append(self.headers["Authorization"])
            if self.path.startswith("/api/"):
                body = json.dumps({"id": "a/b", "sha": "0" * 40, "siblings": [{"rfilename": "m.gguf"}]}).encode()
                self.do_HEAD(len(body))
                self.wfile.write(body)
            else:
                self.do_HEAD()
                self.wfile.write(b"GGUF")
                sending.set()
                ended.wait()

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{hub.server_port}")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setenv("PYLLAMA_CACHE", str(tmp_path))
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        try:
            with server_process("-hf", "a/b", "-hft", "made-up", until="listening") as (process, _):
                assert sending.wait(60)
                stop(process)
        finally:
            ended.set()
            hub.shutdown()
    assert set(tokens) == {"Bearer made-up"}
    assert list(tmp_path.rglob("*.gguf")) == [] and not (tmp_path / "resolved").exists()


def test_while_converting(tmp_path, monkeypatch):
    monkeypatch.setenv("PYLLAMA_CACHE", str(tmp_path / "cache"))
    write_checkpoint(tmp_path / "model")
    with stalled("import os; os.fsync = hang", "-m", tmp_path / "model") as process:
        process.stdout.readline()
        assert list(tmp_path.glob("cache/**/*.partial"))
        stop(process)
    assert [path.name for path in tmp_path.glob("cache/**/*") if path.is_file()] == ["lock"]


def test_while_loading_in_code_that_no_signal_interrupts(tiny_file):
    stall = """
from pyllama.cli.process import stopping
from pyllama.engine.startup import loaded_model
stopping.GRACE_SECONDS = 0
loaded_model.load_weights = lambda *_, **__: (signal.pthread_sigmask(signal.SIG_BLOCK, [15]), hang())
"""
    with stalled(stall, "-m", tiny_file("llama", Q8_0)) as process:
        process.stdout.readline()
        stop(process)


def test_while_a_worker_tokenizes(tiny_file):
    stall = """
from pyllama.text import Tokenizer
encode = Tokenizer.encode
Tokenizer.encode = lambda self, text, **options: hang() if text == "long" else encode(self, text, **options)
"""
    with stalled(stall, "-m", tiny_file("llama", Q8_0)) as process:
        ready = next(line for line in process.stderr if "ready" in line)
        with socket.create_connection(("127.0.0.1", int(ready.rpartition(":")[2]))) as client:
            client.sendall(b'POST /tokenize HTTP/1.1\r\nHost: x\r\nContent-Length: 18\r\n\r\n{"content":"long"}')
            process.stdout.readline()
            stop(process)


def test_the_disk_cache_is_flushed_though_that_takes_longer_than_the_grace(tiny_file, tmp_path):
    slow_disk = """
from pyllama.cli.process import stopping
from pyllama.engine.disk import folder
stopping.GRACE_SECONDS = 2
private = folder._private
folder._private = lambda *arguments: time.sleep(0.15) or private(*arguments)
"""
    flags = "-m", tiny_file("llama", Q8_0), "-t", 1, "-c", 2048, "--metrics", "--cache-disk-path", tmp_path
    body = {"prompt": [5, 6, 7] * 400, "n_predict": 3, "n_probs": 3, "seed": 1}
    with stalled(slow_disk, *flags) as process:
        cold = Client(next(line for line in process.stderr if "ready" in line).split()[-1]).post("/completion", body)
        stop(process)
    with server_process(*flags) as (process, client):
        warm = client.post("/completion", body).json()
        assert warm["timings"]["cache_n"] == 1199
        assert warm["completion_probabilities"] == cold.json()["completion_probabilities"]
        assert 'pyllama:reused_tokens_total{source="disk"} 1199.0' in client.get("/metrics").body.decode()
        assert "(1199 from disk in " in next(line for line in process.stderr if "reusing" in line)


def test_a_failed_engine_ends_the_process_with_a_failure_though_a_worker_is_stuck(tiny_file):
    stall = """
from pyllama.cli.process import stopping
from pyllama.engine.executor import Executor
from pyllama.text import Tokenizer
stopping.GRACE_SECONDS = 0.5
Executor.step = lambda *_: 1 / 0
decode = Tokenizer.decode
Tokenizer.decode = lambda self, ids, **how: hang() if ids == [7] else decode(self, ids, **how)
"""
    with stalled(stall, "-m", tiny_file("llama", Q8_0)) as process:
        client = Client(next(line for line in process.stderr if "ready" in line).split()[-1])
        with closing(client.send("POST", "/detokenize", {"tokens": [7]})):
            process.stdout.readline()
            assert "the engine has failed" in client.post("/completion", {"prompt": "x"}).error(500, "server_error")
            assert process.wait(30) == 1
        assert "pyllama: the engine has failed: ZeroDivisionError" in process.stderr.read()


def test_while_reading_a_prompt_and_streaming(tiny_file):
    flags = "-m", tiny_file("llama", Q8_0), "-t", 1, "-c", 200_000, "--ignore-eos"
    with server_process(*flags) as (process, client):
        prompts = "x", [5] * 100_000
        streams = [
            client.send("POST", "/completion", {"prompt": p, "stream": True, "return_progress": True}) for p in prompts
        ]
        for stream in streams:
            stream.sock.recv(1, socket.MSG_PEEK)  # waits for the reply to begin
        process.send_signal(signal.SIGINT)  # a second signal must not cut the streams' ends off
        stop(process)
        for stream in streams:
            assert "shutting down" in finish(stream).events()[-1]["error"]["message"]
