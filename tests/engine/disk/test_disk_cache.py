"""What the disk cache keeps and finds, on the fake model."""

import errno
import logging
import os
import shutil
import sqlite3
import stat
from contextlib import closing
from types import SimpleNamespace

import pytest

from pyllama.engine.disk import folder, loads, write_behind
from pyllama.engine.disk.folder import NAME, Folder
from pyllama.engine.kv.prefix_tree import CacheScope
from pyllama.errors import ConfigError
from tests.engine.kv.test_reuse import SYSTEM, cost, message
from tests.support.disk import DAMAGES, INDEX, PIECE, bytes_taken, engine_in, piece_files
from tests.support.fake_model import reply_to

PROMPT = SYSTEM + message(1, 100)
KINDS = [{"window": 0}, {"window": 10}, {"recurrent": True}]
every_kind = pytest.mark.parametrize("kind", KINDS, ids=str)


def warnings(caplog):
    return [record.message for record in caplog.records if record.levelno >= logging.WARNING]


@every_kind
@pytest.mark.parametrize("cache_bytes", [0, 2**24])
def test_the_next_turn_after_a_restart_computes_only_its_own_tokens(kind, cache_bytes, tmp_path):
    first = engine_in(tmp_path, **kind, cache_bytes=cache_bytes)
    call = first.submit(PROMPT, 9)
    first.run_once()
    first.run_helpers()
    first.run_once(20)  # the writer has not run, so without a cache in memory all is spilled
    first.stop()
    second = engine_in(tmp_path, **kind, cache_bytes=cache_bytes)
    assert cost(second, PROMPT + call.reply + message(2, 10)) == 11
    totals = second.loop.status().totals
    assert (totals.disk_tokens, totals.memory_tokens) == (len(PROMPT) + 8, 0)


@every_kind
def test_regenerate_and_a_new_chat_after_a_restart(kind, tmp_path):
    engine_in(tmp_path, **kind).run(PROMPT, 9)
    assert cost(engine_in(tmp_path, **kind), PROMPT) == 1
    assert cost(engine_in(tmp_path, **kind), SYSTEM + message(2, 30)) == 30


@pytest.mark.parametrize("window", [0, 10])
def test_an_edit_anywhere_computes_from_the_changed_token(window, tmp_path):
    engine_in(tmp_path, window=window).run(PROMPT, 1)
    for place in range(60, 66):
        assert cost(engine_in(tmp_path, window=window), [*PROMPT[:place], (PROMPT[place] + 1) % 8, 0]) == 2


@every_kind
def test_memory_gives_what_it_has_and_the_disk_the_rest(kind, tmp_path, caplog):
    engine_in(tmp_path, **kind).run(PROMPT, 1)
    engine = engine_in(tmp_path, **kind)
    engine.run(SYSTEM + message(2, 5), 1)
    with caplog.at_level(logging.INFO, "pyllama"):
        assert cost(engine, PROMPT) == 1
    assert "reusing 122 of 123 tokens (23 from memory, 99 from disk in " in caplog.text
    assert cost(engine, PROMPT) == 1 and engine.loop.status().totals.disk_tokens == 23 + 99


@every_kind
def test_a_kill_loses_little_and_sigterm_nothing(kind, tmp_path):
    for how, kept in {"kill": 64 if "recurrent" in kind else 88, "stop": 90}.items():
        engine = engine_in(tmp_path / how, **kind, step_tokens=18)
        engine.submit(PROMPT, 1)
        while engine.computed < 90:
            engine.run_once()
            engine.run_helpers()
        if how == "stop":
            engine.stop()
        assert cost(engine_in(tmp_path / how, **kind), PROMPT) == len(PROMPT) - kept


@pytest.mark.parametrize("other", [{"owner": "b"}, {"owner": "a", "cache_salt": "x"}, {}])
def test_another_key_or_scope_misses(other, tmp_path):
    engine_in(tmp_path).run(PROMPT, 1, owner="a")
    assert cost(engine_in(tmp_path), PROMPT, **other) == len(PROMPT)
    assert cost(engine_in(tmp_path, key=b"another"), PROMPT, owner="a") == len(PROMPT)
    assert cost(engine_in(tmp_path), PROMPT, owner="a") == 1


