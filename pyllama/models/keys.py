"""An architecture's metadata keys, checked for type and range. A key without a default is required."""

from collections.abc import Callable
from typing import TypeVar

from pyllama.errors import ModelError
from pyllama.modelfile import ModelFile
from pyllama.models.faults import damaged, quote

MAX_INTEGER = 2**31 - 1
MAX_BLOCKS = 1024
MAX_SCALE = 1e6

T = TypeVar("T")


class Keys:
    """Names are given without the architecture's prefix."""

    def __init__(self, file: ModelFile, architecture: str) -> None:
        self.path = file.path
        self._metadata = file.metadata
        self._prefix = f"{architecture}."
        self.blocks = self.integer("block_count", high=MAX_BLOCKS)
        self.layers = self.blocks - self.integer("nextn_predict_layers", 0, low=0, high=self.blocks)

    def __contains__(self, name: str) -> bool:
        return self._prefix + name in self._metadata

    def first_of(self, preferred: str, other: str) -> str:
        """The name to read, of two that mean the same."""
        return preferred if preferred in self else other

    def is_array(self, name: str) -> bool:
        return name in self and isinstance(self._value(name, None), list)

    def integer(self, name: str, default: int | None = None, *, low: int = 1, high: int = MAX_INTEGER) -> int:
        return self._integer(name, self._value(name, default), low, high)

    def flag(self, name: str, default: bool) -> bool:
        return bool(self.integer(name, default, low=0, high=1))

    def number(self, name: str, default: float | None = None, *, low: float, high: float) -> float:
        return self._number(name, self._value(name, default), low, high)

    def scale(self, name: str, default: float | None = None) -> float:
        """A positive factor. Converters write 0 for one that is not set."""
        if default is not None and self.number(name, 0, low=0, high=MAX_SCALE) == 0:
            return default
        return self.number(name, low=1 / MAX_SCALE, high=MAX_SCALE)

    def text(self, name: str, default: str) -> str:
        value = self._value(name, default)
        if not isinstance(value, str):
            raise self.wrong(name, value, "a string")
        return value

    def unchecked(self, name: str) -> object:
        return self._value(name, None)

    def integers(self, name: str, default: int | None = None, *, low: int = 1, high: int = MAX_INTEGER) -> list[int]:
        """One integer for each layer."""
        return self._per_layer(name, default, lambda value: self._integer(name, value, low, high))

    def numbers(self, name: str, default: float | None = None, *, low: float, high: float) -> list[float]:
        """One number for each layer."""
        return self._per_layer(name, default, lambda value: self._number(name, value, low, high))

    def leading_integers(self, name: str, *, low: int, high: int) -> list[int]:
        """One integer for each layer, from a list that may be longer."""
        value = self._value(name, None)
        if not isinstance(value, list) or len(value) < self.layers:
            raise self.wrong(name, value, f"a value for each of the {self.layers} layers")
        return [self._integer(name, entry, low, high) for entry in value[: self.layers]]

    def wrong(self, name: str, value: object, expected: str) -> ModelError:
        return damaged(self.path, f"the key {self._prefix}{name} holds {quote(value)} where {expected} is expected")

    def _value(self, name: str, default: object) -> object:
        value = self._metadata.get(self._prefix + name, default)
        if value is None:
            raise damaged(self.path, f"the key {self._prefix}{name} is missing")
        return value

    def _per_layer(self, name: str, default: object, check: Callable[[object], T]) -> list[T]:
        value = self._value(name, default)
        if not isinstance(value, list):
            return [check(value)] * self.layers
        if len(value) not in (self.layers, self.blocks):
            raise self.wrong(name, value, f"one value for each of the {self.blocks} blocks")
        return [check(entry) for entry in value[: self.layers]]

    def _integer(self, name: str, value: object, low: int, high: int) -> int:
        if not isinstance(value, int) or not low <= value <= high:
            raise self.wrong(name, value, f"an integer from {low} to {high}")
        return int(value)

    def _number(self, name: str, value: object, low: float, high: float) -> float:
        if isinstance(value, bool) or not isinstance(value, int | float) or not low <= value <= high:  # NaN too
            raise self.wrong(name, value, f"a number from {low:g} to {high:g}")
        return float(value)
