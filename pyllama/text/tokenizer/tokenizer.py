"""Text to tokens and back, by the vocabulary in a model file."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from numbers import Integral
from reprlib import repr as brief
from typing import Any, NamedTuple, Self

from pyllama.errors import ModelError, RequestError
from pyllama.text.tokenizer.bpe import Bpe
from pyllama.text.tokenizer.long_text import BATCH_CHARACTERS, Limit
from pyllama.text.tokenizer.spm import Spm
from pyllama.text.tokenizer.vocabulary import TokenType, Vocabulary

# What a model writes around its reasoning and its calls. A tool's result is a turn, so its tags are not among them.
_REPLY_TAG = re.compile(
    r"think|thought|reason|tool.?(call|sep)|python_tag|\b(function|parameter|args|arg_key|arg_value|call_id)\b"
    r"|｜DSML｜|\]<\]minimax|function_call|tools_(prefix|suffix)|(START|END)_ACTION",
    re.I,
)
# These part the messages of one reply. They can also make a turn, so unlike the tags above they stay text in a history.
_MESSAGE_TAGS = frozenset(
    ["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|begin|>", "<|content|>"]
)
_TURN_MARKER = re.compile(r"<[|｜].+[|｜]>")  # older conversions file these as user-defined

_Part = str | tuple[int, int]  # a fragment of text, or a special token and where in the text it ends


class Special(NamedTuple):
    """A special token in an encoded text."""

    token: int
    end: int  # in characters
    position: int  # how many tokens there are up to that end


class Tokenizer:
    """Never changes once it is built, so any number of threads may share one."""

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        vocabulary = Vocabulary(metadata)
        self._spellings, self._types = vocabulary.spellings, vocabulary.types
        self._model = Bpe(vocabulary) if vocabulary.kind == "bpe" else Spm(vocabulary)
        self.kind = vocabulary.kind
        self.size = len(vocabulary.spellings)
        self.bos = vocabulary.bos
        self.eos = vocabulary.eos
        self.end_ids = vocabulary.end_ids
        self.fim = vocabulary.fim
        self.add_bos: bool = vocabulary.value("add_bos_token", bool, self._model.add_bos and self.bos is not None)
        self.add_eos: bool = vocabulary.value("add_eos_token", bool, False)
        for name, wanted, token in (("bos", self.add_bos, self.bos), ("eos", self.add_eos, self.eos)):
            if wanted and token is None:
                raise ModelError(
                    f"the model sets tokenizer.ggml.add_{name}_token but has no {name}_token_id; convert it again"
                )

        controls = vocabulary.ids_of(TokenType.CONTROL, TokenType.UNKNOWN)
        self._user_defined = vocabulary.ids_of(TokenType.USER_DEFINED)
        self._specials = controls | self._user_defined
        # `markers` are the control tokens' spellings, which only a chat template may turn into tokens. `reply_tags` are
        # those of them that belong inside a reply.
        self.markers = frozenset([*controls, *filter(_TURN_MARKER.fullmatch, self._user_defined)])
        self.reply_tags = frozenset(
            tag for tag in self.markers if _REPLY_TAG.search(tag) and self._specials[tag] not in self.end_ids
        )
        self._shown = self.reply_tags | _MESSAGE_TAGS if vocabulary.has_messages else self.reply_tags

        # A vocabulary may have a thousand special tokens, but they start in few ways and come in few lengths.
        heads = sorted({re.escape(spelling[:2]) for spelling in self._specials})
        self._special_head = re.compile("|".join(heads) or "(?!)")
        self._special_lengths = sorted(set(map(len, self._specials)))

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def encode(
        self, text: str, *, add_special: bool = False, parse_special: bool = True, limit: Limit | None = None
    ) -> list[int]:
        """`add_special` adds BOS and EOS if the model wants them. Without `parse_special`, control tokens are text."""
        return self._encode(
            text, add_special, lambda spelling, _: parse_special or spelling in self._user_defined, limit
        )[0]

    def encode_escaped(self, text: str, escaped: str, limit: Limit | None = None) -> tuple[list[int], list[Special]]:
        """Encodes a whole prompt, in which a marker is a token only if `escaped` has it in the same place."""
        return self._encode(
            text, True, lambda name, start: name not in self.markers or escaped.startswith(name, start), limit
        )

    def piece(self, id: int, special: bool = False) -> bytes:
        """A token's bytes, which may end inside a character.

        Control tokens are empty unless `special` is set, except think and tool tags, which a reply needs to be read.
        """
        is_integer = type(id) is int or (isinstance(id, Integral) and not isinstance(id, bool))
        if not (is_integer and 0 <= id < self.size):
            raise RequestError(f"{brief(id)} is not a token id; this model's go from 0 to {self.size - 1}")
        spelling = self._spellings[id]
        match self._types[id]:
            case TokenType.NORMAL:
                return self._model.piece(spelling)
            case TokenType.BYTE:
                return bytes.fromhex(spelling[3:5])
            case TokenType.USER_DEFINED:
                return spelling.encode()
            case TokenType.CONTROL | TokenType.UNKNOWN if special or spelling in self._shown:
                return spelling.encode()
        return b""

    def decode(self, ids: Iterable[int], special: bool = False) -> str:
        """The pieces joined, with U+FFFD for bytes that make no character. SPM's leading space is kept."""
        return b"".join([self.piece(token, special) for token in ids]).decode(errors="replace")

    def _encode(
        self, text: str, add_special: bool, accept: Callable[[str, int], bool], limit: Limit | None
    ) -> tuple[list[int], list[Special]]:
        _check_text(text)
        specials = []
        tokens = [self.bos] if add_special and self.add_bos and self.bos is not None else []
        for index, parts in enumerate(self._batches(text, accept)):
            if index and limit:
                limit(len(tokens))
            fragments = iter(self._model.encode([part for part in parts if isinstance(part, str)]))
            for part in parts:
                if isinstance(part, str):
                    tokens += next(fragments)
                else:
                    tokens.append(part[0])
                    specials.append(Special(*part, len(tokens)))
        if add_special and self.add_eos and self.eos is not None:
            tokens.append(self.eos)
        return tokens, specials

    def _batches(self, text: str, accept: Callable[[str, int], bool]) -> Iterator[list[_Part]]:
        """About BATCH_CHARACTERS each, whether the fragments are long or short."""
        batch: list[_Part] = []
        size = 0
        for whole in self._split_at_specials(text, accept):
            for part in self._model.split(whole) if isinstance(whole, str) else [whole]:
                batch.append(part)
                size += len(part) if isinstance(part, str) else 1
                if size >= BATCH_CHARACTERS:
                    yield batch
                    batch, size = [], 0
        if batch:
            yield batch

    def _split_at_specials(self, text: str, accept: Callable[[str, int], bool]) -> Iterator[_Part]:
        """The special tokens in the text and the fragments between them."""
        done = 0
        for start, end in _disjoint(found for found in self._occurrences(text) if accept(*found)):
            if done < start:
                yield text[done:start]
            yield self._specials[text[start:end]], end
            done = end
        if done < len(text):
            yield text[done:]

    def _occurrences(self, text: str) -> Iterator[tuple[str, int]]:
        start = -1
        while head := self._special_head.search(text, start + 1):
            start = head.start()
            for spelling in self._specials.keys() & {text[start : start + size] for size in self._special_lengths}:
                yield spelling, start


