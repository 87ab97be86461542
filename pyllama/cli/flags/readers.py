"""Readers for the values of flags: numbers, words, files and JSON."""

import json
import math
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from pyllama.errors import ConfigError

T = TypeVar("T")

MAX_FILE_BYTES = 4 << 20
MAX_RANGE = 1000  # numbers

_ON, _OFF = ("on", "enabled", "true", "1"), ("off", "disabled", "false", "0")


def boolean(text: str) -> bool:
    if text.strip().lower() not in _ON + _OFF:
        raise ValueError("on or off")
    return text.strip().lower() in _ON


def integer(low: float = -math.inf, high: float = math.inf) -> Callable[[str], int]:
    return _bounded(int, "a whole number", low, high)


def number(low: float = -math.inf, high: float = math.inf) -> Callable[[str], float]:
    return _bounded(float, "a number", low, high)


def _bounded(kind: Callable[[str], Any], expected: str, low: float, high: float) -> Callable[[str], Any]:
    if high < math.inf:
        expected += f" from {low} to {high}"
    elif low > -math.inf:
        expected += f" from {low} up"

    def read(text: str) -> Any:
        try:
            value = kind(text)
        except ValueError:
            raise ValueError(expected) from None
        if not low <= value <= high or abs(value) == math.inf:
            raise ValueError(expected)
        return value

    return read


def choice(*names: str) -> Callable[[str], str]:
    """One of `names`, in any letter case."""

    def read(text: str) -> str:
        for name in names:
            if name.lower() == text.lower():
                return name
        raise ValueError(" or ".join(names))

    return read


def comma_list(read: Callable[[str], T]) -> Callable[[str], tuple[T, ...]]:
    return lambda text: tuple(read(item.strip()) for item in text.split(","))


def integer_list(low: int, high: float = math.inf) -> Callable[[str], tuple[int, ...]]:
    """Numbers and llama-bench's ranges, between commas: 1-4 counts by one, 0-96+32 adds, 1-64*2 multiplies."""
    read = integer(low, high)

    def expanded(item: str) -> list[int]:
        match = re.fullmatch(r"([0-9]+)-([0-9]+)(?:\+([0-9]+)|\*([0-9]+))?", item)
        if not match:
            return [read(item)]
        factor, step = (int(match[4]), 0) if match[4] else (1, int(match[3] or 1))
        numbers, last = [read(match[1])], read(match[2])
        while numbers[-1] < numbers[-1] * factor + step <= last and len(numbers) <= MAX_RANGE:
            numbers.append(numbers[-1] * factor + step)
        if numbers[0] > last or numbers[-1] * factor + step <= last or len(numbers) > MAX_RANGE:
            raise ValueError(f"ranges that rise, of at most {MAX_RANGE} numbers")
        return numbers

    return lambda text: tuple(number for numbers in comma_list(expanded)(text) for number in numbers)


def text_file(path: str, *, secret: bool = False) -> str:
    """The text, however it was saved. A `secret` path is not repeated: it could be the key itself, by mistake."""
    name = "the file" if secret else path
    try:
        with open(os.path.expanduser(path), "rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise ConfigError(f"{name} is larger than {MAX_FILE_BYTES >> 20} MiB; check the path")
        text = data.decode(json.detect_encoding(data))  # UTF-8 or, as PowerShell writes, UTF-16; no BOM is left
    except OSError as error:
        raise ConfigError(f"{name} cannot be read ({error.strerror}); check the path") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{name} is not UTF-8 text; save it as UTF-8") from None
    if not text.strip():
        raise ConfigError(f"{name} is empty; check the path")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def key_file(path: str) -> list[str]:
    """One key a line; `#` starts a line of comment."""
    lines = [line.strip() for line in text_file(path, secret=True).split("\n")]
    if keys := [line for line in lines if line and not line.startswith("#")]:
        return keys
    raise ConfigError("the file holds no key; write one on each line")


def json_object(text: str) -> dict[str, Any]:
    try:
        return msgspec.json.decode(text, type=dict[str, Any])
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
        raise ConfigError(f"this is no JSON object ({error})") from None


def json_file(path: str) -> dict[str, Any]:
    return json_object(text_file(path))


def folder(path: str) -> Path:
    if not os.path.isdir(os.path.expanduser(path)):
        raise ConfigError(f"{path!r} is not a folder; create it first")
    return Path(path).expanduser()
