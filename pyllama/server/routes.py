"""The table of routes."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from pyllama.server import page
from pyllama.server.http import wire
from pyllama.server.http.wire import Json, Response
from pyllama.server.management import metrics, slots, status, tokens
from pyllama.server.protocols import anthropic, embeddings, llama_cpp, openai_chat, openai_completions, responses
from pyllama.server.service import Call

Handler = Callable[[Call], Awaitable[Response]]


@dataclass(frozen=True)
class Route:
    method: str
    paths: str  # with spaces between; a * at the end of one stands for any rest
    handler: Handler
    public: bool = False  # it needs no key
    needs: tuple[str, str] | None = None  # the option that switches it on, and the flag to name in the 501
    error_body: Callable[[Json], Json] = wire.error_body


def in_thread(handler: Callable[[Call], Response]) -> Handler:
    return lambda call: call.work(handler)


ROUTES = [
    Route("GET", "/ /index.html", page.index, public=True, needs=("webui", "--webui")),
    Route("GET", "/page/status", page.overview, needs=("webui", "--webui")),
    Route("POST", "/page/render", page.render, needs=("webui", "--webui")),
    Route("GET", "/page/*", page.asset, public=True, needs=("webui", "--webui")),
    Route("GET", "/health /v1/health", status.health, public=True),
    Route("GET", "/models /v1/models", status.models, public=True),
    Route("GET", "/models/* /v1/models/*", status.one_model, public=True),
    Route("GET", "/props /v1/props", status.props),
    Route("POST", "/props", in_thread(status.change_props), needs=("props", "--props")),
    Route("GET", "/lora-adapters", status.lora_adapters),
    Route("POST", "/tokenize", in_thread(tokens.tokenize)),
    Route("POST", "/detokenize", in_thread(tokens.detokenize)),
    Route("POST", "/apply-template", in_thread(tokens.apply_template)),
    Route("POST", "/completion /completions", llama_cpp.Completion.answer),
    Route("POST", "/infill", llama_cpp.Infill.answer),
    Route("POST", "/v1/completions", openai_completions.TextCompletion.answer),
    Route("POST", "/v1/chat/completions /chat/completions", openai_chat.ChatCompletion.answer),
    Route(
        "POST", "/v1/chat/completions/input_tokens /chat/completions/input_tokens", in_thread(openai_chat.input_tokens)
    ),
    Route("POST", "/v1/responses /responses", responses.ModelResponse.answer),
    Route("POST", "/v1/responses/input_tokens /responses/input_tokens", in_thread(responses.input_tokens)),
    Route("POST", "/v1/messages", anthropic.Message.answer, error_body=anthropic.error_body),
    Route("POST", "/v1/messages/count_tokens", in_thread(anthropic.count_tokens), error_body=anthropic.error_body),
    Route("POST", "/v1/embeddings", embeddings.openai_embeddings, needs=("embeddings", "--embeddings")),
    Route("POST", "/embeddings /embedding", embeddings.native_embeddings, needs=("embeddings", "--embeddings")),
    Route("GET", "/slots", slots.listing, needs=("slots", "--slots")),
    Route("POST", "/slots/*", slots.act, needs=("slot_save_path", "--slot-save-path")),
    Route("GET", "/metrics", metrics.metrics, needs=("metrics", "--metrics")),
]