def _disjoint(occurrences: Iterable[tuple[str, int]]) -> Iterator[tuple[int, int]]:
    """The spans of occurrences that come in order, each as soon as no later one can overlap it."""
    overlapping: list[tuple[str, int]] = []
    last_end = 0
    for spelling, start in occurrences:
        if overlapping and start >= last_end:
            yield from _longest_matches(overlapping, last_end)
            overlapping = []
        overlapping.append((spelling, start))
        last_end = max(last_end, start + len(spelling))
    if overlapping:
        yield from _longest_matches(overlapping, last_end)


def _longest_matches(overlapping: list[tuple[str, int]], last_end: int) -> list[tuple[int, int]]:
    """Where two overlap, the longer one wins."""
    first = overlapping[0][1]
    taken = bytearray(last_end - first)
    spans = []
    for spelling, start in sorted(overlapping, key=lambda found: -len(found[0].encode())):
        end = start + len(spelling)
        if taken.find(1, start - first, end - first) < 0:
            taken[start - first : end - first] = b"\1" * len(spelling)
            spans.append((start, end))
    return sorted(spans)


def _check_text(text: str) -> None:
    if not isinstance(text, str):
        raise RequestError(f"only text can be tokenized, not {brief(text)}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(
            f"the text holds half a character, the lone surrogate U+{ord(text[error.start]):04X}; remove it"
        ) from None
