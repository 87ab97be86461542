from collections.abc import Sequence
from typing import Literal

import numpy as np
from numpy.typing import NDArray

MAX_NODES: int
PAGE_TOKENS: int
CHUNK_TOKENS: int

def supported_isas() -> list[str]:
    """The instruction sets that this CPU can run, best first."""

class Isa:
    def __init__(self, name: str | None = None) -> None:
        """By default the one that PYLLAMA_ISA names, or else the best."""
    @property
    def name(self) -> str: ...
    @property
    def lanes(self) -> int: ...
    def panel_bytes(self, kind: int, columns: int) -> int:
        """0 if the weight type has no kernels or does not allow the width."""
    def file_bytes(self, kind: int, rows: int, columns: int) -> int:
        """Likewise 0, and also if the type does not allow the height."""
    def multiply(
        self, kind: int, weights: NDArray[np.uint8], inputs: NDArray[np.float32]
    ) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """inputs @ weights.T, and the weights as floats."""

class Pool:
    size: int
    nodes: int
    def __init__(self, workers: Sequence[tuple[int, int, int, int]], node_ids: Sequence[int], spin: bool) -> None:
        """A worker is (CPU or -1, index of its node, L3 group, bit mask of teams). The caller is worker 0."""
    def set_team(self, team: int, members: Sequence[int]) -> None:
        """Between steps: change a team to these workers, which include worker 0 and one on each node."""
    def pin_caller(self) -> None:
        """Pin the calling thread to worker 0's CPU."""
    @property
    def pin_error(self) -> int: ...
    @property
    def bind_error(self) -> int: ...

class Memory:
    size: int
    def __init__(self, pool: Pool, node: int, size: int) -> None: ...
    @property
    def address(self) -> int: ...

def probe(
    isa: Isa,
    pool: Pool,
    team: int,
    kind: Literal["fill", "read", "multiply", "barrier"],
    amount: int,
    memory: Sequence[Memory | None] = (),
    streams: int = 1,
) -> float:
    """Bytes for each node, int8 operations or barriers in a second. Node n's workers fill or read memory[n]."""

class Flag:
    """A signal from any thread to a running step."""
    def set(self, value: bool) -> None: ...
