import sqlite3

import pytest

from pyllama.engine.disk import loads


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    """Not for a writer that runs only when the test says so, and not for thousands of flushes of the index."""
    monkeypatch.setattr(loads, "WRITER_SECONDS", 0)
    monkeypatch.setattr(loads, "PATIENCE_SECONDS", 10_000)
    connect = sqlite3.connect

    def unflushed(*arguments, **keywords):
        connection = connect(*arguments, **keywords)
        connection.execute("PRAGMA synchronous = OFF")
        return connection

    monkeypatch.setattr(sqlite3, "connect", unflushed)
