import re

import pytest

from pyllama.errors import EngineError
from tools import soak
from tools.server_client import Server


def test_a_short_soak(tiny_file, capsys):
    flags = "-t 1 --seconds 2 --rounds 2 --cases 6 --cache-ram 2 --allowance 64"  # too short a warm-up for less
    soak.main([str(tiny_file("step35")), *flags.split()])
    counts = dict(re.findall(r"^([a-z ]+): (\d+)$", capsys.readouterr().out, re.MULTILINE))
    assert counts.keys() == {"bad requests", "disconnects", "replies equal to their solo run"}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", soak.PATHS)
def test_a_changed_reply_and_a_failure_are_noticed(client, engine, path, stream):
    server, case = Server(client.url.removeprefix("http://"), None), soak.request(path, "chat", stream, "Hello")
    first = soak.ask(server, case)
    assert soak.ask(server, case) == first
    engine.text = "Something else"
    assert soak.ask(server, case) != first
    engine.ending = EngineError("the logits are not finite")
    with pytest.raises(soak.SoakError, match="not finite"):
        soak.ask(server, case)


@pytest.mark.parametrize("growth", [{"memory": 109}, {"worker_memory": 29}, {"descriptors": 10}])
def test_growth_fails(growth):
    warm = soak.Usage(memory=100, worker_memory=20, cache=32, descriptors=9)
    soak.check_growth(warm, warm._replace(memory=108), allowance=8)
    with pytest.raises(soak.SoakError, match=f"{next(iter(growth))} grew"):
        soak.check_growth(warm, warm._replace(**growth), allowance=8)
