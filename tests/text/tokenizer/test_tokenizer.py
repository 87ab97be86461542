import itertools
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from gguf import TokenType

from pyllama.errors import ModelError, RequestError
from pyllama.text import Tokenizer
from pyllama.text.tokenizer.pre_tokenizers import PRE_TOKENIZERS
from tests.support.vocabularies import BOS, EOS, IM_START, LETTERS, bpe, bpe_keys, keys, pieces, spm_keys


def split(tokenizer, text, **options):
    return pieces(tokenizer, tokenizer.encode(text, **options))


def cuts(pre, text):
    """With a merge for every two neighbouring parts of the text, only the pre-tokenizer keeps anything apart."""
    spans = itertools.combinations(range(len(text) + 1), 3)
    return split(bpe([(text[a:b], text[b:c]) for a, b, c in spans], pre=pre), text)


@pytest.mark.parametrize(
    ("pre", "expected"),
    [
        ("gpt-2", ["I", "'ll", " 12345", " ", " x", "'", "S", "!?", "\n", "\n", "y"]),
        ("smollm", ["I", "'ll", " ", "1", "2", "3", " ", " x", "!?"]),
        ("llama-bpe", ["I", "'LL", "x", " ", "123", "45", "(a", "!?\n\n", " ", " y"]),
        ("qwen2", ["I", "'LL", "x", " ", "1", "2", "3", "(a", "!?\n\n", " ", " y"]),
        ("deepseek-v3", ["x", "  ", "123", "456", "7", ".py", " a", "!?\n"]),
        ("dbrx", ["I", "'LL", " ", "123", "45", "(aB", "!?\n"]),
        ("gpt-4o", ["I'LL", " get", "It", "HTTPServer", " ", "123", "4", "!\n/", "x"]),
        ("tekken", ["I", "'ll", " get", "It", " ", "1", "2", "!\n/", "x"]),
        ("tekken-num3", ["I", "'ll", " ", "1", "234", "567", "x", "12", "345", " ", "123", "!\n/"]),
        ("ufakzeka", ["Ankara", "'da", " ", "1", "2", "!?\n"]),
        ("kimi-k2", ["I'll", " get", "It", " ", "123", "4", "!\n", "/x"]),
        ("deepseek-llm", ["ab", " Cd", " ", "1234", " !?", "\n", "\n", "x", "  "]),
        ("deepseek-coder", ["ab", " ", "1", "2", " !?", " + $", "\n"]),
        ("seed-coder", ["a", " ", "1", "2", "!?", "\n\n", "x"]),
        ("afmoe", ["x", " ", " ", "1", "234", "567", ".py", " ", "12", "345", " ", "123", "!?\n"]),
    ],
)
def test_each_family_cuts_in_its_own_places(pre, expected):
    assert cuts(pre, "".join(expected)) == expected


@pytest.mark.parametrize(("pre", "expected"), [("qwen2", ["e", "\u0301!"]), ("qwen35", ["e\u0301", "!"])])
def test_qwen35_takes_a_combining_mark_for_a_letter(pre, expected):
    first, second = "\u0301".encode()
    metadata = bpe_keys([("e", "\u0301"), ("\u0301", "!")], words=["\u0301"], pre=pre)
    metadata["tokenizer.ggml.merges"].insert(0, f"{LETTERS[first]} {LETTERS[second]}")
    assert split(Tokenizer(metadata), "e\u0301!") == expected


@pytest.mark.parametrize(
    ("pre", "joined"), [("gpt-2", "中한"), ("gpt-4o", "中한"), ("kimi-k2", "한"), ("deepseek-v3", "한"), ("afmoe", "")]
)
def test_asian_scripts_are_cut_from_latin_letters(pre, joined):
    for character in "中한":
        metadata = bpe_keys(pre=pre, token_type=None)
        tokens = metadata["tokenizer.ggml.tokens"]
        first = tokens[character.encode()[0]]
        tokens.append("a" + first)
        metadata |= keys(merges=["a " + first])
        assert (Tokenizer(metadata).encode("a" + character)[0] == len(tokens) - 1) == (character in joined)


