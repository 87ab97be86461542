"""The table of routes, and the answer to one request, in terms that no web framework owns."""

import asyncio
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable
from contextlib import ExitStack, asynccontextmanager
from reprlib import repr as brief

from pyllama.server import native, openai_chat, status
from pyllama.server.errors import NotFoundError, TooLargeError
from pyllama.server.service import Call, Service
from pyllama.server.wire import MAX_BODY_BYTES, Response, error_response

Handler = Callable[[Call], Awaitable[Response]]


def _in_thread(handler: Callable[[Call], Response]) -> Handler:
    return lambda call: asyncio.to_thread(handler, call)


ROUTES: dict[str, tuple[str, Handler]] = {
    "/health": ("GET", status.health),
    "/v1/health": ("GET", status.health),
    "/models": ("GET", status.models),
    "/v1/models": ("GET", status.models),
    "/tokenize": ("POST", _in_thread(native.tokenize)),
    "/detokenize": ("POST", _in_thread(native.detokenize)),
    "/completion": ("POST", native.completion),
    "/completions": ("POST", native.completion),
    "/chat/completions": ("POST", openai_chat.chat_completions),
    "/v1/chat/completions": ("POST", openai_chat.chat_completions),
}


@asynccontextmanager
async def respond(service: Service, method: str, path: str, body: AsyncIterable[bytes]) -> AsyncIterator[Response]:
    """The response, which may be an error. Send it inside the block: leaving cancels whatever is still running."""
    with ExitStack() as cleanup:
        try:
            handler = _find(method, path)
            response = await handler(Call(service.model(), await _read(body), cleanup))
        except ConnectionError:
            raise  # nobody is left to answer
        except Exception as error:
            response = error_response(error)
        yield response


def _find(method: str, path: str) -> Handler:
    if path not in ROUTES:
        raise NotFoundError(f"there is no route {brief(path)}; the routes are {', '.join(ROUTES)}")
    expected, handler = ROUTES[path]
    if method != expected and (method, expected) != ("HEAD", "GET"):
        raise NotFoundError(f"{path} takes {expected}, not {method}")
    return handler


async def _read(chunks: AsyncIterable[bytes]) -> bytes:
    body = bytearray()
    async for chunk in chunks:
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            raise TooLargeError(f"the request body is larger than the limit of {MAX_BODY_BYTES // 2**20} MiB")
    return bytes(body)
