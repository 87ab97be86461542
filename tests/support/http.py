"""A plain HTTP client that shows what is on the wire, and a server in a process of its own."""

import http.client
import json
import re
import socket
import subprocess
import sys
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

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
        assert rest == ""
        return [_event(frame) for frame in frames if not frame.startswith(":")]


def _event(frame):
    name, data = re.fullmatch(r"(?:event: (.*)\n)?data: (.*)", frame).groups()
    event = data if data == "[DONE]" else json.loads(data)
    assert name is None or name == event["type"]
    return event


@dataclass
class Client:
    url: str

    def send(self, method, path, body=None, headers=None):
        """Sends a request, and leaves the reply unread."""
        url = urlsplit(self.url)
        connection = http.client.HTTPConnection(url.netloc, timeout=60)
        body = json.dumps(body).encode() if isinstance(body, dict) else body
        connection.request(method, url.path + path, body, headers or {})
        return connection

    def get(self, path, headers=None):
        return finish(self.send("GET", path, None, headers))

    def post(self, path, body, headers=None):
        return finish(self.send("POST", path, body, headers))

    def connect(self):
        """A bare socket, for what no HTTP library would send."""
        url = urlsplit(self.url)
        return socket.create_connection((url.hostname, url.port), timeout=60)


def receive(connection):
    """The next reply on a bare socket."""
    with closing(http.client.HTTPResponse(connection)) as response:
        response.begin()
        return Reply(response.status, response.headers, response.read())


def finish(connection):
    with closing(connection):
        response = connection.getresponse()
        return Reply(response.status, response.headers, response.read())


@contextmanager
def server_process(*flags, until="ready", command=(SCRIPTS / "pyllama-server",)):
    """The installed command on a free port, once its log has said `until`. Gives the process and a client."""
    command = [*command, "--port", "0", *map(str, flags)]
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
