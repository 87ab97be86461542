import pytest

from pyllama import LLM
from tests.support.scripted_engine import ScriptedEngine


@pytest.fixture(scope="session")
def path(tiny_file):
    return tiny_file("step35")


@pytest.fixture(scope="module")
def llm(path):
    with LLM(path, context=2048, threads=1, parallel=2) as llm:
        yield llm


@pytest.fixture
def scripted(path, monkeypatch):
    """An LLM whose replies never end by themselves, and its engine."""
    engine = ScriptedEngine(path)
    engine.text, engine.ending = "AB", None
    engine.check = lambda _: None
    monkeypatch.setattr("pyllama.llm.model.Engine", lambda *_: engine)
    with LLM(path) as llm:
        yield llm, engine
