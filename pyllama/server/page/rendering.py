"""Typesets formulas and colours code for the page. The route is the page's own, so its shape may change with the page.

A child process does the work, since a lexer's regular expression can run for minutes and holds the GIL meanwhile.
"""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated

import msgspec

from pyllama.server.http import wire
from pyllama.server.http.body import read_object
from pyllama.server.http.wire import Response
from pyllama.server.service import Call
from pyllama.text.child_processes import ChildProcesses
from pyllama.validation import validate

MAX_ITEMS = 64
MAX_FORMULA_CHARACTERS = 4000
MAX_CODE_CHARACTERS = 100_000
SECONDS = 3.0  # of CPU time, for one item

_process = ChildProcesses(Path(__file__).with_name("rendering_process.py"), 1, "renders formulas and code")
_queue = ThreadPoolExecutor(1, "pyllama-render")  # so that waiting items take no thread from other requests


class _Formula(msgspec.Struct, tag_field="kind", tag="formula"):
    text: Annotated[str, msgspec.Meta(max_length=MAX_FORMULA_CHARACTERS)]
    display: bool = False


class _Code(msgspec.Struct, tag_field="kind", tag="code"):
    text: Annotated[str, msgspec.Meta(max_length=MAX_CODE_CHARACTERS)]
    language: Annotated[str, msgspec.Meta(max_length=100)]


class _Body(msgspec.Struct):
    items: Annotated[list[_Formula | _Code], msgspec.Meta(max_length=MAX_ITEMS)]


async def render(call: Call) -> Response:
    """One result for each item, which is null if it cannot be rendered."""
    body = await call.work(lambda call: validate(read_object(call.body), _Body))
    loop = asyncio.get_running_loop()
    return wire.json_response({"results": [await loop.run_in_executor(_queue, _result, item) for item in body.items]})


def _result(item: _Formula | _Code) -> msgspec.Raw | None:
    answer = _process.ask(msgspec.json.encode([item, SECONDS]) + b"\n")
    return msgspec.Raw(answer) if isinstance(answer, bytes) else None
