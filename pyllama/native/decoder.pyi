from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from pyllama.native.limits import Limits, Sizes
from pyllama.native.model import Model
from pyllama.native.runtime import Flag

PHASES: tuple[str, ...]
TALLIES: tuple[str, ...]
STATE_LOG: int  # tokens after a state's position whose inputs its buffer keeps

_Tables = Sequence[NDArray[np.int32]]

def measure(model: Model, limits: Limits) -> Sizes: ...

class Decoder:
    model: Model
    page_bytes: tuple[int, int]  # 0 for a pool that no layer uses
    sizes: Sizes
    cancel: Flag
    timed: bool
    def __init__(self, model: Model, limits: Limits) -> None: ...
    def step(
        self,
        sequences: Sequence[
            tuple[Sequence[int], int, int, _Tables] | tuple[Sequence[int], int, int, _Tables, Sequence[tuple[int, int]]]
        ],
        team: int,
        hidden: bool = False,
        rehearsed_layer: int | None = None,
        draft_head: int | None = None,
    ) -> NDArray[np.float32] | None:
        """Compute (tokens, first position, how many of the last get logits, page table of each pool) of each sequence.

        With recurrent layers a fifth item lists states, as (buffer, position): the one to read, which is (-1, 0) at the
        start, and then those to write. A draft head computes in the place of the trunk, and needs no states.

        Returns the logits (with `hidden`, the final norm's rows), or None if `cancel` cut the step short.
        A rehearsal computes nothing: it only adds to the tallies what each worker would do in one layer. The number
        after the last layer's stands for the embedding and the head.
        """
    def copy_page(self, pool: int, source: int, target: int) -> None: ...
    def discard_page(self, pool: int, page: int) -> None: ...
    def read_page(self, pool: int, page: int, first: int, count: int) -> bytearray:
        """For each position, layer and KV head: K, then V, as rows of a GGUF tensor. The same on every CPU.

        With draft heads, each position of one pool ends in its hidden state, as halves. Their own KV is left out.
        Any thread may read or write pages and states during a step, at positions which that step does not write.
        """
    def write_page(
        self, pool: int, page: int, first: int, count: int, saved: bytes | bytearray | memoryview
    ) -> None: ...
    def discard_state(self, buffer: int) -> None: ...
    def read_state(self, buffer: int, logged: int) -> bytearray:
        """With the first entries of its log, and zeros for the rest. The same on every CPU."""
    def write_state(self, buffer: int, logged: int, saved: bytes | bytearray | memoryview) -> None: ...
    @property
    def progress(self) -> int:
        """Layers begun so far, over all steps. Any thread may read it, to tell a stall from a long step."""
    def tallies(self) -> NDArray[np.int64]:
        """Running totals, indexed by worker, PHASES and TALLIES."""
