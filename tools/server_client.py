"""A pyllama server on a loopback port, and a client that notes when each token arrives."""

import http.client
import json
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
from prometheus_client.parser import text_string_to_metric_families


@dataclass(frozen=True)
class Streamed:
    arrivals: list[float]  # of each token, in seconds after the request was sent
    text: str
    timings: dict[str, float]

    @property
    def speed(self) -> float:
        """Tokens a second, as the client sees them, from the first to the last."""
        return (len(self.arrivals) - 1) / (self.arrivals[-1] - self.arrivals[0])


@dataclass(frozen=True)
class Server:
    address: str
    process: psutil.Process

    @contextmanager
    def post(self, path: str, body: object) -> Iterator[http.client.HTTPResponse]:
        with closing(http.client.HTTPConnection(self.address)) as connection:
            connection.request("POST", path, json.dumps(body), {"Content-Type": "application/json"})
            with connection.getresponse() as response:
                yield response

    def metric(self, name: str) -> float:
        with closing(http.client.HTTPConnection(self.address)) as connection:
            connection.request("GET", "/metrics")
            families = text_string_to_metric_families(connection.getresponse().read().decode())
            return next(family.samples[0].value for family in families if family.name == name)

    def complete(self, prompt: str | list[int], tokens: int, **fields: Any) -> Streamed:
        arrivals: list[float] = []
        started, text = time.perf_counter(), ""
        with self.post("/completion", {"prompt": prompt, "n_predict": tokens, "stream": True, **fields}) as response:
            for event in (json.loads(line[6:]) for line in response if line.startswith(b"data: ")):
                text += event["content"]
                if event["stop"]:
                    return Streamed(arrivals, text, event["timings"])
                arrivals += [time.perf_counter() - started] * len(event["tokens"])
            sys.exit(f"a request failed with status {response.status}")


@contextmanager
def serve(*flags: object) -> Iterator[Server]:
    command = [
        sys.executable,
        "-m",
        "pyllama",
        "serve",
        "--host",
        "127.0.0.1",
        "--port",
        "0",
        "--metrics",
        *map(str, flags),
    ]
    with tempfile.NamedTemporaryFile() as log, subprocess.Popen(command, stderr=log) as process:
        try:
            while not re.search(r"\bready\b", text := Path(log.name).read_text(errors="replace")):
                if process.poll() is not None:
                    sys.exit(f"the server did not start:\n{Path(log.name).read_text(errors='replace')[-2000:]}")
                time.sleep(0.1)
            yield Server(re.findall(r"listening on http://([\d.:]+)", text)[0], psutil.Process(process.pid))
        finally:
            process.terminate()
