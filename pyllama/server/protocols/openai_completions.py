"""OpenAI's text completions."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate

from pyllama.engine.request import Request, Scored, Token
from pyllama.errors import RequestError
from pyllama.server.choices import Choice, Update
from pyllama.server.fields.generation import MAX_CHOICES, GenerationFields, LogprobCount
from pyllama.server.fields.prompts import Prompts, infill_prompt, tokenize_prompts
from pyllama.server.http.wire import Json
from pyllama.server.protocols import reports
from pyllama.server.protocols.openai_choices import OpenAIChoices
from pyllama.server.service import Call, ServedModel
from pyllama.text import Content, Delta, fold
from pyllama.text.grammar.grammar import Grammar


class _Body(GenerationFields, kw_only=True):
    prompt: Prompts
    suffix: str = ""
    echo: bool = False
    logprobs: LogprobCount | bool = False

    def logprob_count(self) -> int | None:
        return super().logprob_count() if self.logprobs is False else int(self.logprobs)

    def requests(self, model: ServedModel, prompts: Sequence[list[int]], grammar: Grammar | None) -> list[Request]:
        scored = self.echo and self.logprob_count() is not None
        return [replace(request, score_prompt=scored) for request in super().requests(model, prompts, grammar)]

    def prompts(self, model: ServedModel) -> list[list[int]]:
        if not self.suffix:
            return tokenize_prompts(model.engine, self.prompt, "prompt", MAX_CHOICES)
        if self.echo or not isinstance(self.prompt, str):
            raise RequestError("suffix needs a prompt that is one text, and no echo")
        return [infill_prompt(model, self.prompt, self.suffix, (), self.length(model))]


class TextCompletion(OpenAIChoices):
    id_prefix, whole_object, chunk_object = "cmpl-", "text_completion", "text_completion"

    def __init__(self, call: Call) -> None:
        model = call.model
        body = _Body.read(call.body)
        self._begin(model, body, body.text_choices(model, body.prompts(model)))
        self._echoes = [self._echo(body, choice) if body.echo else "" for choice in self.choices]
        self._spells_control_tokens = isinstance(body.prompt, str)  # as its echo does
        self._prompt_offsets = [iter(self._offsets_in_echo(choice)) for choice in self.choices]
        self._offsets = [len(echo) for echo in self._echoes]  # of each reply's next token

    def _echo(self, body: _Body, choice: Choice) -> str:
        return body.prompt if isinstance(body.prompt, str) else self._tokenizer.decode(choice.request.prompt)

    def _offsets_in_echo(self, choice: Choice) -> list[int]:
        """The tokens may spell more than the text that was sent: a BOS, or the space that SentencePiece puts first."""
        if not choice.request.score_prompt:
            return []
        echo = self._echoes[choice.index]
        pieces = [self._tokenizer.piece(token, self._spells_control_tokens) for token in choice.request.prompt]
        added = max(0, b"".join(pieces).decode(errors="replace").rfind(echo))
        return [min(max(0, at), len(echo)) for at in accumulate(map(_characters, pieces), initial=-added)]

    def opening(self) -> Iterator[Json]:
        for choice in self.choices:
            if echo := self._echoes[choice.index]:
                yield self._chunk(choice, self._piece(Content(echo)))

    def events(self, update: Update) -> Iterator[Json]:
        """llama-server's clients expect usage in the last chunk without asking for it."""
        if isinstance(update.event, Scored):
            logprobs = self._prompt_logprobs(update.choice, update.event.tokens)
            return iter([self._chunk(update.choice, self._piece(None) | {"logprobs": logprobs})])
        chunks = list(super().events(update))
        if update.choice.done and all(choice.done for choice in self.choices):
            chunks[-1] |= {} if self._fields.stream_options.include_usage else self._totals()
        return iter(chunks)

    def _whole_text(self, choice: Choice) -> Json:
        return {"text": self._echoes[choice.index] + fold(choice.deltas).content}

    def _piece(self, delta: Delta | None) -> Json:
        return {"text": delta.text if isinstance(delta, Content) else "", "logprobs": None}

    def _whole_logprobs(self, choice: Choice) -> Json:
        prompt = self._prompt_logprobs(choice, choice.scored)
        return {name: prompt[name] + entries for name, entries in self._logprobs(choice, choice.tokens).items()}

    def _logprobs(self, choice: Choice, tokens: Sequence[Token]) -> Json:
        if choice.request.post_sampling_probs:
            return super()._logprobs(choice, tokens)
        shaped, offsets = self._in_both_shapes(choice.request, tokens), []
        for entry in shaped["content"]:
            offsets.append(self._offsets[choice.index])
            self._offsets[choice.index] += _characters(entry["bytes"])
        return shaped | {"text_offset": offsets}

    def _prompt_logprobs(self, choice: Choice, tokens: Sequence[Token]) -> Json:
        shaped = self._in_both_shapes(replace(choice.request, special=self._spells_control_tokens), tokens)
        return shaped | {"text_offset": [next(self._prompt_offsets[choice.index]) for _ in tokens]}

    def _in_both_shapes(self, request: Request, tokens: Sequence[Token]) -> Json:
        """llama-server's clients read the shape of chat, and OpenAI's read the lists beside it."""
        entries = reports.logprobs(self._tokenizer, request, tokens)
        return {
            "content": entries,
            "tokens": [entry["token"] for entry in entries],
            "token_logprobs": [entry["logprob"] for entry in entries],
            "top_logprobs": [None if token.logprob is None else self._by_text(request, token) for token in tokens],
        }

    def _by_text(self, request: Request, token: Token) -> object:
        """Of several tokens that read alike, such as parts of characters, the likeliest stands for all."""
        by_text: dict[str, float] = {}
        for id, logprob in token.top_logprobs:
            by_text.setdefault(self._tokenizer.piece(id, request.special).decode(errors="replace"), logprob)
        return reports.encoded(by_text)


def _characters(piece: Sequence[int]) -> int:
    """Those that start in some bytes of UTF-8."""
    return sum(byte & 0xC0 != 0x80 for byte in piece)
