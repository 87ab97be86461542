"""Reads the few fields of a SentencePiece tokenizer.model, a protobuf message, that a GGUF vocabulary needs."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gguf import TokenType

from pyllama.errors import ModelError
from pyllama.modelfile.convert.checkpoint import damaged, read_small

# Field numbers, by message.
_MODEL_PIECE, _MODEL_TRAINER, _MODEL_NORMALIZER = 1, 2, 3
_PIECE_TEXT, _PIECE_SCORE, _PIECE_TYPE = 1, 2, 3
_TRAINER_ALGORITHM, _NORMALIZER_DUMMY_PREFIX = 3, 3
_BPE = 2


@dataclass(frozen=True)
class SentencePiece:
    pieces: list[tuple[str, float, TokenType]]  # GGUF numbers the types as SentencePiece does
    adds_space: bool


def read_sentencepiece(path: Path) -> SentencePiece:
    data = read_small(path)
    try:
        fields = list(_fields(data))
        pieces = [_piece(value) for number, value in fields if number == _MODEL_PIECE]
        trainer, normalizer = (dict(_fields(dict(fields).get(n, b""))) for n in (_MODEL_TRAINER, _MODEL_NORMALIZER))
    except (LookupError, TypeError, ValueError, struct.error):
        raise damaged(path, "it is not a SentencePiece model") from None
    if trainer.get(_TRAINER_ALGORITHM) != _BPE:
        raise ModelError(f"{path} is not a SentencePiece model of the BPE kind; use a GGUF file of this model")
    return SentencePiece(pieces, bool(normalizer.get(_NORMALIZER_DUMMY_PREFIX, True)))


def _piece(message: bytes) -> tuple[str, float, TokenType]:
    fields = dict(_fields(message))
    (score,) = struct.unpack("<f", fields.get(_PIECE_SCORE, bytes(4)))
    return str(fields[_PIECE_TEXT], "utf-8"), score, TokenType(fields.get(_PIECE_TYPE, TokenType.NORMAL))


def _fields(message: bytes) -> Iterator[tuple[int, Any]]:
    """Each field's number and value: an int for a varint, else its bytes."""
    position = 0
    while position < len(message):
        tag, position = _varint(message, position)
        number, wire_type = divmod(tag, 8)
        if wire_type == 0:
            value, position = _varint(message, position)
            yield number, value
            continue
        size, start = _varint(message, position) if wire_type == 2 else ({1: 8, 5: 4}[wire_type], position)
        position = start + size
        if position > len(message):
            raise ValueError("a field is cut short")
        yield number, message[start:position]


def _varint(message: bytes, position: int) -> tuple[int, int]:
    value = 0
    for index, byte in enumerate(message[position : position + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, position + index + 1
    raise ValueError("a number has no end")
