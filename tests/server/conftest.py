import pytest

from pyllama.server import Model, Service, listen
from tests.support.http import Client
from tests.support.scripted_engine import ScriptedEngine
from tests.support.tiny_models import write_model


@pytest.fixture(scope="session")
def model_path(tmp_path_factory):
    return write_model("llama", tmp_path_factory.mktemp("server") / "tiny.gguf")


@pytest.fixture
def engine(model_path):
    return ScriptedEngine(model_path)


@pytest.fixture
def service(engine):
    service = Service()
    service.open(Model(engine=engine, name="team/tiny", sampling=engine.default_sampling))
    return service


@pytest.fixture
def client(service):
    with listen(service, "127.0.0.1", 0) as url:
        yield Client(url)
