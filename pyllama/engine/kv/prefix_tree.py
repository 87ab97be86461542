"""The tree of computed tokens. A node is one page of tokens, and the path from the root is the text before it."""

import hashlib
from bisect import bisect_left, bisect_right, insort
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple

NO_PAGE = -1

_BY_TOKENS = attrgetter("tokens")


class CacheScope(NamedTuple):
    """Each scope has its own tree. Otherwise a client could guess another's prompt from how much of it is reused."""

    owner: str = ""  # stands for the API key; empty unless there are several
    salt: str = ""  # stands for the request's `cache_salt`

    @classmethod
    def of(cls, owner: str, cache_salt: str) -> "CacheScope":
        """Slot files hold the scope, so it has only a digest of the salt."""
        digest = hashlib.sha256(cache_salt.encode(errors="surrogatepass")).hexdigest()
        return cls(owner, digest if cache_salt else "")


@dataclass(eq=False, slots=True)
class State:
    """A buffer with the recurrent layers' state. It is a *snapshot* while it hangs on the tree."""

    buffer: int
    base: int  # the position of the state itself. Its log may reach further
    users: int = 0  # running sequences
    # Of a snapshot.
    anchor: "Node | None" = None
    tail: tuple[int, ...] = ()  # the tokens from the anchor's end to `position`
    position: int = 0
    at_fork: bool = False
    # For eviction, as a node has them.
    last_used: int = 0
    rank: int = 0
    running: bool = False
    index: int = 0


class Node:
    """A node is complete once its page has no free position. Only complete nodes have children or several users.

    An incomplete node with a user is still being written by that sequence. Change `tokens` and `window_page` only
    through the methods, which keep the parent's lists right.
    """

    __slots__ = (
        "__weakref__",
        "children",
        "children_with_window",
        "head_kv",
        "index",
        "last_used",
        "page",
        "parent",
        "prefix_hash",
        "rank",
        "read_ahead",
        "running",
        "snapshots",
        "tokens",
        "users",
        "window_page",
        "window_users",
    )

    def __init__(self, index: int, page: int = NO_PAGE) -> None:
        self.index = index  # its place in a sequence's page table, and so its depth
        self.page = page  # the FULL page, which lives as long as the node
        self.window_page = NO_PAGE  # may be evicted alone
        self.tokens: list[int] = []
        self.parent: Node | None = None  # None for a root, before its first token, and once it is removed
        self.prefix_hash = 0  # of the scope and all the text before it
        # Sorted by their tokens. Thousands of conversations may branch off one system prompt, so never scan these.
        self.children: list[Node] = []
        self.children_with_window: list[Node] = []
        self.users = 0  # running sequences that hold `page`
        self.window_users = 0  # those of them whose window still reaches it
        self.last_used = 0  # by the cache's clock
        self.rank = 0  # of the window page: an eviction.Rank
        self.running = False  # the sequence that gave it that rank still runs
        # The states from its end to just before the end of the next page, by the tokens between. They hang here, and
        # not on a child, since several children may start with those tokens.
        self.snapshots: dict[tuple[int, ...], State] = {}
        self.head_kv = 0  # bit n: its FULL page has all the KV of draft head n
        self.read_ahead = range(0)  # its positions that were read ahead, and that no request has reused yet

    @classmethod
    def root(cls, scope: CacheScope) -> "Node":
        root = cls(index=-1)
        root.prefix_hash = hash(scope)
        return root

    @property
    def is_root(self) -> bool:
        return self.index < 0

    @property
    def has_window(self) -> bool:
        return self.window_page != NO_PAGE

    @property
    def text_hash(self) -> int:
        return extend_hash(self.prefix_hash, self.tokens)

    def attach(self, parent: "Node") -> None:
        self.parent = parent
        self.prefix_hash = parent.text_hash
        self._enter_parent()

    def detach(self) -> None:
        self._leave_parent()
        self.parent = None

    def append(self, tokens: list[int]) -> None:
        if self.parent and len(self.parent.children) == 1:  # as for most tokens of a reply: there is no order to keep
            self.tokens += tokens
            return
        self._leave_parent()
        self.tokens += tokens
        self._enter_parent()

    def set_window_page(self, page: int) -> None:
        self._leave_parent()
        self.window_page = page
        self._enter_parent()

    def child_with(self, tokens: list[int]) -> "Node | None":
        first = next(_starting_with(self.children, tokens), None)
        return first if first and first.tokens == tokens else None

    def children_from(self, tokens: Sequence[int]) -> Iterator["Node"]:
        """Those that start with the tokens."""
        return _starting_with(self.children, list(tokens))

    def leads_to(self, tokens: Sequence[int]) -> bool:
        return any(self.children_from(tokens))

    def extending_sibling(self, *, with_window: bool) -> "Node | None":
        """A sibling that starts with all of this node's tokens, and that has a window page if one is asked for."""
        if self.parent is None:
            return None
        siblings = self.parent.children_with_window if with_window else self.parent.children
        return next((node for node in _starting_with(siblings, self.tokens) if node is not self), None)

    def prefix_siblings(self) -> list["Node"]:
        """The siblings whose tokens this node starts with."""
        siblings = self.parent.children if self.parent else []
        found = []
        end = bisect_right(siblings, self.tokens, key=_BY_TOKENS)
        while end > 0:
            node = siblings[end - 1]
            shared = common_prefix(node.tokens, self.tokens)
            if shared == len(node.tokens):
                found.append(node)
                end -= 1
            else:  # no prefix sorts between the shared tokens and this sibling, so skip all those
                end = bisect_right(siblings, self.tokens[:shared], hi=end, key=_BY_TOKENS)
        return [node for node in found if node is not self]

    def _lists_in_parent(self) -> list[list["Node"]]:
        if self.parent is None:
            return []
        return [self.parent.children, self.parent.children_with_window] if self.has_window else [self.parent.children]

    def _enter_parent(self) -> None:
        for siblings in self._lists_in_parent():
            insort(siblings, self, key=_BY_TOKENS)

    def _leave_parent(self) -> None:
        for siblings in self._lists_in_parent():
            first_equal = bisect_left(siblings, self.tokens, key=_BY_TOKENS)
            del siblings[siblings.index(self, first_equal)]


