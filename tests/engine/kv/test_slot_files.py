"""Saving, restoring and erasing, on the real engine."""

import os
import random
import shutil
import struct
import subprocess
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from pyllama.engine import engine as engine_module
from pyllama.engine import slot_store
from pyllama.engine.kv import slot_file
from pyllama.engine.startup.loaded_model import LoadedModel
from pyllama.errors import BusyError, RequestError
from pyllama.modelfile import open_model
from pyllama.modelfile.files import replacing
from pyllama.modelfile.fingerprint import fingerprint
from pyllama.models.overrides import Overrides
from pyllama.native.runtime import supported_isas
from tests.support.engine import make_decoder
from tests.support.replies import Reply, ask, open_engine, random_prompt
from tests.support.tiny_case import WIDTH
from tests.support.tiny_models import CASES, Q8_0, write_model

PROMPT, FOLLOW_UP = random_prompt("prompt", 150), random_prompt("follow-up", 9)
SAVED = len(PROMPT) + 19  # a reply's last token is never read

# Written by release 0.1 and never to be written again: users have files like it.
FORMAT_1 = Path(__file__).parents[2] / "fixtures/slots/format-1.slot"
FORMAT_1_MODEL = CASES["afmoe"].but({"attention.head_count_kv": 1})
FORMAT_1_SETTINGS = {"cache_type_k": "q8_0", "cache_type_v": "f16", "parallel": 1}
FORMAT_1_TOKENS = PROMPT[:66]


@pytest.fixture(autouse=True)
def a_page_at_a_time(monkeypatch):
    monkeypatch.setattr(slot_store, "PIECE_BYTES", 1)


def converse_and_save(engine, folder):
    """Gives the next turn's prompt."""
    first = ask(engine, PROMPT, 20)
    saved = engine.slots.save(first.slot, folder, "chat")
    assert (saved.tokens, saved.file_bytes) == (SAVED, (folder / "chat").stat().st_size)
    return PROMPT + first.ids + FOLLOW_UP


def state(engine):
    return engine.between_steps(lambda s: (s.slots.conversations.copy(), s.cache.allocator.used.copy()))


@pytest.mark.parametrize(
    ("name", "kv"),
    [
        ("step35", "q8_0"),
        ("afmoe", "f16"),
        ("llama", "f16"),
        ("mimo2", "q8_0"),
        ("mimo2", "f16"),
        ("minimax-m2", "f16"),
        ("minimax-m3", "q8_0"),
        ("gpt-oss", "q8_0"),
        ("glm-dsa-shared", "q8_0"),
        ("deepseek4", "q8_0"),
        ("qwen35moe", "q8_0"),
        ("step35", "q4_0"),
        ("minimax-m3", "q6_0"),
        ("mimo2", "bf16"),
        ("deepseek4", "q5_0"),
        ("qwen35moe", "q4_0"),
    ],
)
def test_a_conversation_goes_on_after_a_restart_with_the_same_bits(tiny_file, tmp_path, name, kv):
    settings = {"cache_type_k": kv, "cache_type_v": kv}
    with open_engine(tiny_file(name, Q8_0), **settings) as engine:
        turn = converse_and_save(engine, tmp_path)
        prompts = {SAVED: turn, len(PROMPT) - 1: PROMPT, 100: PROMPT[:100] + FOLLOW_UP}  # go on, regenerate, edit
        if engine.kv.state_bytes:  # it has no snapshot in mid-text
            prompts[0] = prompts.pop(100)
        expected = [ask(engine, prompt, 5).tokens for prompt in prompts.values()]
    with open_engine(tiny_file(name, Q8_0), **settings) as engine:
        assert engine.slots.restore(3, tmp_path, "chat").tokens == SAVED
        engine.slots.save(3, tmp_path, "again")
        replies = [ask(engine, prompt, 5) for prompt in prompts.values()]
    assert [reply.cached for reply in replies] == list(prompts) and replies[0].slot == 3
    assert [reply.tokens for reply in replies] == expected
    assert (tmp_path / "again").read_bytes() == (tmp_path / "chat").read_bytes()


