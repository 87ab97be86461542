"""JSON and server-sent events, in and out."""

import codecs
import re
from collections.abc import AsyncIterable, AsyncIterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec

from pyllama.errors import RequestError
from pyllama.server import errors

T = TypeVar("T")
Json = dict[str, Any]

MAX_BODY_BYTES = 16 * 2**20

_JSON = {"Content-Type": "application/json; charset=utf-8"}
_EVENTS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
_PLACE = re.compile(r"(?P<fault>.*) - at `\$\.?(?P<path>[^`]*)`")


@dataclass(frozen=True)
class Incoming:
    method: str
    path: str
    query: Mapping[str, str]
    headers: Mapping[str, str]  # looked up by their names in lower case
    body: AsyncIterable[bytes]


@dataclass(frozen=True)
class Response:
    status: int
    headers: Mapping[str, str]
    body: bytes | AsyncIterator[bytes]


def read_object(body: bytes) -> Json:
    """The body's fields, without those that are null, since null asks for the default."""
    try:
        value = msgspec.json.decode(body.removeprefix(codecs.BOM_UTF8))
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise RequestError(f"the request body is not valid JSON in UTF-8 ({error})") from None
    except RecursionError:
        raise RequestError("the request body is nested too deeply") from None
    if not isinstance(value, dict):
        raise RequestError("the request body must be a JSON object")
    return {name: field for name, field in value.items() if field is not None}


def validate(fields: Json, shape: type[T]) -> T:
    try:
        return msgspec.convert(fields, shape)
    except msgspec.ValidationError as error:
        place = _PLACE.fullmatch(str(error))
        subject, fault = (place["path"], place["fault"]) if place else ("the request", str(error))
        raise RequestError(f"{subject} is not valid: {fault[0].lower()}{fault[1:]}") from None


def json_response(value: object) -> Response:
    return Response(200, _JSON, msgspec.json.encode(value))


def error_response(error: Exception) -> Response:
    details = errors.report(error)
    headers = _JSON | {"Retry-After": "1"} if details["code"] == 503 else _JSON
    return Response(details["code"], headers, msgspec.json.encode({"error": details}))


def event_response(events: AsyncIterator[object], *, last: bytes = b"") -> Response:
    """A stream of JSON events, and then `last`. The status is long gone when a failure comes, so it is an event."""

    async def frames() -> AsyncIterator[bytes]:
        try:
            async for event in events:
                yield _frame(event)
        except Exception as error:
            yield _frame({"error": errors.report(error)})
        if last:
            yield last

    return Response(200, _EVENTS, frames())


def _frame(event: object) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(event)
