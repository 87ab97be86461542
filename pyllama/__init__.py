"""A NUMA-aware CPU inference engine for very large GGUF mixture-of-experts models.

The names in `__all__` are the public interface. Everything in the submodules may change without notice.
"""

import importlib
from typing import TYPE_CHECKING

from pyllama.errors import (
    BusyError,
    ConfigError,
    ContextOverflowError,
    EngineError,
    ModelError,
    PyllamaError,
    RequestError,
)
from pyllama.version import __version__

__all__ = [
    "LLM",
    "BusyError",
    "Completion",
    "ConfigError",
    "ContextOverflowError",
    "EngineError",
    "ModelError",
    "PyllamaError",
    "RequestError",
    "Stream",
    "ToolCall",
    "__version__",
]

if TYPE_CHECKING:
    from pyllama.llm import LLM, Completion, Stream, ToolCall
else:

    def __getattr__(name: str) -> object:
        """Loads numpy and the native code only when they are wanted."""
        if name not in __all__:
            raise AttributeError(f"module 'pyllama' has no attribute {name!r}")
        return getattr(importlib.import_module("pyllama.llm"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