@pytest.fixture(scope="module")
def path(tiny_file):
    return tiny_file("step35", Q8_0)


@pytest.fixture(scope="module")
def saved(path, tmp_path_factory):
    """A folder with the file "chat", the next turn's prompt, and the reply to that."""
    folder = tmp_path_factory.mktemp("slots")
    with open_engine(path) as engine:
        turn = converse_and_save(engine, folder)
        return folder, turn, ask(engine, turn, 5).tokens


@pytest.mark.parametrize("nodes", [2, 3])  # KV is split by head, and by page
def test_the_number_of_nodes_does_not_matter(path, saved, monkeypatch, nodes):
    def spread(*arguments):
        loaded = LoadedModel(*arguments)
        loaded.decoder = make_decoder(path, threads=nodes, nodes=nodes, pages=max(loaded.kv.capacity))
        return loaded

    folder, turn, expected = saved
    monkeypatch.setattr(engine_module, "LoadedModel", spread)
    with open_engine(path) as engine:
        engine.slots.restore(0, folder, "chat")
        reply = ask(engine, turn, 5)
    assert (reply.cached, reply.tokens) == (SAVED, expected)


@pytest.fixture(scope="module")
def format_1_model(tmp_path_factory):
    return write_model(FORMAT_1_MODEL, tmp_path_factory.mktemp("format-1") / "model.gguf")


def test_a_file_of_format_1_opens_on_every_instruction_set(format_1_model, isa, monkeypatch, caplog):
    # The kernels that computed the file give the expected reply. Each instruction set rounds q8_0 scores its own way.
    if "portable" not in supported_isas():
        pytest.skip("this build has no portable kernels")
    monkeypatch.setenv("PYLLAMA_ISA", "portable")
    with open_engine(format_1_model, **FORMAT_1_SETTINGS) as engine:
        new = ask(engine, [*FORMAT_1_TOKENS, 5], 1, temperature=0)
    monkeypatch.setenv("PYLLAMA_ISA", isa)
    with open_engine(format_1_model, **FORMAT_1_SETTINGS) as engine:
        assert engine.slots.restore(0, FORMAT_1.parent, FORMAT_1.name).tokens == len(FORMAT_1_TOKENS)
        restored = ask(engine, [*FORMAT_1_TOKENS, 5], 1, temperature=0)
    assert restored.cached == len(FORMAT_1_TOKENS)
    assert dict(restored.tokens[0].top_logprobs) == pytest.approx(dict(new.tokens[0].top_logprobs), abs=0.05)
    assert ("computed with the portable kernels" in caplog.text) == (isa != "portable")


def mutated(rng, data, header_end):
    at = rng.randrange(rng.choice([20, header_end, len(data)]))
    span = rng.choice([1, 4, 1000])
    return rng.choice(
        [
            data[:at] + bytes([data[at] ^ 1 << rng.randrange(8)]) + data[at + 1 :],
            data[:at] + rng.choice([rng.randbytes(span), bytes(span), b"\xff" * span]) + data[at + span :],
            data[:at] + data[at + span :],
            data[:at] + rng.randbytes(span) + data[at:],
            data[:at],
            data + data[at : at + span],
        ]
    )


def records_of(data):
    """The header and the two pages of the fixture, by the description in the docs."""
    header_end = 16 + struct.unpack_from("<I", data, 12)[0]
    page_end = header_end + 4 + 1 + 64 * 5 * (34 + 64)
    return [data[:header_end], data[header_end + 4 : page_end], data[page_end + 4 : -4]]


def with_checksums(records):
    sums = [zlib.crc32(b"".join(records[: count + 1])) for count in range(len(records))]
    return b"".join(record + struct.pack("<I", crc) for record, crc in zip(records, sums, strict=True))


