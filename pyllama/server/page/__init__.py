"""The chat page: its files, its formulas and colours, and the figures of its status view."""

from pyllama.server.page.files import asset, index
from pyllama.server.page.overview import overview
from pyllama.server.page.rendering import render

__all__ = ["asset", "index", "overview", "render"]
