"""The table of routes."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from pyllama.server import native, openai_chat, page, status
from pyllama.server.service import Call
from pyllama.server.wire import Response

Handler = Callable[[Call], Awaitable[Response]]


@dataclass(frozen=True)
class Route:
    method: str
    paths: str  # with spaces between; a * at the end of one stands for any rest
    handler: Handler
    public: bool = False  # it needs no key
    needs: tuple[str, str] | None = None  # the option that switches it on, and the flag to name in the 501


def in_thread(handler: Callable[[Call], Response]) -> Handler:
    return lambda call: asyncio.to_thread(handler, call)


ROUTES = [
    Route("GET", "/ /index.html", page.index, public=True, needs=("webui", "--webui")),
    Route("GET", "/page/status", page.overview, needs=("webui", "--webui")),
    Route("GET", "/page/*", page.asset, public=True, needs=("webui", "--webui")),
    Route("GET", "/health /v1/health", status.health, public=True),
    Route("GET", "/models /v1/models", status.models, public=True),
    Route("POST", "/tokenize", in_thread(native.tokenize)),
    Route("POST", "/detokenize", in_thread(native.detokenize)),
    Route("POST", "/completion /completions", native.completion),
    Route("POST", "/v1/chat/completions /chat/completions", openai_chat.chat_completions),
]