def test_any_damage_is_refused_and_changes_nothing(format_1_model, tmp_path):
    rng, data = random.Random(0), FORMAT_1.read_bytes()
    with open_engine(format_1_model, **FORMAT_1_SETTINGS) as engine:
        ask(engine, FOLLOW_UP, 3)
        before = state(engine)
        for _ in range(400):
            if (damaged := mutated(rng, data, len(records_of(data)[0]))) != data:
                (tmp_path / "f").write_bytes(damaged)
                with pytest.raises(RequestError, match=r"^'f' (is damaged: |is not a slot file|has format \d+)"):
                    engine.slots.restore(0, tmp_path, "f")
        assert state(engine) == before


def test_a_strange_header_with_right_checksums_is_restored_or_refused(format_1_model, tmp_path):
    rng, data = random.Random(0), FORMAT_1.read_bytes()
    header, *pages = records_of(data)
    assert with_checksums([header, *pages]) == data
    words = [b"", b"0", b"-1", b"9" * 9, b"9" * 30, b".5", b",", b",7", b"null", b'"', b"[" * 5000, b"\xff"]
    restored = 0
    with open_engine(format_1_model, **FORMAT_1_SETTINGS) as engine:
        for _ in range(300):
            at = rng.randrange(rng.choice([16, len(header) - 40]), len(header))
            text = header[16:at] + rng.choice(words) + header[at + rng.randrange(2) :]
            (tmp_path / "f").write_bytes(with_checksums([header[:12] + struct.pack("<I", len(text)) + text, *pages]))
            try:
                restored += engine.slots.restore(0, tmp_path, "f").tokens == len(FORMAT_1_TOKENS)
            except RequestError as error:
                assert str(error).startswith("'f' ") and str(error).isprintable()
        assert 5 < restored < 150 and len(ask(engine, PROMPT, 3).ids) == 3


@pytest.mark.parametrize(
    ("model", "settings", "words"),
    [
        ("afmoe", {}, "another model"),
        ("step35", {"overrides": Overrides(rope_scale=2)}, "other RoPE flags"),
        ("step35", {"overrides": Overrides(override_kv={"step35.expert_used_count": 2})}, "--override-kv"),
        ("step35", {"cache_type_v": "q8_0"}, "-ctk f16 -ctv f16"),
        ("step35", {"context": 128}, f"{SAVED} tokens.*--ctx-size"),
        ("step35", {"cache_ram": 0}, "needs 1 MiB.*--cache-ram"),
    ],
)
def test_a_file_that_does_not_suit_the_server_is_refused(tiny_file, saved, model, settings, words):
    with open_engine(tiny_file(model, Q8_0), **settings) as engine:
        before = state(engine)
        with pytest.raises(RequestError, match=words):
            engine.slots.restore(0, saved[0], "chat")
        assert state(engine) == before


def test_the_fingerprint_follows_weights_and_settings_but_not_names_or_shards(tmp_path):
    def of(name, **changes):
        return fingerprint(open_model(write_model("llama", tmp_path / f"{name}.gguf", **changes)))

    plain = of("plain")
    assert of("renamed", shard_tensors=9, metadata={"general.name": "x", "tokenizer.chat_template": "x"}) == plain
    tuned = of("tuned", tensors={"blk.1.attn_norm.weight": np.ones(WIDTH, np.float32)})
    assert len({plain, tuned, of("stretched", metadata={"llama.rope.freq_base": 1e6})}) == 3


@pytest.fixture(scope="module")
def engine(path):
    with open_engine(path) as engine:
        yield engine


BAD_NAMES = ["", ".", "..", "../outside", "{outside}", "sub/chat", "..\\outside", ".hidden", "a\0b", "a\nb", "\ud800"]


@pytest.mark.parametrize("name", [*BAD_NAMES, "é" * 128, "link", "dangling", "loop", "sub", "pipe"], ids=ascii)
def test_only_a_file_in_the_folder_may_be_named(engine, saved, tmp_path, name):
    folder, outside = tmp_path / "slots", tmp_path / "outside"
    (folder / "sub").mkdir(parents=True)
    for copy in (outside, folder / "sub/chat"):
        shutil.copy(saved[0] / "chat", copy)
    (folder / "link").symlink_to(outside)
    (folder / "dangling").symlink_to(tmp_path / "absent")
    (folder / "loop").symlink_to("loop")
    os.mkfifo(folder / "pipe")

    def disk():
        return {path: (path.lstat().st_ino, path.lstat().st_size) for path in tmp_path.rglob("*")}

    before = disk(), state(engine)
    for action in (engine.slots.restore, engine.slots.save):
        with pytest.raises(RequestError):
            action(0, folder, name.format(outside=outside))
    assert (disk(), state(engine)) == before