def test_bypassing_the_cache_neither_reads_nor_fills_the_disk(tmp_path):
    engine = engine_in(tmp_path)
    engine.run(PROMPT, 1, cache_prompt=False)
    assert not piece_files(tmp_path)
    engine.run(PROMPT, 1)
    assert cost(engine_in(tmp_path), PROMPT, cache_prompt=False) == len(PROMPT)


def test_a_shared_prefix_is_stored_once_and_a_longer_page_replaces_its_start(tmp_path):
    engine = engine_in(tmp_path, window=0)
    for prompt in (PROMPT[:81], PROMPT[:84], PROMPT[:80] + message(2, 8)):
        engine.run(prompt, 1)
    assert len(piece_files(tmp_path)) == 20 + 1 + 2


@pytest.mark.parametrize("window", [0, 10])
def test_the_least_recently_used_text_goes_first_and_from_its_end(window, tmp_path):
    def costs(*prompts):
        return [cost(engine_in(tmp_path, 50 * (2 if window else 1), window=window), prompt) for prompt in prompts]

    a, b, c = (message(seed, 80) for seed in range(3))
    assert costs(a, b, a, c, a, b) == [80, 80, 1, 80, 1, 40]


@every_kind
def test_of_a_text_that_is_larger_than_the_limit_the_start_is_kept(kind, tmp_path):
    long = message(0, 300)
    for _ in range(2):
        reused = len(long) - cost(engine_in(tmp_path, 50, **kind), long)
        assert bytes_taken(tmp_path) <= INDEX + 50 * PIECE
    assert reused == {"{'window': 0}": 200, "{'window': 10}": 100}.get(str(kind), 128)


def test_a_lower_limit_holds_from_the_start(tmp_path):
    engine_in(tmp_path, window=0).run(PROMPT, 1)
    engine = engine_in(tmp_path, 10, window=0)
    assert len(piece_files(tmp_path)) == 10 and cost(engine, PROMPT) == len(PROMPT) - 40


@every_kind
@pytest.mark.parametrize("damage", DAMAGES)
def test_damaged_files_are_misses_and_are_replaced(kind, damage, tmp_path):
    engine_in(tmp_path, **kind).run(PROMPT, 1)
    for place, path in enumerate(piece_files(tmp_path)):
        DAMAGES[damage](path, 7 * place)
    assert cost(engine_in(tmp_path, **kind), PROMPT) == len(PROMPT)
    assert cost(engine_in(tmp_path, **kind), PROMPT) == 1


def test_the_pages_before_a_damaged_one_are_used_and_it_is_removed(tmp_path):
    engine_in(tmp_path, window=0).run(PROMPT, 1)
    with Folder(tmp_path, 2**30).reading() as index:
        [path] = [tmp_path / NAME / entry.piece.digest.hex() for entry in index.entries() if entry.piece.page == 20]
    DAMAGES["flip"](path, -1)
    engine = engine_in(tmp_path, window=0)
    call = engine.submit(PROMPT, 1)
    while not call.end:
        engine.run_once()
        engine.helpers["disk-reader"].run()
    assert call.cached == 80 and not path.exists()


def test_unknown_entries_are_removed_and_other_files_are_left(tmp_path):
    engine_in(tmp_path).run(PROMPT, 1)
    unknown, others = tmp_path / NAME / ("a" * 64), [tmp_path / ("b" * 64), tmp_path / NAME / "notes.txt"]
    for path in (unknown, *others):
        path.write_text("text")
    assert cost(engine_in(tmp_path), PROMPT) == 1
    assert not unknown.exists() and all(path.exists() for path in others)


@pytest.mark.parametrize("fault", ["garbage", "version", "deleted"])
@pytest.mark.parametrize("running", [False, True])
def test_without_a_sound_index_the_cache_starts_anew(fault, running, tmp_path):
    engine_in(tmp_path).run(message(2, 200), 1)
    engine, index = engine_in(tmp_path) if running else None, tmp_path / NAME / "index.sqlite"
    if fault == "version":
        with closing(sqlite3.connect(index)) as connection:
            connection.execute("PRAGMA user_version = 2")
    else:
        index.write_text("garbage" * 1000) if fault == "garbage" else shutil.rmtree(index.parent)
    assert cost(engine or engine_in(tmp_path), PROMPT) == len(PROMPT)
    assert cost(engine_in(tmp_path), PROMPT) == 1 and len(piece_files(tmp_path)) == 2 * 31


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EROFS])
def test_a_disk_that_refuses_writes_gives_one_warning_and_is_still_read(number, tmp_path, monkeypatch, caplog):
    def refuse(path, flags):
        raise OSError(number, os.strerror(number))

    engine_in(tmp_path).run(PROMPT, 1)
    monkeypatch.setattr(folder, "_private", refuse)
    engine = engine_in(tmp_path)
    assert [cost(engine, prompt) for prompt in (message(2, 50), PROMPT, message(3, 50))] == [50, 1, 50]
    [warning] = warnings(caplog)
    assert os.strerror(number) in warning


