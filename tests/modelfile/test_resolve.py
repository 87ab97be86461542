import os
import resource
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from pyllama.errors import ConfigError, ModelError
from pyllama.modelfile import open_model, resolve_model
from pyllama.modelfile.convert import writer
from tests.support.checkpoints import write_checkpoint
from tests.support.gguf_files import write_gguf


@pytest.fixture
def folder(tmp_path):
    return write_checkpoint(tmp_path / "tiny")


def files_in(cache):
    return [path for path in cache.rglob("*") if path.is_file() and path.name != "lock"]


def test_a_file_is_itself_even_as_a_link(tmp_path, monkeypatch):
    (tmp_path / "link.gguf").symlink_to(write_gguf(tmp_path / "blob")[0])
    monkeypatch.setenv("HOME", str(tmp_path))
    assert resolve_model(tmp_path / "link.gguf") == resolve_model("~/link.gguf") == tmp_path / "link.gguf"


def test_a_folder_of_gguf_files(tmp_path):
    with pytest.raises(ModelError, match="holds neither"):
        resolve_model(tmp_path)
    shards = write_gguf(tmp_path / "big.gguf", per_shard=2)
    for companion in ("mmproj-F16.gguf", "imatrix.gguf", "._big.gguf"):
        (tmp_path / companion).touch()
    assert resolve_model(tmp_path) == shards[0]
    write_gguf(tmp_path / "other.GGUF")
    with pytest.raises(ModelError, match=r"several models.*big-00001-of-00002.gguf, other.GGUF$"):
        resolve_model(tmp_path)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({}, "no model was named"),
        ({"model": "a.gguf", "hf_repo": "a/b"}, "name only one"),
        ({"hf_file": "a.gguf"}, "without its repository"),
        ({"hf_repo": "nameless"}, "OWNER/NAME"),
        ({"hf_repo": "../up"}, "OWNER/NAME"),
    ],
)
def test_contradictory_arguments(arguments, cause):
    with pytest.raises(ConfigError, match=cause):
        resolve_model(**arguments)


def test_a_checkpoint_is_converted_once_silently_and_again_when_it_changes(folder, cache, capfd):
    with ThreadPoolExecutor(3) as pool:
        ((path, _),) = set(pool.map(lambda _: (found := resolve_model(folder), found.stat().st_ino), range(3)))
    assert path.name == "tiny-Q8_0.gguf" and files_in(cache) == [path]
    assert open_model(path).tensors["output.weight"].type.name == "Q8_0"
    assert capfd.readouterr() == ("", "")
    (folder / "chat_template.jinja").write_text("edited")
    newer = resolve_model(folder, show_progress=True)
    assert open_model(newer).metadata["tokenizer.chat_template"] == "edited"
    assert files_in(cache) == [newer]
    assert "Converting to Q8_0" in capfd.readouterr().err


def test_the_default_cache(folder, tmp_path, monkeypatch):
    monkeypatch.delenv("PYLLAMA_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    assert resolve_model(folder).is_relative_to(tmp_path / "xdg" / "pyllama")


def test_a_cache_that_cannot_be_written(folder, cache):
    cache.touch()
    with pytest.raises(ModelError, match="set PYLLAMA_CACHE"):
        resolve_model(folder)


def test_too_little_space_is_noticed_beforehand(folder, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    with pytest.raises(ModelError, match="free some space"):
        resolve_model(folder)


@pytest.mark.parametrize("limit", [500, 20_000])  # in the header, in the data
def test_a_disk_that_fills_leaves_nothing(folder, cache, limit):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(ModelError, match="File too large"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, before[1]))
        try:
            resolve_model(folder)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert files_in(cache) == []


def test_ctrl_c_leaves_nothing(folder, cache, monkeypatch):
    monkeypatch.setattr(writer, "_encode", lambda *args: signal.default_int_handler(signal.SIGINT, None))
    with pytest.raises(KeyboardInterrupt):
        resolve_model(folder)
    assert files_in(cache) == []


def test_a_killed_conversion_is_redone(folder, cache):
    script = (
        "import os, sys, gguf; from pyllama.modelfile import resolve_model; "
        "gguf.quantize = lambda *args: os.kill(os.getpid(), 9); resolve_model(sys.argv[1])"
    )
    assert subprocess.run([sys.executable, "-c", script, folder]).returncode == -signal.SIGKILL
    assert [path.suffix for path in files_in(cache)] == [".partial"]
    path = resolve_model(folder)
    assert len(open_model(path).tensors) == 21
    assert os.listdir(path.parent) == [path.name]


def test_local_models_do_not_import_the_hub_client(folder):
    script = "import sys, pyllama.modelfile as m; m.resolve_model(sys.argv[1]); print('huggingface_hub' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script, folder], text=True) == "False\n"