def test_a_save_that_fails_leaves_the_older_file(path, tmp_path, monkeypatch):
    def fill_the_disk(*_):
        raise OSError(28, "No space left on device")

    with open_engine(path, parallel=1) as engine:
        converse_and_save(engine, tmp_path)
        older = (tmp_path / "chat").read_bytes()
        faults = [(fill_the_disk, RequestError, "No space"), (lambda *_: engine.slots.erase(0), BusyError, "cache")]
        for fault, error, words in faults:
            monkeypatch.setattr(slot_file.Writer, "add", fault)
            with pytest.raises(error, match=words):
                engine.slots.save(0, tmp_path, "chat")
            assert [file.read_bytes() for file in tmp_path.iterdir()] == [older]


def test_a_conversation_that_has_left_the_cache_is_not_saved_as_an_empty_one(path, tmp_path):
    with open_engine(path, cache_ram=0) as engine, pytest.raises(RequestError, match="--cache-ram"):
        converse_and_save(engine, tmp_path)
    assert not list(tmp_path.iterdir())


def test_an_empty_slot_is_saved_and_restored(path, tmp_path):
    with open_engine(path) as engine:
        assert engine.slots.save(0, tmp_path, "empty").tokens == engine.slots.restore(1, tmp_path, "empty").tokens == 0


def test_an_empty_slot_replaces_no_file_but_an_empty_one(path, saved, tmp_path):
    shutil.copy(saved[0] / "chat", tmp_path)
    (tmp_path / "foreign").write_bytes(b"another server's")
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    with open_engine(path) as engine:
        for file in before:
            with pytest.raises(RequestError, match="slot is empty"):
                engine.slots.save(0, tmp_path, file.name)
        assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before
        assert [engine.slots.save(0, tmp_path, "empty").tokens for _ in range(2)] == [0, 0]


KILLED_WRITER = """
import os, pathlib, sys
from pyllama.modelfile.files import replacing
with replacing(pathlib.Path(sys.argv[1])) as scratch:
    scratch.write_bytes(b"half")
    os.kill(os.getpid(), 9)
"""


def test_a_save_removes_what_killed_ones_left_but_not_what_running_ones_write(path, tmp_path):
    (tmp_path / "notes.partial").touch()
    with open_engine(path) as engine, replacing(tmp_path / "slow") as running:
        subprocess.run([sys.executable, "-c", KILLED_WRITER, tmp_path / "chat"], check=False)
        assert len(list(tmp_path.iterdir())) == 3
        converse_and_save(engine, tmp_path)
        assert {file.name for file in tmp_path.iterdir()} == {"chat", "notes.partial", running.name}


def test_erasing_keeps_what_another_slot_holds(path):
    with open_engine(path) as engine:
        branch = PROMPT[:70] + FOLLOW_UP * 9
        other = ask(engine, branch, 1)
        mine = ask(engine, PROMPT, 1)
        assert mine.slot != other.slot
        assert [engine.slots.erase(mine.slot) for _ in range(2)] == [len(PROMPT), 0]
        assert [ask(engine, prompt, 1).cached for prompt in (branch, PROMPT)] == [len(branch) - 1, 70]


def test_restores_and_replies_do_not_disturb_each_other(path, saved, tmp_path):
    folder, turn, expected = saved
    with open_engine(path) as engine, ThreadPoolExecutor(4) as pool:
        running = Reply(engine, turn, 40)
        restored = pool.map(lambda slot: engine.slots.restore(slot, folder, "chat").tokens, range(4))
        assert list(restored) == [SAVED] * 4
        assert running.wait().tokens[:5] == ask(engine, turn, 5).tokens == expected
