"""The routes that describe the server. They never wait for the engine or for a worker thread."""

from pyllama.server import wire
from pyllama.server.service import Call
from pyllama.server.wire import Response

_VOCABULARY_TYPES = {"spm": 1, "bpe": 2}  # llama-server's numbers


async def health(call: Call) -> Response:
    call.service.model()
    return wire.json_response({"status": "ok"})


async def models(call: Call) -> Response:
    name, engine = call.model.name, call.model.engine
    entry = {
        "id": name,
        "aliases": [],
        "tags": [],
        "object": "model",
        "created": call.model.created,
        "owned_by": "llamacpp",  # front ends go by this to learn which dialect a server speaks
        "meta": {
            "vocab_type": _VOCABULARY_TYPES[engine.tokenizer.kind],
            "n_vocab": engine.tokenizer.size,
            "n_ctx": engine.context,
            "n_ctx_train": engine.spec.trained_context,
            "n_embd": engine.spec.width,
            "n_params": engine.file.parameters,
            "size": engine.file.size,
        },
    }
    ollama_entry = {"name": name, "model": name, "capabilities": ["completion"], "details": {"format": "gguf"}}
    return wire.json_response({"object": "list", "data": [entry], "models": [ollama_entry]})
