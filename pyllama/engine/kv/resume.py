"""What is needed, beside the FULL pages, to go on computing from a position."""

from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

from pyllama.engine.kv.eviction import Boundary, Ranks, Victim
from pyllama.engine.kv.lease import Lease
from pyllama.engine.kv.ledger import Ledger
from pyllama.engine.kv.pages import SavedPage
from pyllama.engine.kv.prefix_tree import NO_PAGE, Match, Node
from pyllama.engine.kv.slots import Conversation

States = Sequence[tuple[int, int]]  # for the decoder, as (buffer, position): the one to read, and then those to write


class Miss(Enum):
    """Why a prompt is reused no further."""

    NEW = auto()  # the cached text ends there
    CHANGED = auto()  # the cached text goes on in another way
    EVICTED = auto()  # more of it was cached once
    WINDOW_EVICTED = auto()  # more of it is cached, but without the window pages that going on would need
    NO_SNAPSHOT = auto()  # more of it is cached, but without a recurrent state to go on from


class Part(NamedTuple):
    """A page or a snapshot that belongs to the first tokens of a node."""

    kind: int
    tokens: int
    number: int  # of the page or buffer; NO_PAGE if it is not in memory
    logged: int = 0  # as in SavedState


class ResumeData:
    """The prefix cache looks after the tree and its FULL pages, and calls this at each of its own steps.

    This class is for models that need nothing more, and so can go on from anywhere. The others' are `Windows` and
    `Snapshots`. What they keep counts towards the same limit as the pages, and waits in the same queue for eviction.
    """

    kind: int | None = None  # of the pages or buffers that it keeps
    miss = Miss.NEW  # when the tree knows more tokens than are usable

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._shape = ledger.shape

    # Where a text can go on

    def complete(self, match: Match, tokens: list[int]) -> Match:
        """Of a match that takes all its known tokens for usable: the same, as far as it can really be gone on from."""
        return match

    def complete_own(self, match: Match, tokens: list[int], lease: Lease) -> Match:
        """The same for a start of the lease's own text."""
        return self.complete(match, tokens)

    def is_usable(self, node: Node) -> bool:
        """Whether a text can go on after any of the node's tokens."""
        return True

    def boundaries(self, conversation: Conversation) -> list[Boundary]:
        """The positions from which later prompts are likely to go on."""
        return []

    def ranks(self, boundaries: list[Boundary], length: int) -> Ranks:
        """How much each piece of data is worth in a text of that length, by a key of the subclass's choice."""
        return {}

    def expect_fork(self, lease: Lease, position: int) -> None:
        """Another text leaves the lease's at a position that it has yet to compute."""

    # A running sequence

    def start(self, lease: Lease, match: Match) -> None:
        """Before the lease holds any node."""

    def equip(self, node: Node) -> None:
        """A lease is about to write this new node."""

    def hold(self, lease: Lease, node: Node) -> None:
        """The lease now holds the node."""

    def copy(self, source: Node, target: Node) -> None:
        """The target's FULL page has become a copy of the source's."""

    def prepare(self, lease: Lease, count: int, drafts: int, rewindable: int) -> States:
        """Before a step over `count` known tokens and some drafts. It may be abandoned."""
        return ()

    def stage(self, lease: Lease, position: int, logged: int) -> int:
        """Before the lease gets pages up to there, whose contents will be read. Gives the buffer for a state."""
        return NO_PAGE

    def retract(self, lease: Lease) -> None:
        """Take back what was prepared for a step that did not happen."""

    def advance(self, lease: Lease, rewindable: int) -> None:
        """After `lease.computed` has grown."""

    def release(self, lease: Lease) -> None:
        """Before the lease lets go of its nodes."""

    # The tree

    def touch(self, node: Node, ranks: Ranks) -> None:
        """A conversation with these ranks has just used the node."""

    def drop(self, node: Node, parent: Node | None) -> None:
        """The node has left the tree."""

    def evict(self, victim: Victim) -> list[Node]:
        """One of the things that this has queued. Gives the nodes that may have been usable only through it."""
        return []

    # Slot files and the disk cache

    def parts(self, node: Node, ranks: Ranks) -> list[Part]:
        """What a conversation with these ranks would keep in the node, whether memory still has it or not."""
        return []

    def save(self, node: Node, count: int, full: bytes | bytearray) -> SavedPage:
        """What belongs to the node's first `count` tokens."""
        return SavedPage(full, None)

    def restore(self, node: Node, saved: SavedPage, ranks: Ranks) -> None:
        """Adds what the tree lacks. The node is then touched."""
