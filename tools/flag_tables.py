"""Writes the tables of docs/flags.md from the commands' own. Run it after changing a flag."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from pyllama.cli import perplexity
from pyllama.cli.chat import CONVERSATION, ORDERS
from pyllama.cli.cluster import CLUSTER
from pyllama.cli.flags import bench
from pyllama.cli.flags.table import Flag, Groups
from pyllama.cli.serve import COMMAND

PAGE = Path(__file__).parents[1] / "docs/flags.md"


def updated(page: str) -> str:
    """The page with each part between `<!-- NAME -->` and `<!-- end -->` written anew."""
    irregular = [(f"`{name}`", f"`{flag}`") for name, flag in (COMMAND.variables or {}).items()]
    parts = {
        "serve": "\n\n".join(f"### {heading}\n\n{_flags(flags)}" for heading, flags in COMMAND.groups.items()),
        "ignored": _reasons(COMMAND.ignored),
        "refused": _reasons(COMMAND.refused),
        "variables": _table("Variable", "Flag", irregular),
        "cluster": _flags(CLUSTER),
        "chat": _flags(CONVERSATION),
        "bench": _flags(_own(bench.COMMAND.groups)),
        "perplexity": _flags(_own(perplexity.COMMAND.groups)),
        "commands": _table("Command", "Meaning", [(f"`{name}`", _text(text)) for name, text in ORDERS.items()]),
    }
    return re.sub(r"(?s)<!-- (\w+) -->.*?<!-- end -->", lambda m: f"<!-- {m[1]} -->\n{parts[m[1]]}\n<!-- end -->", page)


def _own(groups: Groups) -> list[Flag]:
    """Those that the server's tables do not describe."""
    return [flag for flags in groups.values() for flag in flags if COMMAND.known.get(flag.spellings[0]) != flag]


def _flags(flags: Sequence[Flag]) -> str:
    return _table("Flag", "Meaning", [(f"`{flag.usage}`", _text(flag.meaning)) for flag in flags])


def _reasons(groups: Groups) -> str:
    def named(flag: Flag) -> str:
        return f"`{' '.join(flag.spellings)}`" + (f" ({flag.help})" if flag.help else "")

    return _table("Why", "Flags", [(_text(why), ", ".join(map(named, flags))) for why, flags in groups.items()])


def _text(text: str) -> str:
    return re.sub(r"[\\*<]", r"\\\g<0>", text)


def _table(left: str, right: str, rows: Iterable[tuple[str, str]]) -> str:
    lines = ["| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in rows]
    return "\n".join([f"| {left} | {right} |", "|---|---|", *lines])


if __name__ == "__main__":
    PAGE.write_text(updated(PAGE.read_text()))
