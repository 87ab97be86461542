"""Turns TeX into a MathML tree, and code into coloured runs. This file is a program of its own, run by rendering.py.

It reads one job a line and answers each with a line, both in JSON. It imports nothing of pyllama, to start quickly.
"""

import json
import re
import resource
import signal
import sys
import unicodedata
from contextlib import suppress
from itertools import groupby
from typing import Any
from xml.etree.ElementTree import Element

from latex2mathml.commands import FUNCTIONS
from latex2mathml.converter import convert_to_element
from pygments.lexers import get_lexer_by_name, get_lexer_for_filename
from pygments.token import Comment, Generic, Keyword, Name, Number, Operator, String
from pygments.util import ClassNotFound

_MAX_BYTES = 2**30
_MAX_ANSWER_CHARACTERS = 2**21
_MAX_DEPTH = 64

_COLOURS = {  # the classes of markdown.css
    "comment": (Comment, Generic.Prompt),
    "keyword": (Keyword, Operator.Word, Name.Tag, Comment.Preproc, Generic.Heading, Generic.Subheading),
    "string": (String, Comment.PreprocFile, Generic.Inserted),
    "number": (Number, Name.Constant),
    "name": (Name.Function, Name.Class, Name.Builtin, Name.Decorator, Name.Attribute, Name.Variable),
    "removed": (Generic.Deleted,),
}
_CLASSES = {kind: name for name, kinds in _COLOURS.items() for kind in kinds}
_LEXER_NAMES = {"jsonc": "json", "assembly": "nasm"}

_OPERATORS = frozenset("±:;⟹⟸⟺⟶⟵")  # latex2mathml takes them for identifiers, which get no space

# What models write, and what latex2mathml needs in its place.
_REWRITES = [
    (r"(?<!\\)%", r"\\%"),  # a percentage, which as a comment would take the rest of the line with it
    (r"\\(begin|end)\{(aligned|eqnarray\*?)\}", r"\\\1{split}"),
    (r"\\(begin|end)\{(gather|multline)(ed|\*)?\}", r"\\\1{matrix}"),
    (r"\\begin\{[pbBvV]matrix\}", r"{\g<0>"),  # in a group, so that the brackets grow with their own matrix
    (r"\\end\{[pbBvV]matrix\}", r"\g<0>}"),
    (r"\\mathrm\{(\w)\}", r"{\\rm \1}"),
]


def _coloured(text: str, language: str) -> list[tuple[str, str]]:
    """Runs of a class and its text."""
    try:
        lexer = get_lexer_by_name(_LEXER_NAMES.get(language, language), startinline="<?" not in text)  # for PHP
    except ClassNotFound:
        lexer = get_lexer_for_filename(f"a.{language}")
    tokens = lexer.get_tokens_unprocessed(text + "\n")  # lexers expect whole lines
    runs = groupby(tokens, lambda token: _class(token[1]))
    *first, (name, last) = [(name, "".join(token[2] for token in run)) for name, run in runs]
    return first if last == "\n" else [*first, (name, last.removesuffix("\n"))]


def _class(kind: Any) -> str:
    return next((_CLASSES[each] for each in reversed(kind.split()) if each in _CLASSES), "")


def _typeset(text: str, display: bool) -> list[Any]:
    for pattern, replacement in _REWRITES:
        text = re.sub(pattern, replacement, text)
    if r"\\" in text and r"\begin" not in text:  # browsers break lines only in tables
        text = rf"\begin{{matrix}}{text}\end{{matrix}}"
    return _tree(convert_to_element(text, display="block" if display else "inline"), 0)


def _tree(node: Element, depth: int) -> list[Any]:
    """The tag, the attributes, and then the text or the children."""
    if depth > _MAX_DEPTH:
        raise RecursionError
    if not node.text:
        return [node.tag, node.attrib, *(_tree(child, depth + 1) for child in node)]
    text = re.sub(r"&#x([0-9A-Fa-f]+);", lambda match: chr(int(match[1], 16)), node.text)
    if node.tag == "mtext":
        return [node.tag, node.attrib, re.sub(r"\\([$%&#_{}])", r"\1", text)]
    if f"\\{text}" in FUNCTIONS:  # as an identifier it would touch its argument
        return ["mo", {"lspace": "0.1em", "rspace": "0.15em"}, text]
    if node.tag == "mi" and text in _OPERATORS:
        return ["mo", {}, text]
    if node.get("mathvariant", "normal") != "normal":
        variant = node.attrib.pop("mathvariant")
        text = "".join(_styled(character, variant) for character in text)
    return [node.tag, node.attrib, text]


def _styled(character: str, variant: str) -> str:
    """Chromium ignores mathvariant, so bold and other letters have to be Unicode's own."""
    name = re.sub("LATIN |GREEK |LETTER ", "", unicodedata.name(character, ""))
    style = variant.upper().replace("BOLD-", "BOLD ").replace("-ITALIC", " ITALIC")
    for full in (f"MATHEMATICAL {style} {name}", f"{style.replace('FRAKTUR', 'BLACK-LETTER')} {name}"):
        with suppress(KeyError):
            return unicodedata.lookup(full)
    return character


def _answer(item: dict[str, Any]) -> bytes:
    text = item["text"]
    with suppress(Exception):  # the libraries fail in many ways on text that is not what it claims to be
        result = _coloured(text, item["language"]) if item["kind"] == "code" else _typeset(text, item["display"])
        if len(answer := json.dumps(result, ensure_ascii=False)) <= _MAX_ANSWER_CHARACTERS:
            return answer.encode()
    return b"null"


if __name__ == "__main__":
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    with suppress(ValueError):  # a lower limit holds already
        resource.setrlimit(resource.RLIMIT_AS, (_MAX_BYTES, _MAX_BYTES))
    for line in sys.stdin.buffer:
        item, seconds = json.loads(line)
        signal.setitimer(signal.ITIMER_PROF, seconds)  # its signal ends this process even inside one long match
        sys.stdout.buffer.write(_answer(item) + b"\n")
        sys.stdout.buffer.flush()
