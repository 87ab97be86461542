import asyncio
import json
import queue
import threading
from contextlib import closing

import pytest

from pyllama.engine.request import Progress
from pyllama.errors import BusyError, ConfigError, EngineError
from pyllama.server import Incoming, Service, listen, respond
from tests.support.conversations import ANYWHERE, CHAT, GENERATING
from tests.support.http import Client, finish, receive
from tests.support.scripted_engine import PATIENCE
from tests.support.served import served_model


def test_health_follows_the_model(engine):
    service = Service()
    with listen(service, "127.0.0.1", 0) as url:
        client = Client(url)
        service.loading(42, 100)
        for reply in [client.get("/health"), client.get("/props"), *(client.post(path, {}) for path in GENERATING)]:
            assert "still loading (42%)" in reply.error(503, "unavailable_error")
            assert (json.loads(reply.body)["error"]["progress"], reply.headers["Retry-After"]) == (0.42, "1")
        service.open(served_model(engine))
        assert client.get("/health").body == client.get("/v1/health").body == b'{"status":"ok"}'
        engine.error = EngineError("a step failed")
        assert "a step failed" in client.get("/health").error(503, "unavailable_error")


def test_a_port_in_use(client):
    port = int(client.url.rpartition(":")[2])
    with pytest.raises(ConfigError, match=f"port {port} .address already in use"), listen(Service(), "127.0.0.1", port):
        pass


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", GENERATING)
def test_a_disconnect_cancels_even_before_the_first_token(client, engine, route, stream):
    engine.text, engine.ending = "", None
    with closing(client.send("POST", route, ANYWHERE | {"stream": stream})):
        ticket = engine.next_ticket()
        assert client.get("/health").status == 200 and not ticket.cancelled.is_set()
    assert ticket.cancelled.wait(PATIENCE)


def test_a_client_that_never_reads_blocks_nobody(service, engine):
    engine.text, engine.ending = "x" * 400, None  # 20 MB of events, more than sockets buffer
    with listen(service, "127.0.0.1", 0) as url:
        client = Client(url)
        idle = client.send("POST", "/completion", ANYWHERE | {"stream": True, "n_probs": 1000})
        ticket = engine.next_ticket()
        engine.text, engine.ending = "y" * 400, "eos"
        assert len(client.post("/completion", ANYWHERE | {"stream": True}).events()) == 402
    idle.close()
    assert ticket.cancelled.is_set()  # nor does it hold up the shutdown


def test_a_client_that_stalls_is_dropped_after_the_timeout(serve, engine):
    client = serve(engine, timeout=0.1)
    with client.connect() as connection:
        connection.sendall(b"POST /tokenize HTTP/1.1\r\nHost: x\r\nContent-Length: 9\r\n\r\n{")
        assert "did not come within 0.1 s" in receive(connection).error(408, "invalid_request_error")
    engine.text, engine.ending = "x" * 400, None
    with closing(client.send("POST", "/completion", ANYWHERE | {"stream": True, "n_probs": 1000})):
        assert engine.next_ticket().cancelled.wait(PATIENCE)


@pytest.mark.parametrize("sent", [b"", b"GET /hea", b"GET /health HTTP/1.1\r\nHost: x\r\n"])
@pytest.mark.parametrize("after_a_request", [False, True])
def test_a_silent_or_half_sent_connection_is_closed_after_the_timeout(serve, engine, sent, after_a_request):
    with serve(engine, timeout=0.2).connect() as connection:
        if after_a_request:
            connection.sendall(b"GET /health HTTP/1.1\r\nHost: x\r\n\r\n")
            assert receive(connection).status == 200
        connection.sendall(sent)
        assert connection.recv(1) == b""


def test_a_reply_may_take_longer_than_the_timeout(serve, engine):
    engine.text, engine.ending = "", None
    client = serve(engine, timeout=0.2)
    call, ticket = client.send("POST", "/completion", ANYWHERE), engine.next_ticket()
    with client.connect() as later:
        assert later.recv(1) == b""  # so the timeout has passed for the call as well
    ticket.end("eos")
    assert finish(call).status == 200


