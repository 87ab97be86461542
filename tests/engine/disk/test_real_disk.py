"""The disk cache on the real engine, with its threads."""

import logging
import os
import shutil
from contextlib import ExitStack

import pytest

from pyllama import LLM, ConfigError
from pyllama.engine.disk import key, loads
from pyllama.models.overrides import Overrides
from pyllama.native.runtime import supported_isas
from tests.support.disk import bytes_taken, piece_files
from tests.support.draft_models import write_easy
from tests.support.replies import Reply, ask, open_engine, random_prompt
from tests.support.scripted_engine import PATIENCE
from tests.support.tiny_models import Q8_0

PROMPT, FOLLOW_UP = random_prompt("prompt", 300), random_prompt("follow-up", 9)


@pytest.fixture(autouse=True)
def a_patient_search(no_waiting, monkeypatch):
    monkeypatch.setattr(loads, "WRITER_SECONDS", PATIENCE)


@pytest.fixture(scope="module")
def path(tiny_file):
    return tiny_file("step35", Q8_0)


def cached(path, folder, **settings):
    with open_engine(path, cache_disk_path=folder, **settings) as engine:
        return ask(engine, PROMPT, 1).cached


@pytest.mark.parametrize(
    ("name", "kv"),
    [
        ("step35", "q8_0"),
        ("afmoe", "f16"),
        ("llama", "f16"),
        ("minimax-m3", "q8_0"),
        ("glm-dsa-shared", "q8_0"),
        ("deepseek4", "q8_0"),
        ("qwen35moe", "q8_0"),
        ("step35 heads", "f16"),
        ("qwen35moe heads", "f16"),
        ("qwen35moe heads", "q4_0"),
    ],
)
def test_a_hit_after_a_restart_has_the_bits_of_a_cold_run(tiny_file, tmp_path, name, kv):
    settings = {"cache_type_k": kv, "cache_type_v": kv}
    if name.endswith("heads"):
        path = write_easy(name.split()[0], tmp_path / "model.gguf", Q8_0)
        settings |= {"speculate": True, "draft_min": 2, "draft_max": 2}
    else:
        path = tiny_file(name, Q8_0)
    with open_engine(path, **settings, cache_disk_path=tmp_path) as engine:
        turn = PROMPT + ask(engine, PROMPT, 30).ids + FOLLOW_UP
        # An edit, and then each from where memory has got to in mid-page: regenerate, and the next turn.
        prompts = {0 if engine.kv.state_bytes else 101: PROMPT[:101] + FOLLOW_UP, 299: PROMPT, 329: turn}
    with open_engine(path, **settings, cache_ram=0) as engine:
        expected = [ask(engine, prompt, 5).tokens for prompt in prompts.values()]
    with open_engine(path, **settings, cache_disk_path=tmp_path, threads=2, ubatch=50) as engine:
        replies = [ask(engine, prompt, 5) for prompt in prompts.values()]
    assert [reply.cached for reply in replies] == list(prompts)
    assert [reply.tokens for reply in replies] == expected


def test_what_leaves_memory_is_found_at_once(path, tmp_path):
    with open_engine(path, cache_disk_path=tmp_path, cache_ram=0) as engine:
        first, second = ask(engine, PROMPT, 5), ask(engine, PROMPT, 5)
    assert (second.cached, second.tokens) == (299, first.tokens)


def test_whatever_decides_the_bits_is_in_the_key(path, tiny_file, tmp_path, monkeypatch):
    path = shutil.copy(path, tmp_path / "model.gguf")
    assert [cached(path, tmp_path), cached(path, tmp_path, context=2048)] == [0, 299]
    assert cached(tiny_file("afmoe", Q8_0), tmp_path) == 0
    assert cached(path, tmp_path, cache_type_v="q8_0") == 0
    assert cached(path, tmp_path, overrides=Overrides(rope_freq_base=777.0)) == 0
    with monkeypatch.context() as patch:
        patch.setattr(key, "__version__", "another")
        assert cached(path, tmp_path) == 0
    if len(supported_isas()) > 1:
        with monkeypatch.context() as patch:
            patch.setenv("PYLLAMA_ISA", "portable")
            assert cached(path, tmp_path) == 0
    assert cached(path, tmp_path) == 299
    os.utime(path, (1, 1))
    assert cached(path, tmp_path) == 0


def test_two_engines_share_a_folder_and_its_limit(path, tmp_path, caplog):
    prompts = [PROMPT[: 40 * index] + random_prompt(index, 150) for index in range(8)]
    with open_engine(path) as engine:
        expected = [ask(engine, prompt, 3).tokens for prompt in prompts]
    with ExitStack() as stack:
        settings = {"cache_disk_path": tmp_path, "cache_disk": 2, "cache_ram": 0}
        engines = [stack.enter_context(open_engine(path, **settings)) for _ in range(2)]
        for turn in range(2):
            replies = [Reply(engines[(index + turn) % 2], prompt, 3) for index, prompt in enumerate(prompts)]
            assert [reply.wait().tokens for reply in replies] == expected
    assert 2**20 < bytes_taken(tmp_path) <= 2 * 2**20
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


@pytest.mark.parametrize("saved_with_disk", [False, True])
def test_only_a_slot_file_of_the_same_key_reaches_the_disk(path, tmp_path, saved_with_disk):
    with open_engine(path, cache_disk_path=tmp_path / "first" if saved_with_disk else None) as engine:
        engine.slots.save(ask(engine, PROMPT, 1).slot, tmp_path, "chat")
    with open_engine(path, cache_disk_path=tmp_path) as engine:
        engine.slots.restore(0, tmp_path, "chat")
        assert ask(engine, PROMPT, 1).cached == 299
    assert bool(piece_files(tmp_path)) == saved_with_disk


def test_the_library_has_it_as_keywords(path, tmp_path):
    def reused(**settings):
        with LLM(path, context=1024, threads=1, cache_disk_path=tmp_path / "new" / "folder", **settings) as llm:
            return llm.generate(PROMPT, max_tokens=1).timings.cached_tokens

    assert [reused(), reused(cache_disk=0), reused(cache_disk=-1)] == [0, 0, 299]
    with pytest.raises(ConfigError, match="--cache-disk needs a folder"):
        LLM(path, cache_disk=100)
