"""The chat page: its files, and the figures of its status view."""

from pyllama.server.page.files import asset, index
from pyllama.server.page.overview import overview

__all__ = ["asset", "index", "overview"]
