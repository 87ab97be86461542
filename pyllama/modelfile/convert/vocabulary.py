"""Turns a checkpoint's tokenizer files into GGUF's tokenizer.* keys."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
from gguf import TokenType
from tokenizers import Regex, pre_tokenizers

from pyllama.errors import ModelError
from pyllama.modelfile.convert.checkpoint import Index, damaged, read_json, read_small, validated
from pyllama.modelfile.convert.config import Config, Keys
from pyllama.modelfile.convert.sentencepiece import read_sentencepiece

TOKENIZER = "tokenizer.json"
SENTENCEPIECE = "tokenizer.model"
SETTINGS = "tokenizer_config.json"
SPECIAL_TOKENS = "special_tokens_map.json"
ADDED_TOKENS = "added_tokens.json"
TEMPLATE = "chat_template.jinja"
FILES = (TOKENIZER, SENTENCEPIECE, SETTINGS, SPECIAL_TOKENS, ADDED_TOKENS, TEMPLATE)

_LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# GGUF stores only a name for the way text is cut into words. These are the names, by tokenizer.json's steps.
_PRE_TOKENIZERS: dict[tuple[str, ...], str] = {
    ("gpt-2 words",): "gpt-2",
    ("single digits", "gpt-2 words"): "smollm",
    (_LLAMA3_WORDS, "bytes"): "llama-bpe",
    (_LLAMA3_WORDS.replace("{1,3}", ""), "bytes"): "qwen2",
}
# Trinity's rule takes several steps that can be spelled in many ways, so it is known by how it cuts this text.
_AFMOE_PIECES = (
    *(
        "It",
        "'s",
        " ",
        "1",
        "234",
        "567",
        ".get",
        "(",
        "12",
        "345",
        ")",
        " camelCase",
        "中文かな한글ไ",
        "x",
        "678",
        "901",
    ),
    *(" ", " é\u0301", "?!\n", "WE", "'LL", "\n\n", "\tend"),
)


class _Token(msgspec.Struct):
    content: str
    special: bool = False
    id: Index = 0


class _Step(msgspec.Struct):
    """Any normalizer, pre-tokenizer or post-processor."""

    type: str
    normalizers: list["_Step"] = []
    pretokenizers: list["_Step"] = []
    processors: list["_Step"] = []
    pattern: dict[str, str] = {}
    behavior: str = ""
    individual_digits: bool = False
    use_regex: bool = True
    add_prefix_space: bool = False
    prepend_scheme: str = "always"
    single: list[dict[str, Any]] = []


class _Model(msgspec.Struct):
    type: str = "BPE"
    vocab: object = None  # its form depends on the type
    merges: list[str | tuple[str, str]] = []
    byte_fallback: bool = False


class _Tokenizer(msgspec.Struct):
    model: _Model = msgspec.field(default_factory=_Model)
    added_tokens: list[_Token] = []
    normalizer: _Step | None = None
    pre_tokenizer: _Step | None = None
    post_processor: _Step | None = None


class _Template(msgspec.Struct):
    name: str
    template: str


class _Settings(msgspec.Struct):
    added_tokens_decoder: dict[Index, _Token] = {}
    bos_token: str | _Token | None = None
    eos_token: str | _Token | None = None
    unk_token: str | _Token | None = None
    pad_token: str | _Token | None = None
    add_bos_token: bool | None = None
    add_eos_token: bool | None = None
    add_prefix_space: bool | None = None
    chat_template: str | list[_Template] | None = None


@dataclass
class _Vocabulary:
    tokens: dict[int, tuple[str, float, TokenType]]  # text, score and type, by id
    keys: Keys  # those under "tokenizer.ggml." that are particular to its kind


def vocabulary_keys(folder: Path, config: Config) -> Keys:
    """All the tokenizer.* keys, with one token for each row of the embedding."""
    tokenizer = read_json(folder / TOKENIZER, _Tokenizer) if (folder / TOKENIZER).exists() else _Tokenizer()
    settings = _read_settings(folder / SETTINGS)
    vocabulary = _read_vocabulary(folder, tokenizer, settings)
    if max(vocabulary.tokens, default=config.vocab_size) >= config.vocab_size:
        raise ModelError(
            f"the tokenizer in {folder} has {len(vocabulary.tokens)} tokens, which does not fit config.json's "
            f"vocab_size of {config.vocab_size}; use the tokenizer that came with these weights"
        )
    spm = vocabulary.keys["model"] == "llama"
    for index, token in _added_tokens(folder, tokenizer, settings).items():
        _, score, kind = vocabulary.tokens.get(index, ("", 0.0, TokenType.NORMAL))
        if kind == TokenType.UNKNOWN:
            continue
        # Some checkpoints forget to mark a turn marker as special, which would let plain text spell it.
        if token.special or kind == TokenType.CONTROL or re.fullmatch(r"<\|.+\|>", token.content):
            vocabulary.tokens[index] = token.content, score, TokenType.CONTROL
        else:
            text = token.content.replace("▁", " ") if spm else token.content
            vocabulary.tokens[index] = text, score, TokenType.USER_DEFINED

    rows = [vocabulary.tokens.get(i) or (f"[PAD{i}]", 0.0, TokenType.UNUSED) for i in range(config.vocab_size)]
    texts = [text for text, _, _ in rows]
    keys = vocabulary.keys | {"tokens": texts, "token_type": [int(kind) for _, _, kind in rows]}
    if spm:
        keys["scores"] = [score for _, score, _ in rows]
    keys |= _special_ids(texts, config, settings, _read_settings(folder / SPECIAL_TOKENS))
    keys |= _framing(tokenizer, settings, spm)
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | _chat_templates(folder, settings)


def _read_settings(path: Path) -> _Settings:
    return read_json(path, _Settings) if path.exists() else _Settings()


def _steps(step: _Step | None) -> list[_Step]:
    if step is None:
        return []
    return [*step.normalizers, *step.pretokenizers, *step.processors] if step.type == "Sequence" else [step]


def _read_vocabulary(folder: Path, tokenizer: _Tokenizer, settings: _Settings) -> _Vocabulary:
    path = folder / TOKENIZER
    byte_level = any(step.type == "ByteLevel" for step in _steps(tokenizer.pre_tokenizer))
    if not byte_level and (folder / SENTENCEPIECE).exists():
        model = read_sentencepiece(folder / SENTENCEPIECE)
        return _spm(dict(enumerate(model.pieces)), model.adds_space and settings.add_prefix_space is not False)
    if not path.exists():
        raise ModelError(f"{folder} has neither {TOKENIZER} nor {SENTENCEPIECE}; download the whole checkpoint")
    if tokenizer.model.type != "BPE" or not (byte_level or tokenizer.model.byte_fallback):
        raise _unknown_tokenizer(path)
    ids = validated(path, tokenizer.model.vocab, dict[str, Index])
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in tokenizer.model.merges]
    if not merges:
        raise damaged(path, "it has no merges")
    if not byte_level:
        return _spm_from_merges(tokenizer, ids, merges)
    tokens = {index: (text, 0.0, TokenType.NORMAL) for text, index in ids.items()}
    keys: Keys = {"model": "gpt2", "pre": _pre_tokenizer(path, tokenizer, ids), "merges": merges}
    if _steps(tokenizer.normalizer):  # any other kind has been refused
        keys["normalizer.nfc"] = True
    return _Vocabulary(tokens, keys)


def _spm(tokens: dict[int, tuple[str, float, TokenType]], adds_space: bool) -> _Vocabulary:
    return _Vocabulary(tokens, {"model": "llama", "pre": "default", "add_space_prefix": adds_space})


def _spm_from_merges(tokenizer: _Tokenizer, ids: dict[str, int], merges: list[str]) -> _Vocabulary:
    """SentencePiece as transformers re-saves it: the scores are gone, but the merges are in their order."""
    ranks = {merge.replace(" ", ""): rank for rank, merge in reversed(list(enumerate(merges)))}
    tokens = {}
    for text, index in ids.items():
        kind = TokenType.BYTE if re.fullmatch(r"<0x[0-9A-F]{2}>", text) else TokenType.NORMAL
        tokens[index] = text, -float(ranks.get(text, len(merges))), TokenType.UNKNOWN if text == "<unk>" else kind
    steps = _steps(tokenizer.normalizer) + _steps(tokenizer.pre_tokenizer)
    adds_space = any(s.type == "Prepend" or (s.type == "Metaspace" and s.prepend_scheme != "never") for s in steps)
    return _spm(tokens, adds_space)


def _pre_tokenizer(path: Path, tokenizer: _Tokenizer, ids: dict[str, int]) -> str:
    steps = tuple(_describe(step) for step in _steps(tokenizer.pre_tokenizer))
    name = _PRE_TOKENIZERS.get(steps) or ("afmoe" if _cuts_into(_AFMOE_PIECES, steps) else None)
    if name is None or any(step.type != "NFC" for step in _steps(tokenizer.normalizer)):
        raise _unknown_tokenizer(path)
    # Granite's tokenizer.json omits the cut at every digit that its vocabulary was trained with, and that its
    # published GGUF files make. Such a vocabulary shows itself by having no token that joins a digit to anything.
    added = {token.content for token in tokenizer.added_tokens}
    if name == "gpt-2" and not any(len(text) > 1 and re.search("[0-9]", text) for text in ids.keys() - added):
        return "refact"
    return name


def _cuts_into(pieces: tuple[str, ...], steps: tuple[str, ...]) -> bool:
    *patterns, last = steps
    if last != "bytes" or not all(patterns):
        return False
    try:
        cuts = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns])
    except Exception:  # the package has no narrower class for a pattern that does not compile
        return False
    return tuple(piece for piece, _ in cuts.pre_tokenize_str("".join(pieces))) == pieces


def _describe(step: _Step) -> str:
    if step.type == "ByteLevel" and not step.add_prefix_space:
        return "gpt-2 words" if step.use_regex else "bytes"
    if step.type == "Digits" and step.individual_digits:
        return "single digits"
    return step.pattern.get("Regex", "") if step.type == "Split" and step.behavior == "Isolated" else ""


def _unknown_tokenizer(path: Path) -> ModelError:
    return ModelError(f"{path} cuts text into tokens in a way that cannot be converted; use a GGUF file of this model")


def _added_tokens(folder: Path, tokenizer: _Tokenizer, settings: _Settings) -> dict[int, _Token]:
    """Three files may list them. The later ones here are the newer formats, and say more."""
    plain = read_json(folder / ADDED_TOKENS, dict[str, Index]) if (folder / ADDED_TOKENS).exists() else {}
    tokens = {index: _Token(text) for text, index in plain.items()}
    return tokens | {token.id: token for token in tokenizer.added_tokens} | settings.added_tokens_decoder


def _special_ids(texts: list[str], config: Config, *sources: _Settings) -> Keys:
    """By the tokenizer's own files first: a chat model's config.json often still has its base model's ids."""
    ids = {text: index for index, text in enumerate(texts)}
    eos = next(iter(config.eos_token_id), None) if isinstance(config.eos_token_id, list) else config.eos_token_id
    roles = {
        "bos": ("bos_token", config.bos_token_id),
        "eos": ("eos_token", eos),
        "unknown": ("unk_token", None),
        "padding": ("pad_token", config.pad_token_id),
    }
    keys = {}
    for role, (setting, fallback) in roles.items():
        named = (getattr(source, setting) for source in sources)
        spellings = (token.content if isinstance(token, _Token) else token for token in named)
        index = next((ids[text] for text in spellings if text in ids), fallback)
        if index is not None and 0 <= index < len(texts):
            keys[f"{role}_token_id"] = index
    return keys


