"""Follows a reply through its grammar with llguidance, and says which tokens may come next."""

import copy
import functools
import itertools
import re
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from pyllama.errors import RequestError
from pyllama.text.grammar.grammar import LIMITS, Grammar
from pyllama.text.tokenizer.tokenizer import Tokenizer

# llguidance takes a token whose bytes start with this one, which UTF-8 never uses, for a token that has no text.
_NO_TEXT = b"\xff"
_TAG = re.compile(r"<.+>|\[\w+\]|｜\w+｜|\]<\].+".encode())  # <tool_call>, [THINK], DSML's mark, ]<]minimax[>[
_LONGEST_TAG = 64  # bytes; so a tag has at most this many prefixes
# Only a mask refills the fuel of llguidance's lexer. Without these, a reply that is never refused would run dry.
_REFUEL_TOKENS = 32
_SAMPLE_BYTES = b'e1 ,"\n<'  # where two of these may come next, no text is forced
_MAX_FORCED_CHOICES = 256  # tokens that can start a forced text, or go on past its end
_KEPT_GRAMMARS = 8  # compiled ones; an agent sends the same tools with every request


class Spelling:
    """The text that tokens have in one reply. With `special`, control tokens show their text, as in TextStream."""

    def __init__(self, tokenizer: Tokenizer, special: bool) -> None:
        self.tokenizer = tokenizer
        self.special = bool(special)

    def piece(self, token: int) -> bytes:
        return b"" if token in self.tokenizer.end_ids else self.tokenizer.piece(token, self.special)

    def tokens(self, text: str, parse_special: bool = True) -> list[int]:
        """Tokens that spell exactly this text in the middle of a reply; none if the vocabulary cannot."""
        # A control token may have no text in the reply, so plain tokens are the second try.
        for parse in (True, False) if parse_special else (False,):
            # SentencePiece puts a space before a text. A throwaway first character takes that space with it.
            for throwaway in ("", "\x02"):
                encoded = self.tokenizer.encode(throwaway + text, parse_special=parse)
                if tokens := self._suffix_that_spells(encoded, text.encode()):
                    return tokens
        return []

    def _suffix_that_spells(self, tokens: list[int], text: bytes) -> list[int]:
        start = len(tokens)
        while start and text:
            piece = self.piece(tokens[start - 1])
            if not piece or not text.endswith(piece):
                break
            text = text.removesuffix(piece)
            start -= 1
        return [] if text else tokens[start:]


