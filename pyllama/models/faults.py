"""The two ways in which a well-formed GGUF file can still be refused."""

from pathlib import Path

from pyllama.errors import ModelError
from pyllama.modelfile.files import quote

__all__ = ["damaged", "quote", "unsupported"]


def damaged(path: Path, cause: str) -> ModelError:
    return ModelError(f"{path}: {cause}; download or convert the model again")


def unsupported(path: Path, cause: str) -> ModelError:
    return ModelError(f"{path}: {cause}; choose another model")
