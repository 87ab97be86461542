"""What one running sequence holds in the prefix cache."""

import numpy as np

from pyllama.engine.kv.eviction import Boundary, Ranks
from pyllama.engine.kv.prefix_tree import NO_PAGE, CacheScope, Node, State


class Lease:
    def __init__(
        self, root: Node, scope: CacheScope, pages: int, boundaries: list[Boundary], ranks: Ranks, *, private: bool
    ) -> None:
        self.root = root
        self.scope = scope
        self.private = private  # nobody else knows its root, and its pages are freed as soon as it is done with them
        self.nodes: list[Node] = []  # the last ones may have no tokens yet, and are then not in the tree
        self.computed = 0  # tokens
        self.started_at = 0  # those of them that it has not computed itself
        # What the decoder reads: for each kind, the page at each index.
        self.tables = (np.full(pages, NO_PAGE, np.int32), np.full(pages, NO_PAGE, np.int32))
        self.boundaries = boundaries
        self.ranks = ranks

        # With sliding windows.
        self.window_from = 0  # it holds the window pages of the nodes from this index on

        # With recurrent layers.
        self.state: State | None = None  # at `computed`, or so little before that its log reaches there
        self.next_state: State | None = None  # what the coming step writes in its place
        self.next_snapshots: list[State] = []  # and what it writes for the cache
        self.forks: set[int] = set()  # positions at which other texts leave it
        self.snapshots_until = 0  # the position up to which those that it wants have been asked for

        # With draft heads: for each, the position from which its KV may be missing in these pages.
        self.head_kv_until: dict[int, int] = {}

    def parent_at(self, index: int) -> Node:
        return self.nodes[index - 1] if index else self.root
