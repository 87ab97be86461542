"""The parts of a reply that several protocols share: timings, usage and log-probs."""

from collections.abc import Iterable

from pyllama.engine.request import Done, Timings, Token
from pyllama.server.wire import Json
from pyllama.text import Tokenizer


def text(tokens: Iterable[Token], done: Done) -> str:
    return "".join(token.text for token in tokens) + done.text


def timings(measured: Timings) -> Json:
    computed = measured.prompt_tokens - measured.cached_tokens
    generated = measured.generated_tokens
    return {
        "cache_n": measured.cached_tokens,
        **_phase("prompt", computed, computed, measured.prompt_seconds),
        # The first token comes out of the prompt's last step, so the clock covers one token fewer.
        **_phase("predicted", generated, generated - 1, measured.generated_seconds),
    }


def _phase(name: str, tokens: int, timed: int, seconds: float) -> Json:
    measurable = timed > 0 and seconds > 0
    return {
        f"{name}_n": tokens,
        f"{name}_ms": 1000 * seconds,
        f"{name}_per_token_ms": 1000 * seconds / timed if measurable else 0.0,
        f"{name}_per_second": timed / seconds if measurable else 0.0,
    }


def summary(done: Done) -> str:
    return (
        "prompt: {cache_n} tokens cached, {prompt_n} read at {prompt_per_second:.1f}/s; "
        "reply: {predicted_n} tokens at {predicted_per_second:.1f}/s, ended by {reason}"
    ).format(reason=done.reason, **timings(done.timings))


def usage(measured: Timings) -> Json:
    return {
        "prompt_tokens": measured.prompt_tokens,
        "completion_tokens": measured.generated_tokens,
        "total_tokens": measured.prompt_tokens + measured.generated_tokens,
        "prompt_tokens_details": {"cached_tokens": measured.cached_tokens},
    }


def logprobs(tokenizer: Tokenizer, tokens: Iterable[Token]) -> list[Json]:
    def entry(id: int, logprob: float | None) -> Json:
        piece = tokenizer.piece(id)
        return {"id": id, "token": piece.decode(errors="replace"), "bytes": list(piece), "logprob": logprob}

    return [
        entry(token.id, token.logprob) | {"top_logprobs": [entry(*other) for other in token.top_logprobs]}
        for token in tokens
    ]
