"""The answer to one request, in terms that no web framework owns."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from dataclasses import replace
from reprlib import repr as brief

from pyllama.server import access
from pyllama.server.errors import NotFoundError, NotSupportedError, StalledError, TooLargeError
from pyllama.server.options import Options
from pyllama.server.routes import ROUTES, Route
from pyllama.server.service import Call, Service
from pyllama.server.wire import MAX_BODY_BYTES, Incoming, Response, error_response


@asynccontextmanager
async def respond(service: Service, incoming: Incoming) -> AsyncIterator[Response]:
    """The response, which may be an error. Send it inside the block: leaving cancels whatever is still running."""
    cors: dict[str, str] = {}
    with ExitStack() as cleanup:
        try:
            cors = access.cors_headers(service.options, incoming.headers)
            response = await _answer(service, incoming, cleanup)
        except ConnectionError:
            raise  # nobody is left to answer
        except Exception as error:
            response = error_response(error)
        yield replace(response, headers={**response.headers, **cors})


async def _answer(service: Service, incoming: Incoming, cleanup: ExitStack) -> Response:
    options = service.options
    if incoming.method == "OPTIONS":
        return Response(200, access.preflight_headers(incoming.headers), b"")
    if options.prefix and incoming.path == options.prefix:  # the page's relative links need the slash
        return Response(308, {"Location": f"{options.prefix}/"}, b"")
    try:
        route, rest = _find(options, incoming)
    except NotFoundError:
        access.check_key(options, incoming.headers)
        raise
    if not route.public:
        access.check_key(options, incoming.headers)
    if route.needs and not getattr(options, route.needs[0]):
        raise NotSupportedError(f"{brief(incoming.path)} is switched off; start the server with {route.needs[1]}")
    body = await _read(options, incoming) if route.method == "POST" else b""
    return await route.handler(Call(service, incoming, rest, body, cleanup))


def _find(options: Options, incoming: Incoming) -> tuple[Route, str]:
    path, methods = incoming.path, []
    for route in ROUTES:
        for pattern in route.paths.split():
            start = options.prefix + pattern.removesuffix("*")
            if path.startswith(start) if pattern.endswith("*") else path == start:
                if route.method == ("GET" if incoming.method == "HEAD" else incoming.method):
                    return route, path.removeprefix(start)
                methods.append(route.method)
    if methods:
        raise NotFoundError(f"{brief(path)} takes {' or '.join(methods)}, not {incoming.method}")
    known = dict.fromkeys(options.prefix + route.paths.split()[0] for route in ROUTES)
    raise NotFoundError(f"there is no route {brief(path)}; the routes are {', '.join(known)}")


async def _read(options: Options, incoming: Incoming) -> bytes:
    body, chunks = bytearray(), aiter(incoming.body)
    while len(body) <= MAX_BODY_BYTES:
        try:
            async with asyncio.timeout(options.timeout if options.timeout > 0 else None):
                body += await anext(chunks)
        except StopAsyncIteration:
            return bytes(body)
        except TimeoutError:
            raise StalledError(f"the rest of the request body did not come within {options.timeout:g} s") from None
    raise TooLargeError(f"the request body is larger than the limit of {MAX_BODY_BYTES // 2**20} MiB")
