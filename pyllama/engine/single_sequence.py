"""Forward passes over one sequence, with no scheduler or sampling: what `bench` and `perplexity` measure."""

from collections.abc import Iterator, Sequence

from pyllama.engine.kv.prefix_cache import PrefixCache
from pyllama.engine.kv.prefix_tree import CacheScope
from pyllama.engine.kv.slots import Conversation
from pyllama.engine.sampling.stages import Logits
from pyllama.engine.startup.loaded_model import LoadedModel
from pyllama.hardware.workers import caller_pinned
from pyllama.native.limits import DECODE, PREFILL


class SingleSequence:
    """The calling thread is the first worker of each step."""

    def __init__(self, model: LoadedModel) -> None:
        self._model = model
        self._cache = PrefixCache(model.kv, model.decoder)
        self._tokens: list[int] = []
        self._lease = self._cache.acquire(self._cache.find(CacheScope(), []), Conversation())

    @property
    def length(self) -> int:
        return len(self._tokens)

    def rewind(self, position: int) -> None:
        """Go back to `position`, computing again whatever of it the cache did not keep.

        A recurrent state is kept for the positions that this has been called with, the present one included.
        """
        if position == self.length and not self._model.kv.state_bytes:
            return
        self._cache.release(self._lease)
        kept = self._tokens[:position]
        match = self._cache.find(CacheScope(), kept)
        self._lease = self._cache.acquire(match, Conversation(prompt_length=position))
        self._cache.forget(Conversation(self._tokens))
        self._tokens = kept[: match.usable]
        self.compute(kept[match.usable :], 0)

    def compute(self, tokens: Sequence[int], outputs: int = 1) -> None:
        for _ in self.logits(tokens, outputs):
            pass

    def logits(self, tokens: Sequence[int], outputs: int) -> Iterator[Logits]:
        """Append `tokens`, and give the logits of the last `outputs` of them, step by step."""
        lease, size = self._lease, self._model.kv.step_tokens
        for start in range(0, len(tokens), size):
            part = tokens[start : start + size]
            wanted = min(len(part), max(0, start + len(part) + outputs - len(tokens)))
            self._tokens += part
            self._cache.extend(lease, len(self._tokens))
            states = self._cache.prepare(lease, len(part))
            team = PREFILL if len(part) > 1 else DECODE
            with caller_pinned(self._model.pool):
                logits = self._model.decoder.step([(part, lease.computed, wanted, lease.tables, states)], team)
            self._model.mapped_files.check()
            assert logits is not None
            self._cache.advance(lease, self._tokens, len(self._tokens))
            yield logits
