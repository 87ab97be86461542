"""What users stored with the release still opens: slot files, the model cache and the page's browser storage."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from pyllama import LLM, ConfigError
from pyllama.modelfile import open_model, resolve_model
from pyllama.server import ServerOptions, Service
from tests.released.records import RECORDS, SERVE, read
from tests.support.checkpoints import write_checkpoint
from tests.support.http import server_process
from tests.support.page import Page, serve_at_new_address
from tests.support.replies import random_prompt
from tests.support.tiny_models import CASES, write_model

SLOT_FILE = Path(__file__).parents[1] / "fixtures/slots/format-1.slot"
SLOT_MODEL = CASES["afmoe"].but({"attention.head_count_kv": 1})
SLOT_TOKENS = random_prompt("prompt", 150)[:66]
RELEASED_LOGPROBS = {301: -2.1667, 128: -2.2253, 298: -2.5190}  # what 80d881f answered after restoring that file


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    shutil.copy(SLOT_FILE, folder)
    model = write_model(SLOT_MODEL, folder / "model.gguf")
    flags = "-t 1 -c 512 -np 1 -ctk q8_0 -ctv f16 --api-key secret"
    with server_process("-m", model, "--slot-save-path", folder, *flags.split(), command=SERVE) as (_, client):
        yield client


def test_a_slot_file_of_format_1(client):
    def post(path, **body):
        return client.post(path, body, {"X-Api-Key": "secret"}).json()

    assert post("/slots/0?action=restore", filename=SLOT_FILE.name)["n_restored"] == len(SLOT_TOKENS)
    reply = post("/completion", prompt=[*SLOT_TOKENS, 5], n_predict=1, n_probs=3, temperature=0)
    top = {each["id"]: each["logprob"] for each in reply["completion_probabilities"][0]["top_logprobs"]}
    assert reply["timings"]["cache_n"] == len(SLOT_TOKENS)
    assert top == pytest.approx(RELEASED_LOGPROBS, abs=0.05)  # instruction sets and releases round differently


def write_cache(cache, sources):
    """Lays the files in `sources` out as the release did. A fact reads "path < source", "-> link" or "= lines"."""
    for fact in read("model_cache.txt")["files"]:
        name, how, what = fact.split(" ", 2)
        path = cache / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if how == "<":
            shutil.copy(sources / what, path)
        elif how == "->":
            path.symlink_to(what)
        else:
            path.write_text("\n".join(what.split()))


def write_sources(folder):
    write_checkpoint(folder)
    write_model("llama", folder / "m-Q4_K_M.gguf")
    write_model("llama", folder / "m-Q8_0.gguf", shard_tensors=20)
    return folder


RESOLVE = """
import json, sys
from pyllama.modelfile import open_model, resolve_model
for keywords in json.loads(sys.argv[1]):
    path = resolve_model(**keywords)
    assert open_model(path).parameters
    print(path)
"""


@pytest.mark.parametrize(
    ("variable", "below"), [("PYLLAMA_CACHE", ""), ("XDG_CACHE_HOME", "pyllama"), ("HOME", ".cache/pyllama")]
)
def test_a_model_cache_of_layout_1_opens_offline(tmp_path, variable, below):
    cache = tmp_path / "home" / below
    write_cache(cache, write_sources(tmp_path / "sources"))
    requests = dict(fact.split(" gives ") for fact in read("model_cache.txt")["requests"])
    environment = {name: value for name, value in os.environ.items() if "CACHE" not in name}
    environment |= {variable: str(tmp_path / "home"), "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, "-c", RESOLVE, f"[{','.join(requests)}]"]
    paths = subprocess.check_output(command, env=environment, text=True).splitlines()
    for path, pattern in zip(paths, requests.values(), strict=True):
        assert Path(path).match(str(cache / pattern))


def test_conversions_stay_in_the_folder_where_the_release_put_them(tmp_path, monkeypatch):
    """Anywhere else, those that the release made would be neither used nor removed."""
    monkeypatch.setenv("PYLLAMA_CACHE", str(tmp_path / "cache"))
    checkpoint = write_checkpoint(tmp_path / "tiny").resolve()
    path = resolve_model(checkpoint)
    assert path.parents[1] == tmp_path / "cache/converted" / hashlib.sha256(bytes(checkpoint)).hexdigest()[:16]
    assert (path.name, open_model(path).metadata["general.architecture"]) == ("tiny-Q8_0.gguf", "llama")


def test_the_variable_that_chooses_the_kernels(tiny_file, monkeypatch):
    monkeypatch.setenv("PYLLAMA_ISA", "portable")
    LLM(tiny_file("llama"), threads=1, context=64).close()
    monkeypatch.setenv("PYLLAMA_ISA", "abacus")
    with pytest.raises(ConfigError, match="abacus"):
        LLM(tiny_file("llama"), threads=1, context=64)


STORE = """
const [{ localStorage: values, conversations }, done] = arguments;
for (const name in values) localStorage.setItem(name, values[name]);
const opening = indexedDB.open("pyllama", 1);
opening.onupgradeneeded = () => {
  const table = opening.result.createObjectStore("conversations", { keyPath: "id" });
  for (const conversation of conversations) table.put(conversation);
};
opening.onsuccess = () => done(opening.result.close());
"""


@pytest.fixture
def page_url():
    with ExitStack() as stack:
        yield serve_at_new_address(stack, Service(ServerOptions(api_keys=["secret"])))


def test_the_pages_conversations_settings_and_drafts(page_url, browser):
    stored = json.loads((RECORDS / "browser.json").read_text())
    page = Page(browser)
    browser.get(f"{page_url}/health")  # the page's origin, without the page
    browser.execute_async_script(STORE, stored)
    page.open(page_url)
    page.shows("#conversations a", "Second chat", "First question")
    assert page.find("#draft").get_property("value") == "A new draft"

    page.press("First question")
    page.says("First question", "Another answer", "And then?", "Grüße 👋")
    assert page.find("#draft").get_property("value") == "An unsent draft"
    page.press("Previous version")
    page.says("First question", "An answer")
    page.find("#messages summary").click()
    page.wait(lambda: "Let me think" in page.find("#messages").text)

    page.press("Export")
    exported = json.loads(page.download("All conversations as JSON", "pyllama conversations.json"))
    stored["conversations"][0]["leaf"] = 1
    assert exported["conversations"] == stored["conversations"]
    page.reload()
    page.shows("#draft", "An unsent draft")

    page.press("Settings")
    settings = json.loads(stored["localStorage"]["pyllama / settings"])
    assert {name: page.find(f"#settings [name={name}]").get_property("value") for name in settings} == settings
    browser.get("about:blank")
    assert browser.faults() == []
