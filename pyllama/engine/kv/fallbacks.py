"""Where a conversation can still go on when the cache has no room for all of it.

Eviction shortens a text from its end, and what is left is useless without resume data at the new end. That data exists
only while the text is being computed, so the places are chosen beforehand.
"""

from bisect import bisect_right
from collections.abc import Iterable

from pyllama.engine.kv.eviction import Boundary, Rank
from pyllama.engine.kv.pages import KvShape
from pyllama.engine.kv.resume import ResumeData
from pyllama.native.limits import FULL

_RATIO = 2 / 3  # of each regular fallback to the one above it
_CACHE_SHARE = 1 / 4  # the most that the regular ones of one conversation take
# A regular one has to save pages of at least its own size. Those after the first few lie in short conversations, of
# which the cache holds many, so they have to save much more.
_FIRST_FEW, _LATER_SAVING = 3, 12


class Fallbacks:
    def __init__(self, shape: KvShape, resume: ResumeData) -> None:
        self._shape = shape
        self._resume = resume
        self._regular = self._regular_positions()

    def among(self, boundaries: list[Boundary]) -> list[Boundary]:
        """Those to add: the regular ones, and the last position that fits in the cache with all the vital data."""
        shape = self._shape
        if self._resume.kind is None:
            return []
        vital = [*self._regular, *(boundary.position for boundary in boundaries if boundary.rank == Rank.VITAL)]

        def bytes_up_to(end: int) -> int:
            kept = [end, *(position for position in vital if position < end)]
            return shape.pages_for(end) * shape.charge(FULL) + self._resume_bytes(kept)

        positions = self._regular
        if bytes_up_to(shape.context) > shape.cache_bytes:
            positions = [*positions, bisect_right(range(1, shape.context), shape.cache_bytes, key=bytes_up_to)]
        return [Boundary(position, Rank.VITAL) for position in positions if position]

    def _regular_positions(self) -> list[int]:
        """They are for a conversation that others push out, so they go by the cache's size and not by its own."""
        shape = self._shape
        each = self._resume_bytes([shape.pages_for(shape.context) * shape.page_tokens])
        pages = (shape.cache_bytes - each) // shape.charge(FULL)
        positions: list[int] = []
        while each and (len(positions) + 1) * each <= _CACHE_SHARE * shape.cache_bytes:
            pages = int(pages * _RATIO)
            if pages * shape.charge(FULL) < each * (1 if len(positions) < _FIRST_FEW else _LATER_SAVING):
                break
            positions.append(pages * shape.page_tokens)
        return [position for position in positions if position < shape.context]

    def _resume_bytes(self, positions: Iterable[int]) -> int:
        kind = self._resume.kind
        ranks = self._resume.ranks([Boundary(position, Rank.VITAL) for position in positions if position], 0)
        return 0 if kind is None else len(ranks) * self._shape.charge(kind)
