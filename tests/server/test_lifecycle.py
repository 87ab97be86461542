import asyncio
import threading
from contextlib import closing

import pytest

from pyllama.errors import ConfigError, EngineError
from pyllama.server import Model, Service, listen, respond
from tests.support.http import Client, finish
from tests.support.scripted_engine import PATIENCE

BODY = {"prompt": "x", "messages": [{"role": "user", "content": "x"}]}


def test_health_follows_the_model(engine):
    service = Service()
    with listen(service, "127.0.0.1", 0) as url:
        client = Client(url)
        for reply in (client.get("/health"), client.get("/v1/models"), client.post("/completion", BODY)):
            assert "still loading" in reply.error(503, "unavailable_error")
        service.open(Model(engine=engine, name="m", sampling=engine.default_sampling))
        assert client.get("/health").body == client.get("/v1/health").body == b'{"status":"ok"}'
        engine.error = EngineError("a step failed")
        assert "a step failed" in client.get("/health").error(503, "unavailable_error")


def test_a_port_in_use(client):
    port = int(client.url.rpartition(":")[2])
    with pytest.raises(ConfigError, match=f"port {port} .address already in use"), listen(Service(), "127.0.0.1", port):
        pass


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", ["/completion", "/v1/chat/completions"])
def test_a_disconnect_cancels_even_before_the_first_token(client, engine, route, stream):
    engine.text, engine.ending = "", None
    with closing(client.send("POST", route, BODY | {"stream": stream})):
        ticket = engine.next_ticket()
        assert client.get("/health").status == 200 and not ticket.cancelled.is_set()
    assert ticket.cancelled.wait(PATIENCE)


def test_a_client_that_never_reads_blocks_nobody(service, engine):
    engine.text, engine.ending = "x" * 400, None  # 20 MB of events, more than sockets buffer
    with listen(service, "127.0.0.1", 0) as url:
        client = Client(url)
        idle = client.send("POST", "/completion", BODY | {"stream": True, "n_probs": 1000})
        ticket = engine.next_ticket()
        engine.text, engine.ending = "y" * 400, "eos"
        assert len(client.post("/completion", BODY | {"stream": True}).events()) == 402
    idle.close()
    assert ticket.cancelled.is_set()  # nor does it hold up the shutdown


def test_a_slow_tokenizer_blocks_nobody(client, engine):
    entered, release = threading.Event(), threading.Event()

    def encode(text, **_):
        entered.set()
        release.wait(PATIENCE)
        return [5]

    engine.tokenizer.encode = encode
    slow = client.send("POST", "/tokenize", {"content": "x"})
    assert entered.wait(PATIENCE)
    engine.tokenizer.encode = lambda text, **_: [6]
    assert client.post("/tokenize", {"content": "x"}).json() == {"tokens": [6]}
    release.set()
    assert finish(slow).json() == {"tokens": [5]}


def test_a_shutdown_tells_clients_that_their_replies_are_cut(service, engine):
    engine.ending = None
    with listen(service, "127.0.0.1", 0) as url:
        calls = [Client(url).send("POST", "/v1/chat/completions", BODY | {"stream": s}) for s in (False, True)]
        engine.next_ticket(), engine.next_ticket()
        engine.close()
    assert "shutting down" in finish(calls[0]).error(503, "unavailable_error")
    *_, error, end = finish(calls[1]).events()
    assert (error["error"]["code"], end) == (503, "[DONE]")


def test_the_routes_run_without_aiohttp_and_an_unsent_stream_is_cancelled(service, engine):
    engine.ending = None

    async def body():
        yield b'{"prompt": "x",'
        yield b'"stream": true}'

    async def call():
        async with respond(service, "POST", "/completion", body()) as response:
            return response.status

    assert asyncio.run(call()) == 200
    assert engine.next_ticket().cancelled.is_set()
