import functools

import pytest

from tests.support.tiny_models import F32, write_model


@pytest.fixture(scope="session")
def tiny_file(tmp_path_factory):
    """The path of a case, written once."""
    folder = tmp_path_factory.mktemp("tiny")
    write = functools.cache(lambda name, kind: write_model(name, folder / f"{name}.{kind.name}.gguf", kind))
    return lambda name, weight_type=F32: write(name, weight_type)
