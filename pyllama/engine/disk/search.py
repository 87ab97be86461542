"""Finds how far the pieces on disk can take a text."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pyllama.engine.disk.folder import Folder
from pyllama.engine.disk.index import Entry, Index
from pyllama.engine.disk.pieces import TOKEN_BYTES, pages_of
from pyllama.engine.kv.pages import KvShape
from pyllama.native.limits import FULL, STATE, WINDOW


class _Page(NamedTuple):
    entry: Entry
    shared: int  # of its tokens with the text


@dataclass(frozen=True)
class Found:
    known: int = 0  # tokens whose FULL pages are there
    usable: int = 0  # tokens after which the text can go on
    entries: Sequence[Entry] = ()  # what has to be read for that, the resume data last

    @property
    def logged(self) -> int:
        return self.entries[-1].piece.logged


def search(folder: Folder, index: Index, shape: KvShape, first: bytes, tokens: list[int], start: int) -> Found:
    """For a sequence that can go on from `start` already. `first` is the digest before its first page."""
    size = shape.page_tokens

    def nearest(before: bytes, kind: int, wanted: bytes) -> _Page | None:
        entry, shared = index.nearest(before, kind, wanted)
        return _Page(entry, shared) if entry and folder.has(entry) else None

    fulls: list[Entry] = []
    resume_data: list[Entry] = []
    known = usable = windows_from = 0
    for page, before, wanted in itertools.islice(pages_of(first, tokens, size), start // size, None):
        if (full := nearest(before, FULL, wanted)) is None:
            break
        fulls.append(full.entry)
        known, wanted = page * size + full.shared, wanted[: full.shared * TOKEN_BYTES]
        if shape.window:
            window = nearest(before, WINDOW, wanted)
            if window:
                resume_data.append(window.entry)
                if shape.first_window_page(page * size + window.shared) >= windows_from:
                    usable = page * size + window.shared
            if not window or window.shared < size:
                windows_from = page + 1
        elif not shape.state_bytes:
            usable = known
        elif state := next(filter(folder.has, index.within(before, STATE, wanted)), None):
            resume_data, usable = [state], page * size + state.piece.token_count
        if full.shared < size:
            break
    end = shape.pages_for(usable)
    first_needed = shape.first_window_page(usable) if shape.window else 0
    entries = [entry for entry in fulls if entry.piece.page < end]
    return Found(known, usable, entries + [entry for entry in resume_data if first_needed <= entry.piece.page < end])
