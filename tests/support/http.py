"""A plain HTTP client that shows what is on the wire, and a server in a process of its own."""

import http.client
import json
import re
import subprocess
import sys
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

SCRIPTS = Path(sys.executable).parent


@dataclass
class Reply:
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    def json(self):
        assert self.status == 200, self.body
        return json.loads(self.body)

    def error(self, status, kind):
        """The message of an error that must have this status and type."""
        error = json.loads(self.body)["error"]
        assert (self.status, error["code"], error["type"]) == (status, status, kind), error
        return error["message"]

    def events(self):
        assert (self.status, self.headers["Content-Type"]) == (200, "text/event-stream"), self.body
        *frames, rest = self.body.decode().split("\n\n")
        assert rest == "" and all(frame.startswith("data: ") for frame in frames)
        return ["[DONE]" if frame == "data: [DONE]" else json.loads(frame[6:]) for frame in frames]


@dataclass
class Client:
    url: str

    def send(self, method, path, body=None):
        """Sends a request, and leaves the reply unread."""
        connection = http.client.HTTPConnection(self.url.removeprefix("http://"), timeout=60)
        connection.request(method, path, json.dumps(body).encode() if isinstance(body, dict) else body)
        return connection

    def get(self, path):
        return finish(self.send("GET", path))

    def post(self, path, body):
        return finish(self.send("POST", path, body))


def finish(connection):
    with closing(connection):
        response = connection.getresponse()
        return Reply(response.status, response.headers, response.read())


@contextmanager
def server_process(*flags, until="ready"):
    """The installed command on a free port, once its log has said `until`. Gives the process and a client."""
    command = [SCRIPTS / "pyllama-server", "--port", "0", *map(str, flags)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            log = ""
            while until not in log:
                line = process.stderr.readline()
                assert line, f"the server ended early:\n{log}"
                log += line
            yield process, Client(re.search(r"listening on (\S+)", log)[1])
        finally:
            process.kill()
