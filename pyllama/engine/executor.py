"""Computes one step: makes a batch of the scheduler's work, runs the decoder, and gives each task its rows.

All workers wait while this code runs, and the step has pushed it out of the caches. Each generator expression or NumPy
view then costs some 10 microseconds, so the path of a plain decode step avoids them.
"""

import time
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from pyllama.engine.config import EngineConfig
from pyllama.engine.drafts.speculator import Speculator
from pyllama.engine.kv.resume import States
from pyllama.engine.scheduler import Scheduler, Work
from pyllama.engine.startup.loaded_model import LoadedModel
from pyllama.engine.statistics import Statistics
from pyllama.engine.task import Rows, Task
from pyllama.native.limits import DECODE, PREFILL

# Tokens, their position, the rows wanted, page tables, and recurrent states.
Entry = tuple[list[int], int, int, Sequence[NDArray[np.int32]], States]


class Executor:
    """Only the engine's thread calls `step`. Any thread may call the other public methods."""

    def __init__(
        self, model: LoadedModel, scheduler: Scheduler[Task], statistics: Statistics, config: EngineConfig
    ) -> None:
        self._decoder = model.decoder
        self._mapped_files = model.mapped_files
        self._tuner = model.tuner
        self._scheduler = scheduler
        self._statistics = statistics
        self._speculator = Speculator(model, scheduler.cache, config) if config.drafts else None
        self._computing: list[Work[Task]] = []
        self._stopping = False

    def step(self, work: list[Work[Task]]) -> None:
        """The tasks must all want logits, or all hidden states. An abandoned step changes none of them."""
        # Drafts cannot pay in a step that reads a prompt, or that leaves some running task to another step.
        speculator = self._speculator if len(work) == len(self._scheduler.running) and _only_decodes(work) else None
        try:
            drafts = speculator.draft(work) if speculator else [[]] * len(work)
            batch, team, depth = self._make_batch(work, drafts)
            if self._tuner:
                self._tuner.prepare(team)
            rows, seconds = self._forward(work, batch, team)
        except MemoryError:  # the rows are all that a step allocates, so the task that wants the most gives way
            greediest = max(work, key=lambda item: item.sequence.rows_wanted(item.count))
            greediest.sequence.run_out_of_memory()
            return
        if rows is None:
            return
        self._statistics.count_step(work, drafts, seconds)
        drafted = sum(map(len, drafts))
        if speculator:
            speculator.record(len(work), drafted, depth, seconds)
        if self._tuner and team == DECODE:
            self._tuner.record(len(work), drafted, depth, seconds)
        first = 0
        for index, item in enumerate(work):
            count = batch[index][2]
            self._deliver(item, drafts[index], rows if len(work) == 1 else rows[first : first + count])
            first += count

    def abandon_unwanted_step(self) -> None:
        """End the running step after its current layer, if nobody waits for its result."""
        # If this comes late and hits the next step, that step is merely planned again.
        work = self._computing
        for item in work:
            if not (item.sequence.cancelled or self._stopping):
                return
        if work:
            self._decoder.cancel.set(True)

    def stop(self) -> None:
        """Abandon the running step and all later ones."""
        self._stopping = True
        self.abandon_unwanted_step()

    def _make_batch(self, work: list[Work[Task]], drafts: list[list[int]]) -> tuple[list[Entry], int, int]:
        """Also the team for it, and the sum of its sequences' lengths."""
        batch: list[Entry] = []
        team, depth = DECODE, 0
        for index, item in enumerate(work):
            task, start, draft = item.sequence, item.lease.computed, drafts[index]
            tokens = task.tokens[start : start + item.count] + draft
            states = self._scheduler.cache.prepare(item.lease, item.count, len(draft), task.rewindable)
            batch.append((tokens, start, task.rows_wanted(item.count) + len(draft), item.lease.tables, states))
            depth += start
            if item.count > 1:
                team = PREFILL
        return batch, team, depth

    def _forward(self, work: list[Work[Task]], batch: list[Entry], team: int) -> tuple[Rows | None, float]:
        """The rows, or None if the step was abandoned, and the seconds that the decoder took."""
        self._decoder.cancel.set(False)
        self._computing = work
        self.abandon_unwanted_step()  # a cancellation may have come since the step was planned
        try:
            self._mapped_files.check()  # reading one that was cut short would end the process
            started = time.perf_counter()
            rows = self._decoder.step(batch, team, work[0].sequence.wants_hidden_states)
            seconds = time.perf_counter() - started
            self._mapped_files.check()
        finally:
            self._computing = []
        return rows, seconds

    def _deliver(self, item: Work[Task], drafts: list[int], rows: Rows) -> None:
        """`rows` are those that the task wanted, and then one for each draft."""
        task = item.sequence
        known = len(task.tokens)
        wanted = len(rows) - len(drafts)
        self._scheduler.advance(task, item.count)
        task.report_progress()
        _give(task, rows[:wanted] if drafts else rows)
        # If the task has just chosen the very token that was drafted, that position is computed already.
        accepted = 0
        while accepted < len(drafts) and not (task.end or task.cancelled) and _has_chosen(task, drafts[accepted]):
            self._scheduler.advance(task, 1)
            task.accepted += 1
            _give(task, rows[wanted + accepted : wanted + accepted + 1])
            accepted += 1
        self._statistics.count_tokens(task, len(task.tokens) - known, accepted)


def _only_decodes(work: list[Work[Task]]) -> bool:
    for item in work:
        if item.sequence.gap != 1:
            return False
    return not work[0].sequence.wants_hidden_states


def _has_chosen(task: Task, token: int) -> bool:
    """A task with no gap has taken tokens back instead, so its last one is no new choice."""
    return task.gap == 1 and task.tokens[-1] == token


def _give(task: Task, rows: Rows) -> None:
    try:
        task.take_rows(rows)
    except MemoryError:
        task.run_out_of_memory()
