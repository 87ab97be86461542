"""A request that wants the log-probs of its prompt's tokens, before any reply."""

from dataclasses import replace

from pyllama.engine.generation import Generation
from pyllama.engine.kv.pages import KvShape
from pyllama.engine.request import Failed, Request, Scored, Sink, Token, TopLogprobs
from pyllama.engine.sampling.sampler import Draw, check_logits
from pyllama.engine.sampling.stages import Logits
from pyllama.engine.task import Rows
from pyllama.errors import PyllamaError, RequestError
from pyllama.text import Tokenizer

# The logits of one step, over all the prompts that are being scored. Each row is reduced to a few numbers at once.
MAX_LOGITS_BYTES = 256 << 20


def check_scoring(request: Request) -> None:
    """For a request that is valid otherwise."""
    if request.post_sampling_probs:
        raise RequestError("a prompt's tokens are not sampled, so they have no post_sampling_probs")
    most = request.max_logprobs // ((request.top_logprobs or 0) + 1) - 1
    if len(request.prompt) > most:
        raise RequestError(
            f"the prompt has {len(request.prompt)} tokens, and at most {most} can be scored; "
            "ask for fewer log-probs of each, or send fewer prompts at once"
        )


class ScoredGeneration(Generation):
    def __init__(self, request: Request, sink: Sink, tokenizer: Tokenizer, shape: KvShape) -> None:
        # The cache holds keys and values, so a hit would skip the very rows that are wanted.
        super().__init__(replace(request, cache_prompt=False), sink, tokenizer, shape)
        check_scoring(request)
        self._likeliest = request.top_logprobs or 0
        spent = self.prompt_length * (self._likeliest + 1)
        self.request = replace(self.request, max_logprobs=request.max_logprobs - spent)
        self._step_rows = MAX_LOGITS_BYTES // (4 * tokenizer.size)
        self._scored = 0  # rows so far. That of a position scores the token at the next
        self._unsent_scores = [Token(self.tokens[0], "")]

    def most_tokens(self, running: int) -> int:
        return max(1, self._step_rows // running) if self._rows_left else self.gap

    def rows_wanted(self, count: int) -> int:
        """After a preemption, it skips the positions that it has scored already."""
        return max(0, self.computed + count - self._scored) if self._rows_left else super().rows_wanted(count)

    def take_rows(self, rows: Rows) -> None:
        count = min(len(rows), self._rows_left)
        try:
            self._unsent_scores += [self._score(rows[index]) for index in range(count)]
        except PyllamaError as error:
            self.end = Failed(error)
            return
        if self._unsent_scores:
            self.emit(Scored(self._unsent_scores))
            self._unsent_scores = []
        super().take_rows(rows[count:])

    @property
    def _rows_left(self) -> int:
        return self.prompt_length - 1 - self._scored

    def _score(self, logits: Logits) -> Token:
        """Just as a reply's token is scored, so that the two have the same bits."""
        check_logits(logits)
        self._scored += 1
        token = self.tokens[self._scored]
        logprob, likeliest = Draw.forced(token).raw(logits).logprobs(self._likeliest)
        return Token(token, "", logprob, TopLogprobs.of(likeliest))