@dataclass(frozen=True)
class Match:
    """What a tree has of some tokens. It is valid only until the cache next changes."""

    root: Node
    nodes: Sequence[Node] = ()  # the last one may match only in part
    known: int = 0  # tokens that the tree has
    usable: int = 0  # tokens after which computing can go on, since the resume data for there is cached
    state: State | None = None  # that data, with recurrent layers


def find(root: Node, tokens: list[int], limit: int, page_tokens: int) -> Match:
    """The longest start of `tokens[:limit]` in the tree, all of it taken for usable."""
    nodes: list[Node] = []
    known = 0
    while known < limit and known % page_tokens == 0:
        wanted = tokens[known : min(known + page_tokens, limit)]
        node, shared = _best_child(nodes[-1] if nodes else root, wanted)
        if node is None:
            break
        nodes.append(node)
        known += shared
    return Match(root, nodes, known, known)


def extend_hash(prefix_hash: int, tokens: Sequence[int]) -> int:
    """Only the log relies on these hashes. Reuse always compares the tokens."""
    return hash((prefix_hash, *tokens))


def common_prefix(a: Sequence[int], b: Sequence[int]) -> int:
    """Its length. Bisecting with slices leaves the comparing to C, which counts for long prompts."""
    equal = 0
    unequal = min(len(a), len(b))
    if a[:unequal] == b[:unequal]:
        return unequal
    while unequal - equal > 1:
        middle = (equal + unequal) // 2
        if a[equal:middle] == b[equal:middle]:
            equal = middle
        else:
            unequal = middle
    return equal


def _best_child(parent: Node, tokens: list[int]) -> tuple[Node | None, int]:
    """The child that shares the longest start with `tokens`, and that length. Among equals, one with a window wins."""
    best = None
    longest = 0
    for children in (parent.children_with_window, parent.children):
        # In a sorted list, the best match is next to where the tokens themselves would go.
        place = bisect_left(children, tokens, key=_BY_TOKENS)
        for child in children[max(0, place - 1) : place + 1]:
            shared = common_prefix(child.tokens, tokens)
            if shared > longest:
                best = child
                longest = shared
        if longest == len(tokens):
            break
    return best, longest


def _starting_with(nodes: list[Node], tokens: list[int]) -> Iterator[Node]:
    """Of sorted nodes. One that has just these tokens comes first."""
    for place in range(bisect_left(nodes, tokens, key=_BY_TOKENS), len(nodes)):
        if nodes[place].tokens[: len(tokens)] != tokens:
            return
        yield nodes[place]
