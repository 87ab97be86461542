"""Architectures as data, and the weight loader."""

from pyllama.models.architectures import describe
from pyllama.models.spec import ModelSpec

__all__ = ["ModelSpec", "describe"]
