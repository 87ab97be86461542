"""Command lines by llama-server's rules, from one table that also writes --help.

argparse cannot follow those rules: it reads `-tb` as `-t b`, accepts prefixes, and takes some values for flags.
"""

import difflib
import math
import shutil
import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, TypeVar

from pyllama.errors import ConfigError
from pyllama.version import __version__

T = TypeVar("T")

_HELP_COLUMN = 34


@dataclass(frozen=True)
class Flag:
    """One row of a table. Several rows may share a key, as `--mmap` and `--no-mmap` do."""

    usage: str  # the spellings, then the value's name if the flag takes one: "-c --ctx-size N"
    key: str
    help: str
    read: Callable[[str], Any] = str  # its ValueError says what was expected: "a whole number"
    _: KW_ONLY
    default: Any = None
    stores: Any = True  # what a flag without a value gives
    collects: bool = False  # repeats make a list; otherwise the last one wins

    @property
    def spellings(self) -> list[str]:
        return [word for word in self.usage.split() if word.startswith("-")]

    @property
    def value_name(self) -> str:
        return " ".join(word for word in self.usage.split() if not word.startswith("-"))


_HELP = Flag("-h --help --usage", "help", "show this help")
_VERSION = Flag("--version", "version", "show the version")


@dataclass(frozen=True)
class Command:
    name: str  # as it is typed: "pyllama serve"
    summary: str
    groups: Mapping[str, Sequence[Flag]]  # by their headings in --help
    operands: Sequence[str] = ()  # the keys of required words that follow no flag

    def parse(self, argv: Sequence[str]) -> dict[str, Any]:
        """Every key of the table, with its default if no flag set it. --help and --version print and exit."""
        flags = [flag for group in self.groups.values() for flag in group]
        known = {spelling: flag for flag in (_HELP, _VERSION, *flags) for spelling in flag.spellings}
        values: dict[str, Any] = {flag.key: [] if flag.collects else flag.default for flag in reversed(flags)}
        missing = list(self.operands)
        words = iter(argv)
        for word in words:
            flag = known.get(word.replace("_", "-") if word.startswith("--") else word)
            if flag is _HELP or flag is _VERSION:
                print(self.help() if flag is _HELP else f"pyllama {__version__}")
                raise SystemExit(0)
            if flag is not None:
                value = _value(word, flag, words) if flag.value_name else flag.stores
                values[flag.key] = [*values[flag.key], value] if flag.collects else value
            elif missing and not word.startswith("-"):
                values[missing.pop(0)] = word
            else:
                raise ConfigError(self._complaint(word, known))
        if missing:
            raise ConfigError(f"{missing[0].upper()} is missing; see {self.name} --help")
        return values

    def help(self) -> str:
        width = min(max(shutil.get_terminal_size().columns, 80), 120)
        lines = [" ".join(["usage:", self.name, *map(str.upper, self.operands), "[FLAGS]"]), ""]
        lines += textwrap.wrap(self.summary, width)
        general = [*self.groups.get("General", ()), _HELP, _VERSION]
        for heading, flags in {**self.groups, "General": general}.items():
            lines += ["", f"{heading}:"]
            for flag in flags:
                lines += _help_lines(flag, width)
        return "\n".join(lines)

    def _complaint(self, word: str, known: Mapping[str, Flag]) -> str:
        if not word.startswith("-"):
            return f"the word {word!r} belongs to no flag; see {self.name} --help"
        name, _, value = word.partition("=")  # the value is never repeated: it could be a key
        plain = name.lstrip("-").replace("_", "-").lower()
        by_name = {spelling.lstrip("-").lower(): spelling for spelling in known}
        close = [by_name[match] for match in difflib.get_close_matches(plain, by_name, n=1, cutoff=0.75)]
        if value and plain in by_name:
            return f"a flag is not joined to a value by '='; write {close[0]} {known[close[0]].value_name}".rstrip()
        close = close or [spelling for other, spelling in by_name.items() if len(plain) > 2 and plain in other]
        return f"unknown flag {name}; " + (f"did you mean {close[0]}?" if close else f"see {self.name} --help")


def _value(word: str, flag: Flag, words: Iterator[str]) -> Any:
    text = next(words, None)
    if text is None:
        raise ConfigError(f"{word} needs a value: {word} {flag.value_name}")
    try:
        return flag.read(text)
    except ValueError as error:
        raise ConfigError(f"{word} takes {error}, not {text!r}") from None


def _help_lines(flag: Flag, width: int) -> list[str]:
    left = f"  {', '.join(flag.spellings)} {flag.value_name}".rstrip()
    text = flag.help
    if flag.value_name and flag.default is not None:
        shown = ",".join(map(str, flag.default)) if isinstance(flag.default, list | tuple) else flag.default
        text += f" (default: {shown})"
    lines = [" " * _HELP_COLUMN + line for line in textwrap.wrap(text, width - _HELP_COLUMN)]
    if len(left) + 2 > _HELP_COLUMN:
        return [left, *lines]
    return [left + lines[0][len(left) :], *lines[1:]]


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


def comma_list(read: Callable[[str], T]) -> Callable[[str], list[T]]:
    return lambda text: [read(item.strip()) for item in text.split(",")]
