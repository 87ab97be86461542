import pytest


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """No test here touches the user's cache."""
    monkeypatch.setenv("PYLLAMA_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"
