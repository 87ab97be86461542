"""The HTTP API. Only `app` knows the web framework, so another host can serve the same routes through `respond`."""

from pyllama.server.app import create_app, listen
from pyllama.server.dispatch import respond
from pyllama.server.options import Options
from pyllama.server.service import Model, Service
from pyllama.server.wire import Incoming

__all__ = ["Incoming", "Model", "Options", "Service", "create_app", "listen", "respond"]
