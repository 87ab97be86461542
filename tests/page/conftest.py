import re
from contextlib import ExitStack

import pytest

from pyllama.errors import ContextOverflowError
from pyllama.server import ServerOptions, Service, listen
from tests.support.page import Page, serve_at_new_address
from tests.support.scripted_engine import ScriptedEngine
from tests.support.served import served_model


class Engine(ScriptedEngine):
    def submit(self, request, sink):
        if len(request.prompt) >= self.context:
            raise ContextOverflowError(len(request.prompt), self.context)
        return super().submit(request, sink)

    def next_words(self):
        """The next request's prompt, without the template's markers."""
        return " ".join(re.sub(r"<\|im_(start|end)\|>|<s>", " ", self.next_prompt()).split())


@pytest.fixture
def engine(tiny_file):
    return Engine(tiny_file("llama"))


@pytest.fixture
def model(engine):
    return served_model(engine, name="team/<b>tiny</b>")


@pytest.fixture
def servers():
    """Close it to take the server away."""
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def serve(servers, model):
    """Starts a server, and gives its service and its URL. With `model=None` it stays loading."""

    def serve(model=model, port=0, **options):
        service = Service(ServerOptions(**options))
        if model:
            service.open(model)
        if port:
            return service, servers.enter_context(listen(service, "127.0.0.1", port))
        return service, serve_at_new_address(servers, service)

    return serve


@pytest.fixture
def page(browser, servers):
    page = Page(browser)
    yield page
    page.has_focus(":not(body)")
    browser.get("about:blank")
    assert browser.faults() == []


@pytest.fixture
def chat(page, serve):
    """The page, open on a server that is ready."""
    page.open(serve()[1])
    return page
