"""The status view, on a real engine."""

import re
import threading
from contextlib import closing
from dataclasses import replace

import psutil
import pytest

from pyllama.engine.config import EngineConfig
from pyllama.engine.engine import Engine
from pyllama.engine.request import Request, Token
from pyllama.engine.sampling.settings import Sampling
from pyllama.engine.status import SlotStatus
from tests.support.http import Client
from tests.support.scripted_engine import PATIENCE


@pytest.fixture(scope="module")
def engine(tiny_file):
    """Held in the middle of a reply, by a sink that does not return."""
    reached, released = threading.Event(), threading.Event()

    def sink(event):
        if isinstance(event, Token):
            reached.set()
            released.wait()

    with closing(Engine(tiny_file("llama"), EngineConfig(threads=1, parallel=2, context=256))) as engine:
        engine.submit(Request(prompt=[5] * 70, max_tokens=9, sampling=Sampling(ignore_eos=True)), sink)
        try:
            assert reached.wait(PATIENCE)
            yield engine
        finally:
            released.set()


def test_the_view_shows_requests_cache_and_nodes(chat, engine, monkeypatch):
    chat.press("Server status")
    chat.shows(".card:nth-child(2) :is(p, td)", "1 of 2 slots busy, 0 waiting", "0", "Writing", "70", "0", "1 of 9")
    assert 0 < chat.find(".card:nth-child(3) label:first-of-type progress").get_property("value") < 1
    assert chat.texts(".card:nth-child(4) td:first-child") == [str(node.id) for node in engine.placement.nodes]
    number, unit = re.search(r"([\d.]+) ([GT])iB in all", *chat.texts("#status")).groups()
    assert float(number) * {"G": 2**30, "T": 2**40}[unit] == pytest.approx(psutil.virtual_memory().total, rel=0.05)
    assert 0 < chat.find(".card:last-child label:first-of-type progress").get_property("value") < 1
    [view] = chat.texts("#status")
    assert f"{engine.placement.kernels} kernels" in view and "Context of 256 tokens" in view
    assert "NaN" not in view and "undefined" not in view

    status = engine.status()
    request = replace(status.slots[0].request, prompt_tokens=80_000, computed_tokens=20_000, generated_tokens=0)
    totals = replace(status.totals, prompt_tokens=100, prompt_seconds=10)
    totals = replace(totals, cached_tokens=90, disk_tokens=20, read_ahead_tokens=30)
    status = replace(status, disk_bytes=2**30, disk_limit=2**32)
    monkeypatch.setattr(engine, "status", lambda: replace(status, slots=[SlotStatus(True, request)], totals=totals))
    chat.mentions("#status", "Reading 25%, 1 h 40 min left")
    assert chat.texts(".card:nth-child(3) dd") == ["40", "20", "30"]
    assert chat.find(".card:nth-child(3) label:last-of-type progress").get_property("value") == 0.25


def test_no_slots_hides_single_requests(serve):
    status = Client(serve(slots=False)[1]).get("/page/status").json()
    assert (status["busy"], status["running"]) == (1, None)
