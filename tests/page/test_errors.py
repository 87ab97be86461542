"""Failures, restarts and prompts that are too long: each is explained, loses nothing and has a way on."""

import threading
from dataclasses import replace
from urllib.parse import urlsplit

from selenium.webdriver.common.keys import Keys

from pyllama.errors import ContextOverflowError, EngineError
from pyllama.server.http.errors import UnavailableError, report
from tests.support.http import Client
from tests.support.scripted_engine import PATIENCE


def test_trying_an_earlier_reply_again_keeps_the_later_messages(chat, engine):
    engine.refusal = EngineError("no memory")
    chat.send("one")
    chat.ends("No memory.", "Try again")
    engine.refusal, engine.text, engine.ending = None, "Half", EngineError("the step failed")
    chat.send("two")
    assert engine.next_words() == "user one two assistant"
    chat.ends("The step failed.", "Continue", "Try again")
    engine.script, engine.ending = ["Third", "Second", "First"], "eos"
    chat.send("three")
    chat.says("one", "two", "Half", "three", "Third")
    chat.press("Try again")
    chat.says("one", "two", "Second", "three", "Third")
    chat.shows(".pager span", "2/2")
    chat.press("Try again")
    chat.says("one", "First", "two", "Second", "three", "Third")
    assert [engine.next_words() for _ in range(3)][1:] == ["user one two assistant", "user one assistant"]


def test_a_restart_a_stall_and_a_frozen_server_are_noticed(page, serve, servers, model, engine):
    _, url = serve()
    page.open(url)
    page.hurry()
    engine.text, engine.ending = "Half", None
    page.send("precious")
    page.says("precious", "Half")
    servers.close()
    page.ends("The server is shutting down, so the reply was cut short.", "Continue", "Try again")
    page.shows("#connection-text", "The server cannot be reached.")
    page.send("$x$")
    page.ends("The server cannot be reached.", "Try again")

    service, _ = serve(replace(model, name="other", created=model.created + 1), port=urlsplit(url).port)
    page.shows("#model, #connection", "other")
    page.shows(".ending:not(.fault) span", "This reply was interrupted.", "No reply was written.")
    page.press("Try again")
    page.says("precious", "Half", "$x$", "Half")
    service.open(replace(service.model(), name="third"))  # with no failure in between
    page.shows("#model", "third")

    def stalled():
        raise UnavailableError("the engine's thread has stalled")

    service.check_health = stalled
    page.shows("#connection-text", "The engine's thread has stalled.")
    thaw = threading.Event()
    page.run("window.timeout = AbortSignal.timeout; AbortSignal.timeout = () => window.timeout.call(AbortSignal, 100)")
    service.check_health = lambda: thaw.wait(PATIENCE)  # on the event loop, so nothing is answered
    try:
        page.run("import('./page/connection.js').then(({ check }) => check())")
        page.shows("#connection-text", "The server has stopped answering. It may be frozen.")
        page.run("AbortSignal.timeout = window.timeout")
    finally:
        thaw.set()
    page.shows("#connection")
    page.button("Stop")  # the reply has been waited for


def test_a_paste_that_is_too_long_is_measured_and_does_not_follow_the_conversation(page, serve, engine):
    engine.context = 500
    url = serve()[1]
    page.open(url)
    paste = "word " * 30_000
    request = {"messages": [{"role": "user", "content": paste}]}
    tokens = Client(url).post("/v1/chat/completions/input_tokens", request).json()["input_tokens"]
    assert page.transfer("paste", "#draft", paste)
    page.type(Keys.ENTER)
    page.ends(f"This message is too long: {tokens:,} tokens, and the context holds 500.", "Edit the message")
    page.shows(".note", "Left out of later prompts")
    page.send("short")
    assert engine.next_words() == "user short assistant"

    # The released page stored only the server's words for a refusal.
    script = """return import("./page/store.js").then(({ update }) => update(location.hash.split("/")[1], (stored) => {
        Object.assign(stored.messages[1], { overflow: undefined, server: undefined, error: arguments[0] });
    }))"""
    page.run(script, report(ContextOverflowError(4000, 500, exact=False))["message"])
    page.shows(".note, .ending span", "Left out of later prompts", "No reply was written.")

    page.transfer("paste", "#draft", "7" * 300_000)
    page.send("?")
    page.ends("This message is too long: 300,003 characters, which the server refuses to read.", "Edit the message")
    page.press("Edit the message")
    page.press("Remove Pasted text")
    page.type(Keys.ENTER)
    assert engine.next_words() == "user short assistant Hello user ? assistant"

    page.run("return import('./page/settings.js').then(({ change }) => change('system', 'rule '.repeat(600)))")
    page.send("again")
    page.mentions("article:last-child .ending", "The system prompt is too long")


def test_a_full_context_has_ways_on(page, serve, engine):
    engine.context = 600
    page.open(serve()[1])
    first, second, third = (digit * 200 for digit in "123")
    engine.ending = "length"
    page.send(first)
    page.ends("Cut off by the token limit.", "Continue")
    engine.ending = "eos"
    page.press("Continue")
    page.send(second)
    page.send(third)
    page.mentions(".ending", "The conversation is too long: 658 tokens, and the context holds 600.")
    page.press("Start a new chat")
    page.shows(".bubble, #draft", third)
    page.driver.back()

    engine.text, engine.ending = "4" * 100, None
    page.press("Leave out old turns")
    page.shows(".left-out :is(.bubble, .markdown p)", first, "HelloHello", second, "Hello")
    ticket = [engine.next_ticket() for _ in range(4)][-1]
    assert "1" not in (prompt := engine.tokenizer.decode(ticket.request.prompt)) and third in prompt
    ticket.end("eos")
    page.reload()
    page.send("more")
    ticket = engine.next_ticket()
    for _ in range(600 - len(ticket.request.prompt) - 100):
        ticket.say("5")
    ticket.end("context")
    page.ends("Cut off: the context of 600 tokens is full.", "Leave out old turns", "Start a new chat")
    engine.text, engine.ending = "6", "eos"
    page.press("Leave out old turns")
    assert engine.next_words().startswith("user more assistant 444")
    page.mentions("article:last-child", "556")
    page.press("Include them")
    page.shows(".left-out, .cut")
