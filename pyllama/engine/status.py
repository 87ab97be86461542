"""What the engine is doing and has done. Any thread may ask for it, and none waits for a step to end."""

from dataclasses import dataclass

from pyllama.engine.sampling.settings import Sampling

WAIT_BOUNDS = (0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0, 300.0, 1000.0, float("inf"))  # seconds


@dataclass(frozen=True)
class Waits:
    """A histogram: how many waits were no longer than each of WAIT_BOUNDS."""

    counts: tuple[int, ...] = (0,) * len(WAIT_BOUNDS)
    seconds: float = 0.0

    def plus(self, seconds: float) -> "Waits":
        counts = (count + (seconds <= bound) for count, bound in zip(self.counts, WAIT_BOUNDS, strict=True))
        return Waits(tuple(counts), self.seconds + seconds)


@dataclass
class Totals:
    """Since the start. A step that reads prompts and writes replies counts towards the seconds of both."""

    cached_tokens: int = 0  # of prompts
    disk_tokens: int = 0  # of the cached ones
    read_ahead_tokens: int = 0  # of the cached ones
    prompt_tokens: int = 0  # computed ones, and those computed again after a preemption
    prompt_seconds: float = 0.0
    generated_tokens: int = 0
    first_tokens: int = 0  # of the generated ones
    generated_seconds: float = 0.0
    drafted_tokens: int = 0
    accepted_tokens: int = 0  # of the drafted ones
    steps: int = 0
    sequence_steps: int = 0  # each step counts once for each sequence in it
    longest_sequence: int = 0
    queue: Waits = Waits()  # these three count a request when it ends
    first_token: Waits = Waits()
    cache_hits: int = 0  # requests that reused any token

    @property
    def memory_tokens(self) -> int:
        """The rest of the cached ones."""
        return self.cached_tokens - self.disk_tokens - self.read_ahead_tokens


@dataclass(frozen=True, kw_only=True)
class RequestStatus:
    id: int
    sampling: Sampling
    max_tokens: int | None
    prompt_tokens: int
    cached_tokens: int
    computed_tokens: int  # cached and generated ones included
    generated_tokens: int
    has_new_line: bool


@dataclass(frozen=True)
class SlotStatus:
    running: bool
    request: RequestStatus | None  # the running one, or else the last


@dataclass(frozen=True, kw_only=True)
class Status:
    slots: list[SlotStatus]
    waiting: int
    preemptions: int
    running_bytes: int  # of KV that running requests use
    cache_bytes: int  # of KV kept beyond that
    cache_limit: int
    totals: Totals
    disk_bytes: int = 0
    disk_limit: int = 0
    computed_ahead: int = 0  # tokens, whether a request has reused them or not
