import re
from pathlib import Path

import pytest

from pyllama.server import page
from tests.support.http import Client

STATIC = Path(page.__file__).parent / "static"


def test_every_file_is_served_without_a_key_or_a_model(serve):
    client = Client(serve(model=None, api_keys=["secret"])[1])
    for file in STATIC.iterdir():
        reply = client.get("/" if file.name == "index.html" else f"/page/{file.name}")
        assert (reply.status, reply.body) == (200, file.read_bytes())
        policy = reply.headers["Content-Security-Policy"]
        assert "default-src 'none'" in policy and not re.search(r"unsafe|\*|http|data:", policy)
    client.get("/page/status").error(401, "authentication_error")


@pytest.mark.parametrize("name", ["", "absent.js", "index.html", "../files.py", "%2e%2e%2ffiles.py", "main.js%00"])
def test_nothing_else_is_served(serve, name):
    Client(serve()[1]).get(f"/page/{name}").error(404, "not_found_error")


def test_the_page_can_be_switched_off(serve):
    client = Client(serve(webui=False)[1])
    for path in ("/", "/page/main.js", "/page/status"):
        assert "--webui" in client.get(path).error(501, "not_supported_error")
    client.post("/page/render", {"items": []}).error(501, "not_supported_error")
