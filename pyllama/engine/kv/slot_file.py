"""The bytes of a saved conversation. docs/caching.md describes the format, which later releases must still read.

Every record ends in the CRC-32 of all records so far. So a file of many gigabytes is checked piece by piece, and
pieces that changed places do not pass.
"""

import struct
import zlib
from collections.abc import Iterator
from typing import Annotated, BinaryIO

import msgspec
import numpy as np

from pyllama.engine.kv.pages import SavedPage, SavedState
from pyllama.engine.kv.prefix_tree import CacheScope
from pyllama.engine.kv.slots import Conversation
from pyllama.errors import RequestError
from pyllama.native.decoder import STATE_LOG
from pyllama.native.limits import FULL, WINDOW

MAGIC, VERSION = b"PYLLSLOT", 2  # a file that has nothing which format 1 lacks is still written as that
MAX_HEADER_BYTES = 64 * 2**20  # some ten million tokens
_MAX_HIDDEN_BYTES = 2**17

_START = struct.Struct("<8sII")  # the magic, the version and the header's length
_STATE = struct.Struct("<IB")  # a snapshot's position, and the tokens in its log
_CHECKSUM = struct.Struct("<I")

_Count = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]
_Word = Annotated[str, msgspec.Meta(pattern=r"^\w{1,64}\Z")]  # it may be quoted in a message


class Origin(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What computed the keys and values, and how they are laid out. Neither depends on threads or nodes."""

    model: _Word  # its fingerprint
    kernels: _Word
    key_type: _Word
    value_type: _Word
    page_tokens: _Count
    position_bytes: tuple[_Count, _Count]  # in the full layers and in the window layers
    hidden_bytes: tuple[_Count, _Count] = (0, 0)  # that follow those for each position, if draft heads are in use
    state_bytes: Annotated[int, msgspec.Meta(ge=0)] = 0  # of a snapshot


class Header(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    origin: Origin
    tokens: list[_Count]
    prompt_length: _Count
    message_ends: list[_Count]
    owner: str = ""  # these two are its CacheScope
    salt: str = ""
    resume_points: list[_Count] = []
    disk_key: str = ""  # of the server's disk cache, if it had one

    @property
    def conversation(self) -> Conversation:
        scope = CacheScope(self.owner, self.salt)
        return Conversation(self.tokens, self.prompt_length, self.message_ends, scope, self.resume_points)


class Writer:
    def __init__(self, file: BinaryIO, header: Header) -> None:
        self._file = file
        self._checksum = 0
        self._has_states = header.origin.state_bytes > 0
        version = VERSION if self._has_states or any(header.origin.hidden_bytes) else 1
        text = msgspec.json.encode(header)
        self._record(_START.pack(MAGIC, version, len(text)), text)

    def add(self, page: SavedPage) -> None:
        parts = [bytes([page.window is not None]), page.full, page.window or b""]
        if self._has_states:
            parts.append(bytes([len(page.states)]))
        for state in page.states:
            parts += [_STATE.pack(state.position, state.logged), state.data]
        self._record(*parts)

    def _record(self, *parts: bytes | bytearray) -> None:
        for part in parts:
            self._file.write(part)
            self._checksum = zlib.crc32(part, self._checksum)
        self._file.write(_CHECKSUM.pack(self._checksum))


class Reader:
    """Reads from the file's start. Gives nothing that its checksum has not covered."""

    def __init__(self, file: BinaryIO, name: str) -> None:
        self._file, self._name = file, name
        self._checksum = 0
        file.seek(0)
        if file.read(len(MAGIC)) != MAGIC:
            raise RequestError(f"{name} is not a slot file of pyllama; those of other servers cannot be restored")
        file.seek(0)
        _, version, length = _START.unpack(self._read(_START.size))
        if not 1 <= version <= VERSION:
            raise RequestError(
                f"{name} has format {version}, but this release reads up to format {VERSION}; upgrade pyllama"
            )
        if length > MAX_HEADER_BYTES:
            raise self._damaged("its header is too long")
        text = self._read(length)
        self._end_record()
        try:
            self.header = msgspec.json.decode(text, type=Header)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            raise self._damaged("its header makes no sense") from None

    def pages(self, expected: Origin) -> Iterator[SavedPage]:
        """In the form that `expected` has. Missing hidden states become zeros, which only makes drafts worse."""
        origin, length = self.header.origin, len(self.header.tokens)

        def part(kind: int, count: int) -> bytes:
            layers, found, wanted = origin.position_bytes[kind], origin.hidden_bytes[kind], expected.hidden_bytes[kind]
            data = self._read(count * (layers + found))
            if found == wanted:
                return data
            rows = np.frombuffer(data, np.uint8).reshape(count, layers + found)
            return np.pad(rows[:, :layers], ((0, 0), (0, wanted))).tobytes()

        for start in range(0, length, origin.page_tokens):
            count = min(origin.page_tokens, length - start)
            [has_window] = self._read(1)
            if has_window > bool(origin.position_bytes[WINDOW]):
                raise self._damaged("a page is of no known kind")
            full, window = part(FULL, count), part(WINDOW, count) if has_window else None
            states = tuple(self._states(range(start + 1, start + count + 1)))
            self._end_record()
            yield SavedPage(full, window, states)
        if self._file.read(1):
            raise self._damaged("it goes on past its end")

    def check_origin(self, expected: Origin) -> None:
        """Call it before `pages`, which trusts the header's sizes."""
        found = self.header.origin
        if found.model != expected.model:
            raise RequestError(
                f"{self._name} was saved with another model, or another quantization of this one, "
                "or under other RoPE flags or --override-kv"
            )
        if (found.key_type, found.value_type) != (expected.key_type, expected.value_type):
            raise RequestError(
                f"{self._name} was saved with other KV cache types; "
                f"start the server with -ctk {found.key_type} -ctv {found.value_type}"
            )
        sizes = [(origin.page_tokens, origin.position_bytes, origin.state_bytes) for origin in (found, expected)]
        if sizes[0] != sizes[1] or max(found.hidden_bytes) > _MAX_HIDDEN_BYTES:
            raise self._damaged("its pages do not have this model's size")

    def _states(self, positions: range) -> Iterator[SavedState]:
        for _ in range(self._read(1)[0] if self.header.origin.state_bytes else 0):
            position, logged = _STATE.unpack(self._read(_STATE.size))
            if position not in positions or logged > min(position, STATE_LOG):
                raise self._damaged("a recurrent state is out of place")
            positions = range(position + 1, positions.stop)
            yield SavedState(position, logged, self._read(self.header.origin.state_bytes))

    def _read(self, size: int) -> bytes:
        data = self._file.read(size)
        if len(data) < size:
            raise self._damaged("it ends too early")
        self._checksum = zlib.crc32(data, self._checksum)
        return data

    def _end_record(self) -> None:
        if self._file.read(_CHECKSUM.size) != _CHECKSUM.pack(self._checksum):
            raise self._damaged("a checksum is wrong")

    def _damaged(self, fault: str) -> RequestError:
        return RequestError(f"{self._name} is damaged: {fault}")
