"""The dialect of Jinja that chat templates are written in, run in a sandbox."""

import json
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from pyllama.errors import RequestError
from pyllama.text.masking import Mask

MAX_PROMPT_CHARACTERS = 2**26

_MASK = "the mask"  # its key in the context: not a name that a template can spell


class RefusalError(RequestError):
    """The template called raise_exception."""


class Program:
    """A compiled template. One that does not compile keeps its `fault`, and fails only when it is run."""

    def __init__(self, source: str) -> None:
        self.fault: str | None = None
        try:
            self._template = _ENVIRONMENT.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            self.fault = f"line {error.lineno}: {error.message}"
        except (RecursionError, SyntaxError, ValueError) as error:  # past the limits of Python's own compiler
            self.fault = str(error)

    def run(self, variables: Mapping[str, Any], mask: Mask) -> str:
        if self.fault is not None:
            raise RequestError(f"the chat template is broken ({self.fault}); supply another, or send a plain prompt")
        parts, size = [], 0
        try:
            for part in self._template.generate({**variables, _MASK: mask}):
                parts.append(part)
                size += len(part)
                if size > MAX_PROMPT_CHARACTERS:
                    raise OverflowError(f"the prompt is longer than {MAX_PROMPT_CHARACTERS} characters")
        except RefusalError as error:
            raise RefusalError(f"the chat template refuses these messages: {mask.reveal(str(error))}") from None
        except Exception as error:  # a template is a program, and can fail in any way that Python can
            cause = mask.reveal(str(error)) or type(error).__name__
            raise RequestError(f"the chat template failed on these messages: {cause}") from error
        return "".join(parts)


class _Generation(Extension):
    """{% generation %} marks the text that is trained on, and means nothing here."""

    tags = {"generation"}  # noqa: RUF012 (the base class declares it so)

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: object) -> NoReturn:
    raise RefusalError(message)


@jinja2.pass_context
def _tojson(
    context: Context,
    value: object,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which is not what models were trained on."""
    text = json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys, default=_as_json
    )
    mask: Mask = context[_MASK]
    return mask.unescape(text) if ensure_ascii else text


def _as_json(value: Any) -> list[Any] | None:
    """For a missing value, and for the generators that filters such as `map` return."""
    return None if isinstance(value, jinja2.Undefined) else list(value)


_ENVIRONMENT = ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation]
)
# Jinja's own `safe` would make `+` escape its other operand as HTML.
_ENVIRONMENT.filters.update(tojson=_tojson, safe=str)
_ENVIRONMENT.globals.update(raise_exception=_raise_exception, strftime_now=lambda form: datetime.now().strftime(form))
