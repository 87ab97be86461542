"""Runs a model's MTP heads.

A head needs its own KV for the positions that it attends to. The trunk only leaves its hidden states in the pages, and
a head catches up on them when it is next used. So a head that never pays costs almost nothing.
"""

from pyllama.engine.kv.lease import Lease
from pyllama.engine.kv.prefix_cache import PrefixCache
from pyllama.engine.startup.loaded_model import LoadedModel
from pyllama.engine.task import Rows
from pyllama.native.limits import DECODE, PREFILL

_SHORT_BACKLOG = 12  # positions that a head takes along with a draft, for which it reads the same weights anyway


class HeadRunner:
    def __init__(self, model: LoadedModel, cache: PrefixCache) -> None:
        self._count = len(model.draft_heads)
        self._model = model
        self._cache = cache
        self._shape = cache.shape
        self._window = model.draft_heads[0].layer.attention.window

    def _head_for(self, index: int) -> int:
        """The one that makes the draft of that index."""
        return min(index, self._count - 1)

    def catch_up(self, index: int, lease: Lease, tokens: list[int], replies: int, *, patiently: bool) -> bool:
        """Gives whether that draft can now be made, in a batch of so many. Unless `patiently`, it takes one step."""
        head, size = self._head_for(index), self._shape.page_tokens
        backlog = min(_SHORT_BACKLOG, self._shape.step_tokens // replies - 1 - index)
        while (start := self._missing_from(head, lease)) < lease.computed:
            # Pages that others hold too are left out of a batch, in which those could be reading them.
            if lease.computed - start <= backlog and lease.nodes[start // size].users == 1:
                break
            end = min(lease.computed, start + self._shape.step_tokens)
            self._step(head, [(tokens[start:end], start, 0, lease)], PREFILL)
            self._record(head, lease, start, end)
            if end < lease.computed and not patiently:
                return False
        return True

    def logits(self, index: int, replies: list[tuple[Lease, list[int], list[int]]]) -> Rows:
        """A row for each (lease, known tokens, drafts so far), all of which have `index` drafts and have caught up."""
        head, batch = self._head_for(index), []
        for lease, tokens, drafted in replies:
            self._cache.extend(lease, len(tokens) + index)
            if index > head:  # the same head has just computed the rows before
                batch.append((drafted[-1:], lease.computed + index, 1, lease))
            else:
                start = self._missing_from(head, lease)
                batch.append((tokens[start:] + drafted, start, 1, lease))
        rows = self._step(head, batch, DECODE)
        for _, start, _, lease in batch:
            self._record(head, lease, start, lease.computed)  # the later rows come from guesses
        return rows

    def _step(self, head: int, batch: list[tuple[list[int], int, int, Lease]], team: int) -> Rows:
        model = self._model
        if model.tuner:
            model.tuner.prepare(team)
        model.mapped_files.check()
        entries = [(tokens, position, outputs, lease.tables) for tokens, position, outputs, lease in batch]
        rows = model.decoder.step(entries, team, draft_head=head)
        assert rows is not None
        return rows

    def _missing_from(self, head: int, lease: Lease) -> int:
        start, size = lease.head_kv_until.get(head, 0), self._shape.page_tokens
        if self._window:
            return max(start, lease.computed + 1 - self._window)
        while start < lease.computed and lease.nodes[start // size].head_kv >> head & 1:
            start = (start // size + 1) * size
        return start

    def _record(self, head: int, lease: Lease, start: int, end: int) -> None:
        """Whole contexts are marked in the tree, for later requests. A window is soon computed again."""
        lease.head_kv_until[head] = end
        if not self._window:
            size = self._shape.page_tokens
            for node in lease.nodes[start // size : end // size]:
                node.head_kv |= 1 << head
