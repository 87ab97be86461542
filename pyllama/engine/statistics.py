"""Counts what the engine does. Only the engine's thread writes here."""

from pyllama.engine.request import Done
from pyllama.engine.scheduler import Work
from pyllama.engine.status import RequestStatus, Totals
from pyllama.engine.task import Task


class Statistics:
    def __init__(self, slots: int) -> None:
        self.totals = Totals()
        self.last_requests: list[RequestStatus | None] = [None] * slots  # what ended last in each slot

    def count_step(self, work: list[Work[Task]], drafts: list[list[int]], seconds: float) -> None:
        """Call it before the tasks advance."""
        totals = self.totals
        prefills = 0
        for item, draft in zip(work, drafts, strict=True):
            task = item.sequence
            if task.gap > 1 or not task.generated:  # a preempted reply that computes its tokens again counts too
                prefills += 1
                totals.prompt_tokens += item.count
                if not task.steps:
                    totals.cached_tokens += task.cached
                    totals.disk_tokens += task.from_disk
                    totals.read_ahead_tokens += task.read_ahead
            task.steps += 1
            task.drafted += len(draft)
            totals.drafted_tokens += len(draft)
        if prefills:
            totals.prompt_seconds += seconds
        if prefills < len(work):
            totals.generated_seconds += seconds
        totals.steps += 1
        totals.sequence_steps += len(work)

    def count_tokens(self, task: Task, new_tokens: int, accepted_drafts: int) -> None:
        """What one step has added to a task."""
        totals = self.totals
        totals.generated_tokens += max(0, new_tokens)  # it may have taken some back, but a counter never falls
        totals.accepted_tokens += accepted_drafts
        if new_tokens and new_tokens == task.generated:
            totals.first_tokens += 1
        totals.longest_sequence = max(totals.longest_sequence, len(task.tokens))

    def count_end(self, task: Task) -> None:
        if not (isinstance(task.end, Done) and task.steps):
            return
        totals = self.totals
        timings = task.end.timings
        totals.queue = totals.queue.plus(timings.queue_seconds)
        if timings.cached_tokens:
            totals.cache_hits += 1
        if timings.generated_tokens:
            totals.first_token = totals.first_token.plus(timings.queue_seconds + timings.prompt_seconds)