@pytest.mark.parametrize("digits", [*range(1, 11), 200_000])
def test_afmoe_groups_digits_from_the_right(digits):
    tokenizer = bpe([("7", "7"), ("77", "7")], pre="afmoe")
    groups = ["7" * (digits % 3)] * bool(digits % 3) + ["777"] * (digits // 3)
    assert split(tokenizer, "7" * digits + "x" + "7" * digits) == [*groups, "x", *groups]


@pytest.mark.parametrize("pre", {family: name for name, family in PRE_TOKENIZERS.items()}.values())
def test_any_text_comes_back_unchanged(pre):
    atoms = [*" \n\r\t\0a'Z9½~\u00ad\u0301中🙂", "the", "<|im_end|>", "<think>"]
    text = "".join(random.Random(1).choices(atoms, k=2000))
    tokenizer = bpe([("t", "h"), ("th", "e"), (" ", " ")], user_defined=["<think>"], pre=pre)
    assert tokenizer.decode(tokenizer.encode(text), special=True) == text
    assert tokenizer.decode(tokenizer.encode(text, parse_special=False)) == text


def test_the_earliest_merge_wins_and_then_the_leftmost():
    assert split(bpe([("b", "c"), ("a", "b"), ("b", "c")]), "abc") == ["a", "bc"]
    assert split(bpe([("a", "a")]), "aaa") == ["aa", "a"]


def test_only_llama_takes_a_whole_word_without_merges():
    assert split(bpe(words=["cat"], pre="llama-bpe"), "cat") == ["cat"]
    assert split(bpe(words=["cat"], pre="qwen2"), "cat") == ["c", "a", "t"]


def test_a_byte_without_a_token_is_dropped_but_still_separates():
    metadata = bpe_keys([("!", "!")])
    metadata["tokenizer.ggml.tokens"][4] = "other"
    assert split(Tokenizer(metadata), "!\x04!") == ["!", "!"]


def test_control_tokens_need_parse_special_and_user_defined_ones_do_not():
    tokenizer = bpe(user_defined=["<é t>"])
    assert tokenizer.encode("a<|im_start|><é t>") == [97, IM_START, 259]
    assert tokenizer.encode("<|im_start|><é t>", parse_special=False) == [*b"<|im_start|>", 259]
    assert tokenizer.decode([97, IM_START, 259]) == "a<é t>"
    assert tokenizer.decode([97, IM_START, 259], special=True) == "a<|im_start|><é t>"


def test_the_longer_special_token_wins_even_if_it_starts_later():
    tokenizer = bpe(user_defined=["x", "xa", "abc"])
    assert tokenizer.encode("xabc") == [259, 261]
    assert tokenizer.encode("xab") == [260, 98]


def test_merges_never_make_a_control_token():
    tokenizer = Tokenizer(bpe_keys(controls=["END"], words=["EN"]) | keys(merges=["E N", "EN D"]))
    assert tokenizer.encode("END") == [259]
    assert split(tokenizer, "END", parse_special=False) == ["EN", "D"]


def test_pieces_by_type():
    metadata = bpe_keys(controls=["<think>", "<tool_response>"], words=["unused"])
    metadata["tokenizer.ggml.token_type"][-1] = int(TokenType.UNUSED)
    tokenizer = Tokenizer(metadata)
    assert [tokenizer.piece(token) for token in (0xE4, np.int32(32), 259, 260)] == [b"\xe4", b" ", b"<think>", b""]
    assert tokenizer.piece(261, special=True) == b""
    assert tokenizer.decode([0xE4, 97]) == "\ufffda"


def test_bos_and_eos_are_added_as_the_file_or_the_family_says():
    assert bpe().encode("a", add_special=True) == [97]
    assert bpe(pre="llama-bpe").encode("a", add_special=True) == [BOS, 97]
    assert bpe(pre="llama-bpe").encode("a") == [97]
    assert bpe(pre="llama-bpe", add_bos_token=False).encode("a", add_special=True) == [97]
    assert bpe(add_bos_token=True, add_eos_token=True).encode("", add_special=True) == [BOS, EOS]


def test_end_and_fim_tokens_are_found_by_key_or_spelling():
    spellings = ["<｜end▁of▁sentence｜>", "<｜fim▁hole｜>", "<｜fim▁begin｜>", "<fim_middle>", "<|file_sep|>"]
    tokenizer = bpe(user_defined=spellings, eot_token_id=7, middle_token_id=9)
    assert tokenizer.fim == (261, 260, 9, None, None, 263)
    assert tokenizer.end_ids == {7, EOS, 259, 263}
    assert tokenizer.decode([259, 260, 261, 262]) == "<fim_middle>"  # the others have become control tokens


def test_spm_adds_a_space_to_each_fragment_and_falls_back_to_bytes():
    scores = {"▁": -9, "a": -9, "▁a": -1}
    tokenizer = Tokenizer(spm_keys(scores))
    assert (tokenizer.kind, tokenizer.bos, tokenizer.eos, tokenizer.end_ids) == ("spm", 1, 2, {2})
    assert tokenizer.encode("a</s>aé", add_special=True) == [1, 261, 2, 261, 3 + 0xC3, 3 + 0xA9]
    assert tokenizer.decode([1, 261, 261, 3 + 0xC3, 3 + 0xA9]) == " a aé"
    assert tokenizer.encode("") == []
    assert Tokenizer(spm_keys(scores, add_space_prefix=False)).encode("a a") == [260, 261]


def test_spm_without_byte_tokens_uses_the_unknown_token():
    metadata = keys(model="llama", tokens=["<unk>", "<s>", "</s>", "▁", "a"], token_type=[2, 3, 3, 1, 1])
    assert Tokenizer(metadata).encode("aé") == [3, 4, 0]


def spm_by_the_rule(scores, text):
    symbols = list(text)
    while joins := [(-scores[a + b], i) for i, (a, b) in enumerate(itertools.pairwise(symbols)) if a + b in scores]:
        i = min(joins)[1]
        symbols[i : i + 2] = [symbols[i] + symbols[i + 1]]
    return [symbol.replace("▁", " ") for symbol in symbols]


@pytest.mark.parametrize("across_words", [False, True])
def test_spm_joins_by_score_and_then_leftmost(across_words):
    rng = random.Random(2)
    for _ in range(30):
        words = ["".join(rng.choices("ab▁", k=rng.randint(2, 4))) for _ in range(40)]
        words = [word for word in words if across_words or "▁" not in word.lstrip("▁")]
        scores = {word: -rng.randint(0, 5) for word in [*"ab▁", *words]}
        text = "".join(rng.choices("ab ", k=120))
        assert split(Tokenizer(spm_keys(scores)), text) == spm_by_the_rule(scores, "▁" + text.replace(" ", "▁"))


def test_spm_takes_a_very_long_word():
    tokenizer = Tokenizer(spm_keys({"a": -3, "aa": -1, "aaaa": -2}, add_space_prefix=False))
    assert tokenizer.encode("a" * 100_001) == [261] * 25_000 + [259]


def test_threads_with_different_options_share_a_tokenizer():
    tokenizer = bpe()
    flags = [True, False] * 50
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda flag: tokenizer.encode("a<|im_end|>" * 50, parse_special=flag), flags)
    assert list(results) == [[97, EOS] * 50 if flag else [*b"a<|im_end|>"] * 50 for flag in flags]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model": None}, "tokenizer.ggml.model is missing"),
        ({"model": "bert"}, "'bert'.*not supported"),
        ({"pre": None}, "tokenizer.ggml.pre is missing"),
        ({"pre": "chameleon"}, "'chameleon'.*not supported"),
        ({"tokens": None}, "tokens is missing"),
        ({"tokens": []}, "tokens is empty"),
        ({"tokens": [1, 2]}, "tokens should hold only values of type str"),
        ({"token_type": [1]}, "1 entries for 259 tokens"),
        ({"token_type": [9] * 259}, "unknown type 9"),
        ({"token_type": [6] * 259}, "a byte"),
        ({"bos_token_id": 259}, "bos_token_id is 259, outside"),
        ({"eos_token_id": -1}, "eos_token_id is -1, outside"),
        ({"fim_pad_token_id": 300}, "fim_pad_token_id is 300, outside"),
        ({"eos_token_id": "2"}, "eos_token_id should be of type int"),
        ({"add_bos_token": "yes"}, "add_bos_token should be of type bool"),
        ({"add_bos_token": True, "bos_token_id": None}, "no bos_token_id"),
    ],
)
def test_bad_keys_are_named(overrides, message):
    with pytest.raises(ModelError, match=message):
        bpe(**overrides)


