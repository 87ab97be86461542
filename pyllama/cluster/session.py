"""Starts or joins Ray, and runs an application on it."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager

import ray
from ray import serve
from ray.exceptions import RayError

from pyllama.errors import ConfigError

_NAME = "pyllama"


@contextmanager
def connected(address: str | None) -> Iterator[None]:
    """Without an address, to a Ray of our own that ends with the block."""
    logging.getLogger("ray.serve").setLevel(logging.WARNING)
    try:
        if address:
            ray.init(address, logging_level=logging.WARNING)
        else:  # only requests pass through the object store, which would by default take 30% of the memory
            ray.init("local", logging_level=logging.WARNING, include_dashboard=False, object_store_memory=2**30)
    except (ConnectionError, ValueError) as error:
        raise ConfigError(f"cannot {f'join Ray at {address}' if address else 'start Ray'}: {_cause(error)}") from None
    try:
        yield
    finally:
        ray.shutdown()


def listen(host: str, port: int) -> None:
    """On the head. If Serve is running already, it keeps the address that it has."""
    try:
        serve.start("HeadOnly", {"host": host, "port": port}, logging_config={"log_level": "WARNING"})
    except (RuntimeError, RayError):
        raise ConfigError(f"cannot listen on {host} port {port}; choose another --host or --port") from None


@contextmanager
def running(application: serve.Application) -> Iterator[None]:
    """The block starts once every replica has loaded."""
    try:
        try:
            serve.run(application, name=_NAME)
        except RuntimeError as error:
            status = serve.status().applications.get(_NAME)
            reasons = [part.message for part in status.deployments.values()] if status else []
            raise ConfigError(f"a replica cannot start: {_cause(error, *reasons)}") from None
        yield
    finally:
        serve.delete(_NAME)


def _cause(*reports: object) -> str:
    """Serve reports a failure as the text of its traceback."""
    text = "\n".join(map(str, reports))
    ours = re.findall(r"(?m)^pyllama\.[\w.]+: (.*)", text)
    return str(ours[-1]) if ours else text.strip().rpartition("\n")[2]
