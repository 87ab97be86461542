"""The HTTP API. Only `app` and `connection` know the web framework, so another host can reuse `respond`."""

from pyllama.server.app import listen
from pyllama.server.dispatch import respond
from pyllama.server.options import Options
from pyllama.server.service import Model, Service
from pyllama.server.wire import Incoming

__all__ = ["Incoming", "Model", "Options", "Service", "listen", "respond"]
