"""The fake engine with a real folder, and things that happen to such a folder."""

import os

from pyllama.engine.disk.disk_cache import Disk
from pyllama.engine.disk.folder import NAME, Folder
from tests.support.fake_model import FakeEngine

PIECE = 2 * 4096  # what any piece of the fake model counts
INDEX = 64 * 2**10


def disk_in(parent, pieces=10_000, key=b"key"):
    return Disk(Folder(parent, INDEX + pieces * PIECE), key)


def engine_in(parent, pieces=10_000, key=b"key", **settings):
    return FakeEngine(disk=disk_in(parent, pieces, key), **settings)


def piece_files(parent):
    return sorted(path for path in (parent / NAME).glob("*") if len(path.name) == 64)


def bytes_taken(parent):
    """In whole blocks, as a file system counts."""
    folder = parent / NAME
    return sum(-(-entry.stat().st_size // 4096) * 4096 for entry in os.scandir(folder)) if folder.exists() else 0


def flip(path, place):
    data = bytearray(path.read_bytes())
    if data:
        data[place % len(data)] ^= 0x10
    path.write_bytes(data)


def cut(path, place):
    os.truncate(path, place % max(1, path.stat().st_size))


def replace_by_another(path, place):
    others = [other for other in piece_files(path.parent.parent) if other != path]
    path.write_bytes(others[place % len(others)].read_bytes() if others else b"another program's")


DAMAGES = {"flip": flip, "cut": cut, "foreign": replace_by_another, "gone": lambda path, _: path.unlink()}
