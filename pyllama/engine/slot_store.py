"""Saves, restores and erases a slot's conversation.

The caller's thread does the waiting and the disk work. The engine's thread only copies pages, a few at a time between
its steps, so other replies go on and no second copy of a conversation is ever in memory.
"""

import itertools
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from reprlib import repr as brief
from typing import BinaryIO, Protocol, TypeVar

from pyllama.engine.kv.eviction import Rank
from pyllama.engine.kv.pages import KvShape, SavedPage
from pyllama.engine.kv.prefix_tree import CacheScope
from pyllama.engine.kv.slot_file import Header, Origin, Reader, Writer
from pyllama.engine.kv.slots import Conversation
from pyllama.engine.loop import Action
from pyllama.engine.scheduler import Scheduler
from pyllama.engine.task import Task, check_slot
from pyllama.errors import BusyError, RequestError
from pyllama.modelfile.files import replacing
from pyllama.native.limits import FULL, STATE, WINDOW

logger = logging.getLogger(__name__)

PIECE_BYTES = 64 * 2**20  # copied between two steps
MAX_NAME_BYTES = 255

T = TypeVar("T")


class BetweenSteps(Protocol):
    def __call__(self, action: Action[T], slot: int | None = None) -> T: ...


@dataclass(frozen=True)
class Transfer:
    tokens: int
    file_bytes: int


