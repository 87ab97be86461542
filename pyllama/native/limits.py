"""The sizes that a decoder is built for."""

from dataclasses import dataclass

FULL, WINDOW = 0, 1  # the two pools of KV pages
STATE = 2  # the buffers of recurrent state, which are counted and handed out as a third kind of page
DECODE, PREFILL = 0, 1  # the two teams of workers
# GGUF's numbers for the types of csrc/kernels/kv_codecs.h.
KV_TYPES = {"f16": 1, "bf16": 30, "q8_0": 8, "q6_0": 133, "q5_0": 6, "q4_0": 2}


@dataclass(frozen=True, kw_only=True)
class Limits:
    tokens: int  # in one step
    sequences: int  # in one step
    context: int  # positions of one sequence
    key_type: str
    value_type: str
    pages: tuple[int, int]  # in each pool
    states: int = 0  # buffers for the recurrent layers


@dataclass(frozen=True)
class Sizes:
    """In bytes, and over all nodes: what a decoder with some limits takes."""

    shared_scratch: int
    worker_scratch: int
    page_bytes: tuple[int, int]  # 0 for a pool that no layer uses
    position_bytes: tuple[int, int]  # what reading a page gives for each position: first the trunk's KV,
    hidden_bytes: tuple[int, int]  # and then, for draft heads, its hidden state
    state_bytes: int  # of one buffer; 0 if no layer is recurrent
    kv_by_head: bool  # else whole pages are dealt to the nodes
