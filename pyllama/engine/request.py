"""The one request that every front end builds, and the events that answer it.

A request's events are any number of Progress and Scored, then any number of Token, then exactly one Done or Failed.
"""

from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Literal

from msgspec import Meta

from pyllama.engine.sampling.settings import Count, Sampling, Whole
from pyllama.errors import PyllamaError
from pyllama.text.grammar.grammar import Grammar, Thinking

Reason = Literal["eos", "stop", "length", "context", "cancelled"]

# Tokens times their log-probs. So many take 48 MiB here, and some 370 MiB as JSON.
MAX_LOGPROBS = 2**22

_Number = Annotated[float, Meta(description="a number")]
_Text = Annotated[str, Meta(description="a string")]


@dataclass(frozen=True, kw_only=True)
class Request:
    prompt: Sequence[int]
    # Lengths of the prompt's prefixes that later requests of a chat are likely to share: ascending, distinct, at most
    # 5, and each from 1 to one less than the prompt's length.
    resume_points: Sequence[int] = ()
    # Of a chat: given the reply's text, the start of the next turn's prompt and its resume points. It may take a while.
    next_prompt: Callable[[str], tuple[list[int], Sequence[int]]] | None = None
    sampling: Sampling = field(default_factory=Sampling)
    max_tokens: Count | None = None  # None: until the model stops or the context is full; 0 only reads the prompt
    stop: Sequence[str] = ()
    banned_strings: Sequence[str] = ()  # never appear in the reply, in any letter case
    top_logprobs: int | None = None  # None: no log-probs; 0: only the chosen token's
    max_logprobs: int = MAX_LOGPROBS  # in the whole reply, which ends when one more token's would not fit
    score_prompt: bool = False  # the prompt's tokens get log-probs too, which count towards `max_logprobs`
    post_sampling_probs: bool = False  # the log-probs are those of the survivors of the sampling chain
    special: bool = False  # spell out control tokens in the text; think and tool tags always are
    grammar: Grammar | None = None  # holds for the reply, or with `thinking` for what follows the reasoning
    thinking: Thinking | None = None
    n_indent: Whole = 0  # end before the text of a line, the first apart, that is indented by less; 0 or less: off
    t_max_predict_ms: _Number = 0  # end at the first line break this long after the first token; 0 or less: off
    cache_prompt: bool = True
    cache_salt: _Text = ""  # only requests with the same salt and owner reuse each other's tokens
    owner: str = ""  # stands for the API key, where there are several
    slot: int | None = None  # None: any
    choice: int = 0  # among several replies to one prompt; each draws with a seed of its own


@dataclass(frozen=True)
class Progress:
    """Sent when the request starts to run, and after each chunk of its prompt."""

    total: int
    cached: int
    processed: int  # cached ones included
    seconds: float


@dataclass(frozen=True)
class TopLogprobs:
    """Pairs of a token and its log-prob, in 12 bytes each. As tuples they would take ten times as much."""

    ids: Sequence[int]
    logprobs: Sequence[float]

    @classmethod
    def of(cls, pairs: Sequence[tuple[int, float]]) -> "TopLogprobs":
        return cls(array("i", [id for id, _ in pairs]), array("d", [logprob for _, logprob in pairs]))

    def __iter__(self) -> Iterator[tuple[int, float]]:
        return zip(self.ids, self.logprobs, strict=True)


@dataclass(frozen=True)
class Token:
    id: int
    text: str  # may be empty: unfinished characters and the possible start of a stop string are held back
    logprob: float | None = None  # of the raw logits, unless the request has post_sampling_probs
    top_logprobs: Iterable[tuple[int, float]] = ()  # the likeliest first


@dataclass(frozen=True)
class Scored:
    """The next tokens of a prompt with `score_prompt`. They have no text, and its very first has no log-prob."""

    tokens: Sequence[Token]


@dataclass(frozen=True)
class Timings:
    cached_tokens: int
    prompt_tokens: int  # cached ones included
    prompt_seconds: float
    generated_tokens: int
    generated_seconds: float  # from the first token to the last
    queue_seconds: float
    drafted_tokens: int = 0  # that steps have checked
    accepted_tokens: int = 0  # of those


@dataclass(frozen=True)
class Done:
    reason: Reason
    text: str  # what was still held back
    stop_string: str | None
    timings: Timings
    slot: int = -1  # -1: it never ran


@dataclass(frozen=True)
class Failed:
    error: PyllamaError


Event = Progress | Scored | Token | Done | Failed
Sink = Callable[[Event], None]  # called on the engine's thread: it must return at once
