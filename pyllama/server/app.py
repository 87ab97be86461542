"""The routes on aiohttp."""

import asyncio
import logging
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from aiohttp import web
from aiohttp.http import HttpProcessingError

from pyllama.errors import ConfigError
from pyllama.server.dispatch import respond
from pyllama.server.service import Service
from pyllama.server.wire import Incoming

logger = logging.getLogger(__name__)
# Malformed HTTP is the client's fault, and it has been told so. aiohttp would also log a traceback with its bytes.
logger.addFilter(lambda record: not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError)))

_SHUTDOWN_SECONDS = 1.0  # for the last events to reach clients that are still reading


def create_app(service: Service) -> web.Application:
    """Run it with `handler_cancellation=True`, or a client that leaves is noticed only at the next write."""

    async def handle(request: web.Request) -> web.StreamResponse:
        incoming = Incoming(request.method, request.path, request.query, request.headers, request.content.iter_any())
        async with respond(service, incoming) as response:
            if isinstance(response.body, bytes):
                return web.Response(status=response.status, headers=response.headers, body=response.body)
            stream = web.StreamResponse(status=response.status, headers=response.headers)
            with suppress(ConnectionError):
                await stream.prepare(request)
                async for frame in response.body:
                    await stream.write(frame)
            return stream

    app = web.Application()
    app.router.add_route("*", "/{path:(?s:.*)}", handle)
    return app


@contextmanager
def listen(service: Service, host: str, port: int) -> Iterator[str]:
    """Serves from a thread of its own while the block runs, and gives the URL. Port 0 picks a free one.

    That leaves the main thread to load the model, where a signal can interrupt even a download.
    """
    runner = web.AppRunner(
        create_app(service),
        handler_cancellation=True,
        logger=logger,
        access_log=None,
        shutdown_timeout=_SHUTDOWN_SECONDS,
        auto_decompress=False,
    )
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, name="pyllama-http", daemon=True)
    thread.start()
    try:
        yield asyncio.run_coroutine_threadsafe(_bind(runner, host, port), loop).result()
    finally:
        service.close()
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


async def _bind(runner: web.AppRunner, host: str, port: int) -> str:
    await runner.setup()
    try:
        await web.TCPSite(runner, host, port).start()
    except (OSError, UnicodeError) as error:
        number = getattr(error, "errno", None) or 0
        cause = os.strerror(number).lower() if number > 0 else "it is no address of this machine"
        raise ConfigError(f"cannot listen on {host} port {port} ({cause}); choose another --host or --port") from None
    return f"http://{f'[{host}]' if ':' in host else host}:{runner.addresses[0][1]}"
