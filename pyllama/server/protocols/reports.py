"""The parts of a reply that several protocols share: timings, usage, log-probs and settings."""

import math
import secrets
from collections.abc import Iterable

import msgspec

from pyllama.engine.request import Done, Progress, Request, Timings, Token
from pyllama.engine.sampling.settings import Sampling
from pyllama.server.http.wire import Json
from pyllama.text import Tokenizer


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def timings(measured: Timings) -> Json:
    computed = measured.prompt_tokens - measured.cached_tokens
    generated = measured.generated_tokens
    drafted = measured.drafted_tokens
    return {
        "cache_n": measured.cached_tokens,
        **_phase("prompt", computed, computed, measured.prompt_seconds),
        # The first token comes out of the prompt's last step, so the clock covers one token fewer.
        **_phase("predicted", generated, generated - 1, measured.generated_seconds),
        **({"draft_n": drafted, "draft_n_accepted": measured.accepted_tokens} if drafted else {}),
    }


def unenforced(request: Request) -> Json:
    """The reply's field that names the keywords which it was not held to, if there are any."""
    report = request.grammar.unenforced_report() if request.grammar else []
    return {"unenforced": report} if report else {}


def _phase(name: str, tokens: int, timed: int, seconds: float) -> Json:
    measurable = timed > 0 and seconds > 0
    return {
        f"{name}_n": tokens,
        f"{name}_ms": 1000 * seconds,
        f"{name}_per_token_ms": 1000 * seconds / timed if measurable else 0.0,
        f"{name}_per_second": timed / seconds if measurable else 0.0,
    }


def progress(event: Progress) -> Json:
    milliseconds = round(1000 * event.seconds)
    return {"total": event.total, "cache": event.cached, "processed": event.processed, "time_ms": milliseconds}


def summary(done: Done) -> str:
    return (
        "prompt: {cache_n} tokens cached, {prompt_n} read at {prompt_per_second:.1f}/s; "
        "reply: {predicted_n} tokens at {predicted_per_second:.1f}/s, ended by {reason}"
    ).format(reason=done.reason, **timings(done.timings))


def logprobs(tokenizer: Tokenizer, request: Request, tokens: Iterable[Token]) -> list[Json]:
    """Each token's likeliest ones are JSON already: as dictionaries they would take eight times the memory."""

    def entry(id: int, logprob: float | None) -> Json:
        piece = tokenizer.piece(id, request.special is True)
        score = (
            {"prob": math.exp(logprob)} if request.post_sampling_probs and logprob is not None else {"logprob": logprob}
        )
        return {"id": id, "token": piece.decode(errors="replace"), "bytes": list(piece), **score}

    top = "top_probs" if request.post_sampling_probs else "top_logprobs"
    return [
        entry(token.id, token.logprob) | {top: encoded([entry(*other) for other in token.top_logprobs])}
        for token in tokens
    ]


def encoded(value: object) -> msgspec.Raw:
    return msgspec.Raw(msgspec.json.encode(value))


def settings(sampling: Sampling, max_tokens: int | None) -> Json:
    """As llama-server shows them in /props, /slots and the reply to /completion."""
    length = -1 if max_tokens is None else max_tokens
    return vars(sampling) | {
        "seed": 2**32 - 1 if sampling.seed in (None, -1) else sampling.seed,
        "logit_bias": [{"token": token, "bias": bias} for token, bias in sampling.logit_bias.items()],
        "n_predict": length,
        "max_tokens": length,
    }