def test_it_leaves_room_on_the_disk_and_by_default_takes_a_share(tmp_path, monkeypatch, caplog):
    def usage(_):
        return SimpleNamespace(total=2**40, free=folder.KEEP_FREE_BYTES + (10 - len(piece_files(tmp_path))) * PIECE)

    monkeypatch.setattr(shutil, "disk_usage", usage)
    assert Folder(tmp_path, None).limit == usage(tmp_path).free // 4
    engine = engine_in(tmp_path, window=0)
    engine.run(PROMPT, 1)
    engine.run(message(2, 50), 1)
    assert len(piece_files(tmp_path)) == 10 and len(warnings(caplog)) == 1


def test_a_disk_that_others_have_filled_loses_nothing(tmp_path, monkeypatch):
    engine_in(tmp_path).run(PROMPT, 1)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=2**40, free=0))
    Folder(tmp_path, None)
    assert cost(engine_in(tmp_path), PROMPT) == 1


def test_files_are_private_whatever_the_umask(tmp_path):
    before = os.umask(0)
    try:
        (tmp_path / NAME).mkdir()
        engine_in(tmp_path).run(PROMPT, 1)
    finally:
        os.umask(before)
    assert stat.S_IMODE((tmp_path / NAME).stat().st_mode) == 0o700
    assert {stat.S_IMODE(path.stat().st_mode) for path in (tmp_path / NAME).iterdir()} == {0o600}


def test_a_file_or_a_folder_of_another_user_is_refused(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    with pytest.raises(ConfigError, match="must be a folder"):
        Folder(tmp_path / "file", None)
    Folder(tmp_path, None)
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    with pytest.raises(ConfigError, match="not a folder of this user"):
        Folder(tmp_path, None)


def test_replies_go_on_while_the_disk_does_nothing_and_the_request_then_computes(tmp_path, monkeypatch, caplog):
    engine_in(tmp_path).run(PROMPT, 1)
    engine = engine_in(tmp_path)
    other, waiting = engine.submit([1], 30), engine.submit(PROMPT, 2)
    engine.run_once(30)
    assert other.end and not waiting.events
    monkeypatch.setattr(loads, "PATIENCE_SECONDS", 0)
    later = engine.submit(message(2, 50), 1)
    engine.run_once(20)
    assert (waiting.cached, waiting.reply) == (0, reply_to(PROMPT, 2)) and later.end
    assert len(warnings(caplog)) == 1


def test_a_disk_that_lags_takes_only_so_much_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(write_behind, "SPILL_BYTES", 10 * 4096)
    engine = engine_in(tmp_path, window=0, cache_bytes=0)
    engine.submit(PROMPT, 1)
    engine.run_once()
    engine.helpers["disk-reader"].run()
    engine.run_once(10)
    assert len(engine.cache.listener._spilled) == 10


@every_kind
def test_erasing_a_conversation_leaves_only_what_others_need(kind, tmp_path):
    engine = engine_in(tmp_path, **kind)
    other = SYSTEM + message(2, 40)
    slots = [engine.run(prompt, 5).end.slot for prompt in (other, PROMPT)]
    engine.cache.forget(engine.scheduler.slots.conversations[slots[1]])
    engine.stop()
    assert [cost(engine_in(tmp_path, **kind), prompt) for prompt in (PROMPT, other)] == [100, 1]


def test_what_follows_a_slot_file_of_another_build_is_not_written(tmp_path, caplog):
    engine = engine_in(tmp_path)
    engine.cache.listener.restoring(CacheScope(), b"key".hex())
    engine.cache.listener.restoring(CacheScope("a"), "")
    engine.run(PROMPT, 1, owner="a")
    assert not piece_files(tmp_path) and len(warnings(caplog)) == 1
    engine.run(PROMPT, 1)
    assert piece_files(tmp_path)