def test_a_disconnect_during_the_submission_cancels_and_submits_no_more(client, engine, monkeypatch):
    entered, release, submit = threading.Event(), threading.Event(), engine.submit

    def slow_submit(request, sink):
        if request.choice == 1:
            entered.set()
            release.wait(PATIENCE)
        return submit(request, sink)

    monkeypatch.setattr(engine, "submit", slow_submit)
    engine.ending = None
    with closing(client.send("POST", "/completion", ANYWHERE | {"n": 3})):
        assert entered.wait(PATIENCE)
    assert engine.next_ticket().cancelled.wait(PATIENCE)
    release.set()
    assert engine.next_ticket().cancelled.wait(PATIENCE) and engine.tickets.empty()


def test_a_queue_that_fills_up_between_choices_takes_none_of_them(client, engine, monkeypatch):
    def submit(request, sink, submit=engine.submit):
        engine.refusal = BusyError("the queue is full") if request.choice else None
        return submit(request, sink)

    monkeypatch.setattr(engine, "submit", submit)
    engine.ending = None
    client.post(CHAT, ANYWHERE | {"n": 2, "stream": True}).error(503, "unavailable_error")
    assert engine.next_ticket().cancelled.wait(PATIENCE)


@pytest.mark.parametrize(
    ("route", "queued", "line"),
    [
        *((route, True, b": ping") for route in ("/completion", CHAT, "/v1/messages")),
        (CHAT, False, b": ping"),
        ("/v1/messages", False, b"event: ping"),
        ("/v1/responses", True, b"event: response.in_progress"),
    ],
)
def test_a_stream_is_kept_alive_in_the_queue_and_during_the_prompt(serve, engine, route, queued, line):
    engine.text, engine.ending, engine.queued = "", None, queued
    with closing(serve(engine, ping_interval=0.01).send("POST", route, ANYWHERE | {"stream": True})) as connection:
        response, ticket, seen = connection.getresponse(), engine.next_ticket(), 0
        while seen < 3:
            received = response.readline()
            assert received
            seen += received.strip() == line
            if not queued:
                ticket.send(Progress(9, 1, 2, 0.5))


def test_large_bodies_take_turns_and_block_nobody(client, engine):
    entered, release = queue.SimpleQueue(), threading.Event()

    def encode(text, **_):
        if text == "slow":
            entered.put(threading.current_thread())
            release.wait(PATIENCE)
        return [len(text)]

    engine.tokenizer.encode = encode
    large = [client.send("POST", "/tokenize", b'{"content": "slow"}'.ljust(2**21)) for _ in range(4)]
    threads = [entered.get(timeout=PATIENCE) for _ in range(2)]
    assert client.post("/tokenize", {"content": "x"}).json() == {"tokens": [1]}
    release.set()
    assert [finish(connection).json() for connection in large] == [{"tokens": [4]}] * 4
    assert {entered.get(), entered.get()} <= set(threads)


@pytest.mark.parametrize("engine_answers", [False, True])
def test_a_shutdown_tells_clients_that_their_replies_are_cut(service, engine, engine_answers):
    engine.ending = None
    with listen(service, "127.0.0.1", 0) as url:
        calls = [Client(url).send("POST", CHAT, ANYWHERE | {"stream": s}) for s in (False, True)]
        engine.next_ticket(), engine.next_ticket()
        if engine_answers:
            engine.close()
    assert "shutting down" in finish(calls[0]).error(503, "unavailable_error")
    *_, error, end = finish(calls[1]).events()
    assert (error["error"]["code"], end) == (503, "[DONE]")


def test_a_request_that_meets_a_closing_engine_is_told_to_try_again(client, service, engine, monkeypatch):
    def submit(request, sink):
        service.close()
        raise EngineError("the model is closed")

    monkeypatch.setattr(engine, "submit", submit)
    assert "shutting down" in client.post(CHAT, ANYWHERE).error(503, "unavailable_error")


def test_the_routes_run_without_aiohttp_and_an_unsent_stream_is_cancelled(service, engine):
    engine.ending = None

    async def body():
        yield b'{"prompt": "x",'
        yield b'"stream": true}'

    async def call():
        async with respond(service, Incoming("POST", "/completion", {}, {}, body())) as response:
            return response.status

    assert asyncio.run(call()) == 200
    assert engine.next_ticket().cancelled.is_set()
