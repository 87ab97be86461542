"""Tokenizer keys for small made-up vocabularies."""

import gguf
from gguf import TokenType

from pyllama.text import Tokenizer

LETTERS = gguf.vocab.bytes_to_unicode()  # byte -> the character that spells it in a BPE token
CONTROLS = ("<|begin|>", "<|im_end|>", "<|im_start|>")
BOS, EOS, IM_START = 256, 257, 258


def keys(**values):
    return {f"tokenizer.ggml.{name}": value for name, value in values.items() if value is not None}


def spell(text):
    return "".join(LETTERS[byte] for byte in text.encode())


def bpe_keys(merges=(), words=(), controls=(), user_defined=(), **overrides):
    """Byte b is token b. Then come CONTROLS, `controls`, `user_defined`, what `merges` make, and `words`."""
    groups = [
        (TokenType.NORMAL, [LETTERS[byte] for byte in range(256)]),
        (TokenType.CONTROL, [*CONTROLS, *controls]),
        (TokenType.USER_DEFINED, user_defined),
        (TokenType.NORMAL, [spell(word) for word in dict.fromkeys([*map("".join, merges), *words])]),
    ]
    defaults = {
        "model": "gpt2",
        "pre": "gpt-2",
        "tokens": [token for _, tokens in groups for token in tokens],
        "token_type": [int(kind) for kind, tokens in groups for _ in tokens],
        "merges": [f"{spell(left)} {spell(right)}" for left, right in merges],
        "bos_token_id": BOS,
        "eos_token_id": EOS,
    }
    return keys(**defaults | overrides)


def spm_keys(scores, **overrides):
    """<unk>, <s> and </s>, then byte b as token 3 + b, then the tokens in `scores`."""
    types = [TokenType.UNKNOWN, *[TokenType.CONTROL] * 2, *[TokenType.BYTE] * 256, *[TokenType.NORMAL] * len(scores)]
    defaults = {
        "model": "llama",
        "tokens": ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *scores],
        "token_type": list(map(int, types)),
        "scores": [0.0] * 259 + list(map(float, scores.values())),
    }
    return keys(**defaults | overrides)


def bpe(*args, **kwargs):
    return Tokenizer(bpe_keys(*args, **kwargs))


def pieces(tokenizer, tokens):
    return [tokenizer.decode([token], special=True) for token in tokens]
