"""The HTTP API. Only `app` knows the web framework, so another host can serve the same routes through `respond`."""

from pyllama.server.app import create_app, listen
from pyllama.server.routes import respond
from pyllama.server.service import Model, Service

__all__ = ["Model", "Service", "create_app", "listen", "respond"]