def _framing(tokenizer: _Tokenizer, settings: _Settings, spm: bool) -> Keys:
    """Whether a prompt gets BOS and EOS: as the settings say, else as tokenizer.json's post-processor does."""
    frame = next((step.single for step in _steps(tokenizer.post_processor) if step.single), None)
    bos, eos = ("SpecialToken" in frame[0], "SpecialToken" in frame[-1]) if frame else (spm, False)
    return {
        "add_bos_token": bos if settings.add_bos_token is None else settings.add_bos_token,
        "add_eos_token": eos if settings.add_eos_token is None else settings.add_eos_token,
    }


def _chat_templates(folder: Path, settings: _Settings) -> Keys:
    given = settings.chat_template or []
    templates = {"default": given} if isinstance(given, str) else {entry.name: entry.template for entry in given}
    if (folder / TEMPLATE).exists():
        try:
            templates["default"] = read_small(folder / TEMPLATE).decode("utf-8-sig")
        except UnicodeDecodeError:
            raise damaged(folder / TEMPLATE, "it is not UTF-8") from None
    keys = {"default": "tokenizer.chat_template", "tool_use": "tokenizer.chat_template.tool_use"}
    return {key: templates[name].replace("\r\n", "\n") for name, key in keys.items() if templates.get(name)}
