import pytest

from pyllama.engine.kv import fallbacks


@pytest.fixture
def no_regular_fallbacks(monkeypatch):
    """For tests of the other places at which resume data is kept."""
    monkeypatch.setattr(fallbacks, "_CACHE_SHARE", 0)
