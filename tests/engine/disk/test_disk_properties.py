"""The scheduler's property test, with a disk that lags, restarts, kills, damaged files and reading ahead."""

import os
import shutil
from contextlib import suppress
from unittest.mock import patch

import pytest

from pyllama.engine import read_ahead
from pyllama.engine.disk import folder, loads, write_behind
from pyllama.engine.disk.folder import NAME
from tests.engine.test_scheduler_properties import Trial, run_trials
from tests.support.disk import DAMAGES, INDEX, PIECE, bytes_taken, disk_in, flip, piece_files
from tests.support.fake_model import END, PAGE_BYTES, FakeEngine

SEEDS = range(12)


class Killed(BaseException):
    pass


class DiskTrial(Trial):
    def __init__(self, seed, recurrent, parent):
        self.parent, self.pieces = parent, [3, 20, 80, 1000][seed % 4]
        super().__init__(seed, recurrent, disk=disk_in(parent, self.pieces), read_ahead=True)
        self.next_prompts = []

    def actions(self):
        actions = super().actions() | {self.write: 6, self.next_turn: 2}
        return actions | {self.restart: 1, self.kill: 1, self.damage: 1.5, self.lose_index: 0.1}

    def audit(self):
        super().audit()
        assert bytes_taken(self.parent) <= INDEX + self.pieces * PIECE

    def more_fields(self, prompt):
        following = [*prompt[: self.random.randint(1, len(prompt)) // 2], *self.random.choices(range(3, 7), k=6), END]

        def next_prompt(text):
            self.next_prompts.append(following + [int(digit) for digit in text[-3:]])
            return self.next_prompts[-1], [len(following)]

        return {"next_prompt": next_prompt}

    def next_turn(self):
        self.rest()
        if self.next_prompts and len(self.next_prompts[-1]) + 2 < self.engine.shape.context:
            self.calls.append(self.engine.submit([*self.next_prompts[-1], 3, END], 5))

    def step(self):
        for _ in range(self.random.randint(1, 4)):
            self.engine.run_once()
            if self.random.random() < 0.7:
                self.read()

    def write(self):
        self.engine.helpers["disk-writer"].run(self.random.choice([1, 3, None]))

    def read(self):
        self.engine.helpers["disk-reader"].run(self.random.choice([1, None]))

    def rest(self):
        """It may leave reading ahead unfinished."""
        self.engine.finish()
        for _ in range(self.random.randint(3, 8)):
            self.engine.run_once()
            self.engine.helpers["read-ahead"].run()

    def finish(self):
        self.engine.finish()
        self.engine.rest()

    def restart(self):
        self._replace_engine(self.engine.stop)

    def kill(self):
        """At the moment when the writer has opened a file, if it gets to one."""

        def killed(path, flags):
            descriptor = private(path, flags)
            if len(os.path.basename(path)) == 64 and self.random.random() < 0.3:
                os.close(descriptor)
                self.seen["killed"] += 1
                raise Killed
            return descriptor

        def stop():
            writer = self.engine.helpers["disk-writer"]
            with patch.object(folder, "_private", killed), suppress(Killed):
                writer.run(self.random.randint(0, 5))
            writer.close = lambda: None
            self.engine.stop()

        private = folder._private
        self._replace_engine(stop)

    def _replace_engine(self, stop):
        while not all(embedding.answer.done() for embedding, _ in self.embeddings):
            self.engine.finish()
        self.cancelled.update(self.calls)
        stop()
        self.count()
        self.restoring.clear()
        self.engine = FakeEngine(**self.settings, disk=disk_in(self.parent, self.pieces), read_ahead=True)

    def damage(self):
        files = piece_files(self.parent)
        for path in self.random.sample(files, min(len(files), self.random.choice([1, 1, 10]))):
            self.random.choice(list(DAMAGES.values()))(path, self.random.randrange(1000))
            self.seen["damaged"] += 1

    def lose_index(self):
        index = self.parent / NAME / "index.sqlite"
        if index.exists():
            self.random.choice([index.unlink, lambda: flip(index, 3), lambda: shutil.rmtree(index.parent)])()


@pytest.mark.parametrize("recurrent", [False, True])
def test_every_reply_equals_its_cold_run_and_neither_limit_is_passed(recurrent, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(loads, "LEAST_TOKENS", 1)
    monkeypatch.setattr(read_ahead, "IDLE_SECONDS", 0)
    monkeypatch.setattr(write_behind, "SPILL_BYTES", 40 * PAGE_BYTES[0])
    monkeypatch.setattr(write_behind, "MAX_JOBS", 12)
    seen = run_trials(lambda seed: DiskTrial(seed, recurrent, tmp_path / str(seed)), SEEDS)
    for kind, least in {"disk": 100, "ahead": 10, "killed": 3, "damaged": 20}.items():
        assert seen[kind] >= least, seen
    assert "cannot keep all" not in caplog.text
