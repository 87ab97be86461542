"""`pyllama serve`: listen, load, and answer until a signal comes."""

import logging
import os
import signal
import threading
import time
from collections.abc import Mapping
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any

from pyllama.cli.progress import load_progress
from pyllama.cli.serve_flags import COMMAND, engine_config, sampling_changes
from pyllama.engine.engine import Engine
from pyllama.engine.sampler import Sampler
from pyllama.modelfile import resolve_model
from pyllama.server import Model, Service, listen
from pyllama.text import TextStream

logger = logging.getLogger(__name__)


def main(argv: list[str]) -> int:
    values = COMMAND.parse(argv)
    if values["verbose"]:
        logging.getLogger("pyllama").setLevel(logging.DEBUG)
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with suppress(KeyboardInterrupt):  # being told to stop is no failure, in any phase
            _serve(values)
    finally:
        signal.signal(signal.SIGTERM, previous)
    return 0


def _serve(values: Mapping[str, Any]) -> None:
    config = engine_config(values)
    service = Service()
    with listen(service, values["host"], values["port"]) as url:
        logger.info("listening on %s", url)
        path = resolve_model(values["model"], hf_repo=values["hf_repo"], hf_file=values["hf_file"], show_progress=True)
        started = time.monotonic()
        with load_progress(path.name) as on_load:
            engine = Engine(path, config, on_load)
        with closing(engine), closing(service):
            model = _model(engine, values)
            service.open(model)
            logger.info("ready after %.1f s: serving %s at %s", time.monotonic() - started, model.name, url)
            threading.Event().wait()


def _model(engine: Engine, values: Mapping[str, Any]) -> Model:
    name = (values["alias"] or "").split(",")[0].strip() or values["hf_repo"] or engine.file.path.name
    sampling = replace(engine.default_sampling, **sampling_changes(values))
    # Settings that would fail every request fail the start instead.
    Sampler(sampling, engine.tokenizer)
    TextStream(engine.tokenizer, values["stop"])
    return Model(
        engine=engine,
        name=os.fsencode(name).decode(errors="replace"),  # a file's name need not be UTF-8, but JSON must
        sampling=sampling,
        max_tokens=values["max_tokens"],
        stop=values["stop"],
    )