class Matcher:
    """Building one compiles the grammar, and the first for a tokenizer also indexes the vocabulary."""

    def __init__(self, grammar: Grammar, spelling: Spelling) -> None:
        tokenizer = spelling.tokenizer
        if not tokenizer.end_ids:
            raise grammar.refusal("the model has no token that ends a reply")
        self._grammar = grammar
        self._spelling = spelling
        self._size = tokenizer.size
        self._taken = 0
        self._end_ids = tokenizer.end_ids
        index = _index_of(spelling)
        self._byte_tokens = index.byte_tokens
        definition = grammar.definition([self._only_token(name) for name in grammar.tokens])
        self._start = index.compile(definition)
        self.restart()
        self.mask()  # some faults show only at the first mask, which also fills the lexer's cache

    def __deepcopy__(self, memo: object) -> Self:
        """One that goes on from the same place by itself."""
        twin = copy.copy(self)
        twin._matcher = self._matcher.deep_copy()
        return twin

    @property
    def finished(self) -> bool:
        """Nothing can follow but the end of the reply."""
        return self._matcher.is_stopped()

    @property
    def complete(self) -> bool:
        """The text so far fits the grammar, though more may follow."""
        return self._matcher.is_accepting()

    def restart(self) -> None:
        self._matcher = self._start.deep_copy()
        self._check()

    def allows(self, token: int) -> bool:
        if token not in self._end_ids:
            return self._allows([token])
        if self._matcher.is_accepting():
            return True
        # The grammar may name the end token itself, as in `root ::= "a" <|im_end|>`. It must then be complete after it.
        if not self._allows([token]):
            return False
        after = self._matcher.deep_copy()
        return after.consume_token(token) and after.is_accepting()

    def allows_text(self, text: bytes) -> bool:
        if not all(byte in self._byte_tokens for byte in text):
            return False
        return self._allows([self._byte_tokens[byte] for byte in text])

    def allows_start(self, text: bytes) -> bool:
        """As `allows_text` would answer after a restart."""
        current = self._matcher
        self.restart()
        try:
            return self.allows_text(text)
        finally:
            self._matcher = current

    def take(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._taken += 1
        if self._taken % _REFUEL_TOKENS == 0 and not self.finished:
            self._matcher.compute_bitmask()
        self._check()

    def take_text(self, text: bytes) -> None:
        for byte in text:
            self.take(self._byte_tokens[byte])

    def mask(self) -> NDArray[np.bool_]:
        """For each token of the vocabulary, whether it may come next."""
        ends = {token: self.allows(token) for token in self._end_ids}
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        allowed = np.unpackbits(bits, count=self._size, bitorder="little").view(np.bool_)
        allowed[list(ends)] = list(ends.values())
        if not allowed.any():
            raise self._grammar.refusal("no token of this model can continue the reply")
        if np.count_nonzero(allowed) <= _LONGEST_TAG:
            self._prefer_whole_tag(allowed)
        return allowed

    def forced_text(self, most: int) -> bytes:
        """What seems to be the only way on, for about `most` tokens. It is meant for drafts, and so may be wrong."""
        text, ahead = b"", self
        try:
            for _ in range(most):
                if not ahead._may_be_forced():
                    break
                ahead = ahead if text else copy.deepcopy(self)  # masks spend the limits of the matcher that makes them
                if not (more := ahead._common_start()):
                    break
                ahead.take_text(more)
                text += more
        except (RequestError, KeyError):  # if it is a real fault, the reply itself will meet it
            pass
        return text

    def _may_be_forced(self) -> bool:
        """A test that costs far less than a mask."""
        allowed = (byte for byte in _SAMPLE_BYTES if self.allows_text(bytes([byte])))
        return not self.complete and len(list(itertools.islice(allowed, 2))) < 2

    def _common_start(self) -> bytes:
        """Of the tokens that may come next, leaving out those that only begin another."""
        tokens = self.mask().nonzero()[0]
        if len(tokens) > _MAX_FORCED_CHOICES:
            return b""
        pieces = sorted(map(self._spelling.piece, tokens.tolist()))
        longest = [piece for piece, after in itertools.pairwise(pieces) if not after.startswith(piece)] + pieces[-1:]
        shared = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(longest[0], longest[-1], strict=False))
        return bytes(byte for byte, _ in shared)

    def _prefer_whole_tag(self, allowed: NDArray[np.bool_]) -> None:
        """Where the grammar dictates a tag that has its own token, bars the tokens that spell only the tag's start.

        The model was trained on the single token. `<`, `tool`, `_call`, `>` would fit the grammar but confuse it.
        """
        pieces = {token: self._spelling.piece(token) for token in allowed.nonzero()[0].tolist()}
        longest = max(pieces.values(), key=len)
        if _TAG.fullmatch(longest) and all(piece and longest.startswith(piece) for piece in pieces.values()):
            allowed[[token for token, piece in pieces.items() if piece != longest]] = False

    def _only_token(self, spelling: str) -> int:
        tokens = self._spelling.tokenizer.encode(spelling)
        if len(tokens) != 1:
            raise self._grammar.refusal(f"{spelling} is not one token of this model")
        return tokens[0]

    def _allows(self, tokens: Sequence[int]) -> bool:
        fitting = 0 if self.finished else self._matcher.validate_tokens(list(tokens))
        self._check()
        return fitting == len(tokens)

    def _check(self) -> None:
        if self._matcher.is_error():
            raise self._grammar.refusal(self._matcher.get_error())


@dataclass(frozen=True)
class _Index:
    """A vocabulary as llguidance needs it. Building it takes a while, so each is kept as long as its tokenizer."""

    # From a grammar's definition to a matcher at its start. Requests share the result, so it may only be copied.
    compile: Callable[[str], LLMatcher]
    byte_tokens: dict[int, int]  # the token that spells each single byte


_indexes: weakref.WeakKeyDictionary[Tokenizer, dict[bool, _Index]] = weakref.WeakKeyDictionary()  # by `special`
_indexes_lock = threading.Lock()


def _index_of(spelling: Spelling) -> _Index:
    with _indexes_lock:
        indexes = _indexes.setdefault(spelling.tokenizer, {})
        if spelling.special not in indexes:
            indexes[spelling.special] = _build_index(spelling)
        return indexes[spelling.special]


@dataclass
class _Vocabulary:
    """What llguidance's TokenizerWrapper reads."""

    tokens: list[bytes]
    eos_token_id: int
    bos_token_id: None = None

    def __call__(self, text: str) -> list[int]:
        return []  # llguidance tokenizes only the text that it forces, and Grammar.definition switches forcing off


def _build_index(spelling: Spelling) -> _Index:
    tokenizer = spelling.tokenizer
    pieces = []
    for token in range(tokenizer.size):
        piece = spelling.piece(token)
        number = b"<[%d]>" % token
        if not piece:  # a control token: a Lark grammar can name it by its spelling
            piece = _NO_TEXT + (tokenizer.piece(token, special=True) or number)
        elif _NO_TEXT in piece:
            piece = _NO_TEXT + number
        pieces.append(piece)
    # llguidance wants an end token, which no grammar may name. It gets an extra one, so that the model's can be named.
    vocabulary = _Vocabulary(tokens=[*pieces, _NO_TEXT + b"<end>"], eos_token_id=len(pieces))
    byte_tokens = {piece[0]: token for token, piece in enumerate(pieces) if len(piece) == 1}
    compile = functools.partial(LLMatcher, LLTokenizer(TokenizerWrapper(vocabulary)), log_level=0, limits=LIMITS)
    return _Index(functools.lru_cache(maxsize=_KEPT_GRAMMARS)(compile), byte_tokens)
