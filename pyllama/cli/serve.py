"""`pyllama serve`: listen, load, and answer until a signal comes or the engine fails."""

import ctypes
import logging
import os
import platform
import time
from contextlib import closing
from dataclasses import replace

from pyllama.cli.flags.engine import ENGINE, HUB, MODEL, ModelSource
from pyllama.cli.flags.foreign import drop_in_command
from pyllama.cli.flags.http import ROUTES, SERVER, Address, server_options
from pyllama.cli.flags.overrides import OVERRIDES
from pyllama.cli.flags.reply import CHAT, REPLIES, SAMPLING
from pyllama.cli.flags.table import Flags
from pyllama.cli.loading import load
from pyllama.cli.process.interpreter import frozen_heap, shorten_switch_interval
from pyllama.cli.process.logs import LOG, parse_and_log
from pyllama.cli.process.stopping import extend_grace
from pyllama.engine.engine import Engine
from pyllama.engine.reply_defaults import ReplyDefaults
from pyllama.server import ServedModel, Service, listen

logger = logging.getLogger(__name__)

_M_ARENA_MAX = -8
_POLL_SECONDS = 1.0

COMMAND = drop_in_command(
    "pyllama serve",
    "Serves a model over HTTP, with llama-server's flags and routes. pyllama-server is the same command. A request "
    "overrides the flags for replies, sampling and chat, and those override what the model's file recommends.",
    {
        "Model": [*MODEL, *HUB],
        "Engine": ENGINE,
        "Overrides": OVERRIDES,
        "Server": SERVER,
        "Routes": ROUTES,
        "Chat": CHAT,
        "Replies": REPLIES,
        "Sampling": SAMPLING,
        "General": LOG,
    },
)


def main(argv: list[str]) -> int:
    flags = parse_and_log(COMMAND, argv)
    share_one_heap()
    started = time.monotonic()
    service, address = Service(server_options(flags)), flags.settings(Address)
    with listen(service, address.host, address.port) as url:
        logger.info("listening on %s", url)
        engine, defaults = load(flags, service.loading)
        if folder := engine.disk_folder:
            extend_grace(lambda: folder.progress)
        shorten_switch_interval()
        with closing(engine), closing(service), frozen_heap():
            model = served_model(engine, defaults, flags)
            service.open(model)
            logger.info("ready after %.1f s: serving %s at %s", time.monotonic() - started, model.name, url)
            watch(service, engine)
    return 0


def share_one_heap() -> None:
    """glibc would give each request thread a heap, which keeps its peak size. They take turns at the GIL anyway."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)


def watch(service: Service, engine: Engine) -> None:
    """Until a signal's handler raises, or the engine fails. That ends the process, so that systemd starts another."""
    while engine.error is None:
        service.health.poll(engine)
        time.sleep(_POLL_SECONDS)
    raise engine.error


def served_model(engine: Engine, defaults: ReplyDefaults, flags: Flags) -> ServedModel:
    name = flags.settings(ModelSource).hf_repo or engine.file.path.name
    model = flags.over(ServedModel(engine=engine, name=name, defaults=defaults))
    # A name need not be UTF-8, but JSON must.
    names = [os.fsencode(name).decode(errors="replace") for name in model.aliases or [name]]
    return replace(model, name=names[0], aliases=names if model.aliases else ())