def test_bad_merges_and_scores_are_named():
    with pytest.raises(ModelError, match="'ab', which is not a pair"):
        Tokenizer(bpe_keys() | keys(merges=["ab"]))
    with pytest.raises(ModelError, match="scores has 1 entries"):
        Tokenizer(spm_keys({}) | keys(scores=[0.0]))


@pytest.mark.parametrize("token", [-1, 259, 2**70, 1.0, "1", True, None])
def test_bad_ids_are_refused(token):
    with pytest.raises(RequestError, match="from 0 to 258"):
        bpe().decode([97, token])


@pytest.mark.parametrize("metadata", [bpe_keys(), spm_keys({})])
def test_lone_surrogates_are_refused(metadata):
    with pytest.raises(RequestError, match="surrogate U\\+D83D"):
        Tokenizer(metadata).encode("a\ud83d")


@pytest.mark.parametrize(
    ("pre", "ends", "others"),
    [
        ("gpt-4o", ["<|return|>", "<|call|>"], ["<|end|>", "<|start|>"]),
        ("gpt-4o", ["<|end|>"], ["<|user|>"]),
        ("glm4", ["<|user|>", "<|observation|>"], ["<|assistant|>"]),
        ("minimax-m2", ["[e~["], ["]~b]"]),
    ],
)
def test_the_tokens_that_end_a_reply_in_each_family(pre, ends, others):
    tokenizer = bpe(controls=ends + others, pre=pre)
    assert [name for name in ends + others if tokenizer.encode(name)[0] in tokenizer.end_ids] == ends


def test_the_tags_of_harmony_show_in_a_reply_only_of_such_a_model():
    tags = ["<|start|>", "<|channel|>", "<|message|>"]
    for ends, shown in ((["<|return|>", "<|call|>"], "".join(tags)), ([], "")):
        tokenizer = bpe(controls=tags + ends)
        assert tokenizer.decode(tokenizer.encode("".join(tags + ends))) == shown
        assert not tokenizer.reply_tags


@pytest.mark.parametrize("ends", [["<|return|>", "<|call|>"], ["<|flush|>", "<|calls|>"]], ids=["gpt-oss", "solar"])
def test_the_end_of_a_message_does_not_end_a_reply_that_has_several(ends):
    tokenizer = bpe(controls=["<|end|>", *ends])
    assert {tokenizer.decode([token], special=True) for token in tokenizer.end_ids} == {"<|im_end|>", *ends}
