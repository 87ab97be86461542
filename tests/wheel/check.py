"""The wheel, installed with nothing else outside the checkout. Too slow for every run: use `make test-wheel`."""

import re
import subprocess
import sys
import urllib.request
from pathlib import Path

import openai
import pytest

ROOT = Path(__file__).parents[2]

pytestmark = pytest.mark.timeout(1800)


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", folder, ROOT], check=True)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder / "env"], check=True)
    pip += ["--python", folder / "env/bin/python"]
    subprocess.run([*pip, "install", "--no-compile", *folder.glob("*.whl")], check=True)
    return folder / "env/bin"


def test_it_serves_a_model_and_its_page(installed, tiny_file):
    command = [installed / "pyllama-server", "-m", tiny_file("step35"), "--port", "0"]
    with subprocess.Popen(command, cwd=installed, stderr=subprocess.PIPE, text=True) as server:
        try:
            ready = next(line for line in server.stderr if "ready" in line)
            url = re.search(r"http://[\d.:]+", ready)[0]
            with openai.OpenAI(base_url=f"{url}/v1", api_key="none") as client:
                reply = client.chat.completions.create(
                    model="any",
                    messages=[{"role": "user", "content": "Hello"}],
                    max_tokens=5,
                    extra_body={"grammar": 'root ::= "yes"'},
                )
            assert reply.choices[0].message.content == "yes"
            for file in (ROOT / "pyllama/server/page/static").iterdir():
                with urllib.request.urlopen(url + ("/" if file.suffix == ".html" else f"/page/{file.name}")) as page:
                    assert page.read() == file.read_bytes()
        finally:
            server.terminate()
    assert server.returncode == 0


def test_ray_is_left_out(installed):
    result = subprocess.run([installed / "pyllama", "cluster", "-m", "model.gguf"], capture_output=True, text=True)
    assert result.returncode != 0
    assert "[ray]" in result.stderr