class SlotStore:
    """Each method waits until no request runs in the slot. Any thread but the engine's may call it.

    `owner` is the caller's, as in a Request. Conversations and files of other owners are out of its reach.
    """

    def __init__(self, between_steps: BetweenSteps, shape: KvShape, origin: Origin, disk_key: str = "") -> None:
        self._disk_key = disk_key
        self._between_steps = between_steps
        self._shape = shape
        self._origin = origin
        self._piece_pages = max(1, PIECE_BYTES // (sum(shape.page_bytes) or 1))

    def save(self, slot: int, folder: Path, name: str, owner: str = "") -> Transfer:
        """As much of the conversation as the cache still has."""
        check_slot(slot, self._shape.parallel)
        with _file_in(folder, name, "written") as path:
            conversation = self._between_steps(partial(_usable_part, slot, owner), slot)
            tokens = conversation.tokens
            _check_replaceable(path, owner, slot_is_empty=not tokens)
            header = Header(
                origin=self._origin,
                tokens=tokens,
                prompt_length=conversation.prompt_length,
                message_ends=list(conversation.message_ends),
                owner=owner,
                salt=conversation.scope.salt,
                resume_points=list(conversation.resume_points),
                disk_key=self._disk_key,
            )
            with replacing(path) as scratch, scratch.open("wb") as file:
                writer = Writer(file, header)
                for first in range(0, self._shape.pages_for(len(tokens)), self._piece_pages):
                    for page in self._between_steps(partial(_copy_out, conversation, first, self._piece_pages)):
                        writer.add(page)
                return Transfer(len(tokens), file.tell())

    def restore(self, slot: int, folder: Path, name: str, owner: str = "") -> Transfer:
        """The file is read twice: nothing changes until all of it has proved sound."""
        check_slot(slot, self._shape.parallel)
        with _file_in(folder, name, "read") as path, path.open("rb") as file:
            reader = self._reader(file, name, owner)
            conversation = replace(reader.header.conversation, scope=CacheScope(owner, reader.header.salt))
            kernels = reader.header.origin.kernels
            if len(conversation.tokens) > self._shape.context:
                raise RequestError(
                    f"{name!r} holds {len(conversation.tokens)} tokens, but the context has {self._shape.context}; "
                    "raise --ctx-size"
                )
            resume_data = [key for i, page in enumerate(reader.pages(self._origin)) for key in _resume_keys(i, page)]
            self._between_steps(partial(_require_room, name, conversation, resume_data))
            self._between_steps(partial(_announce, conversation.scope, reader.header.disk_key))

            pages = self._reader(file, name, owner).pages(self._origin)
            for first in range(0, self._shape.pages_for(len(conversation.tokens)), self._piece_pages):
                piece = list(itertools.islice(pages, self._piece_pages))
                self._between_steps(partial(_copy_in, conversation, first, piece))
            restored = self._between_steps(partial(_adopt, slot, conversation), slot)
            if kernels != self._origin.kernels:
                logger.warning(
                    "%r was computed with the %s kernels, so replies that reuse it may differ slightly from new ones",
                    name,
                    kernels,
                )
            return Transfer(restored, os.fstat(file.fileno()).st_size)

    def erase(self, slot: int, owner: str = "") -> int:
        """Gives the conversation's length. What it shares with other texts stays cached."""
        check_slot(slot, self._shape.parallel)
        return self._between_steps(partial(_erase, slot, owner), slot)

    def _reader(self, file: BinaryIO, name: str, owner: str) -> Reader:
        reader = Reader(file, repr(name))
        _check_owner(reader.header, name, owner)
        reader.check_origin(self._origin)
        return reader


@contextmanager
def _file_in(folder: Path, name: str, verb: str) -> Iterator[Path]:
    """Names that start with a dot are kept for files that are still being written."""
    if not name.isprintable() or name[:1] in ("", ".") or "/" in name or "\\" in name:
        raise RequestError(f"filename must be a bare name that does not start with a dot, not {brief(name)}")
    if len(name.encode()) > MAX_NAME_BYTES:
        raise RequestError(f"filename is longer than the limit of {MAX_NAME_BYTES} bytes")
    path = folder / name
    try:
        if os.path.dirname(os.path.realpath(path)) != os.path.realpath(folder):
            raise RequestError(f"{name!r} is a link that leaves the folder of slot files")
        if os.path.lexists(path) and not path.is_file():  # opening a pipe would wait for ever
            raise RequestError(f"{name!r} is not an ordinary file")
        yield path
    except OSError as error:
        raise RequestError(f"{name!r} cannot be {verb} ({error.strerror})") from None


def _check_owner(header: Header, name: str, owner: str) -> None:
    """A server with at most one key has no owners: its files are everybody's, and it may use anybody's."""
    if owner and header.owner not in ("", owner):
        raise RequestError(f"{name!r} was saved with another API key")


def _check_replaceable(path: Path, owner: str, *, slot_is_empty: bool) -> None:
    header = None
    try:
        with path.open("rb") as file:
            header = Reader(file, path.name).header
    except FileNotFoundError:
        return
    except RequestError:  # it is damaged, or no slot file of ours
        pass
    if header:
        _check_owner(header, path.name, owner)
    if slot_is_empty and (header is None or header.tokens):
        raise RequestError(
            f"the slot is empty, so {path.name!r} was left as it is; save the slot that has the conversation"
        )


def _usable_part(slot: int, owner: str, scheduler: Scheduler[Task]) -> Conversation:
    conversation = scheduler.slots.conversations[slot]
    if conversation.tokens and conversation.scope.owner != owner:
        raise RequestError(f"slot {slot} holds a conversation of another API key")
    usable = scheduler.cache.refresh(conversation).usable
    if conversation.tokens and not usable:
        raise RequestError(f"the cache no longer holds the conversation of slot {slot}; raise --cache-ram")
    return replace(conversation, tokens=conversation.tokens[:usable])


def _copy_out(conversation: Conversation, first: int, count: int, scheduler: Scheduler[Task]) -> list[SavedPage]:
    cache = scheduler.cache
    try:
        pages = cache.copy_out(conversation, range(first, first + count))
    except MemoryError:  # it changes nothing, so the engine can go on
        raise BusyError("there is no memory left to copy the conversation; try again later") from None
    if pages is None or cache.find(conversation.scope, conversation.tokens).usable < len(conversation.tokens):
        raise BusyError("other requests pushed the conversation out of the cache while it was being saved")
    return pages


def _resume_keys(index: int, page: SavedPage) -> list[tuple[int, int]]:
    """The kind of each piece of resume data in a page, and its key in a conversation's ranks."""
    return [(WINDOW, index)] if page.window is not None else [(STATE, state.position) for state in page.states]


def _require_room(
    name: str, conversation: Conversation, resume_data: list[tuple[int, int]], scheduler: Scheduler[Task]
) -> None:
    """For what eviction would take last. The other resume data is kept as far as there is room."""
    shape = scheduler.cache.shape
    ranks = scheduler.cache.ranks_of(conversation)
    needed = shape.pages_for(len(conversation.tokens)) * shape.charge(FULL)
    needed += sum(shape.charge(kind) for kind, key in resume_data if ranks.get(key) == Rank.VITAL)
    if needed > shape.cache_bytes:
        raise RequestError(
            f"{name!r} needs {-(-needed // 2**20)} MiB of cache, but there are {shape.cache_bytes // 2**20}; "
            "raise --cache-ram"
        )


def _announce(scope: CacheScope, disk_key: str, scheduler: Scheduler[Task]) -> None:
    if listener := scheduler.cache.listener:
        listener.restoring(scope, disk_key)


def _copy_in(conversation: Conversation, first: int, pages: list[SavedPage], scheduler: Scheduler[Task]) -> None:
    scheduler.cache.copy_in(conversation, first, pages)


def _adopt(slot: int, conversation: Conversation, scheduler: Scheduler[Task]) -> int:
    scheduler.slots.assign(slot, conversation)
    return scheduler.cache.refresh(conversation).usable


def _erase(slot: int, owner: str, scheduler: Scheduler[Task]) -> int:
    conversation = scheduler.slots.conversations[slot]
    if conversation.scope.owner != owner:
        return 0
    scheduler.slots.assign(slot, Conversation())
    conversation.sequel.erased = True
    for tokens in (conversation.tokens, conversation.sequel.tokens):
        keep = scheduler.slots.longest_start(conversation.scope, tokens)
        scheduler.cache.forget(replace(conversation, tokens=tokens), keep)
    return len(conversation.tokens)
