import random
from types import SimpleNamespace

import numpy as np
import pytest

from pyllama.engine.generation import Generation
from pyllama.engine.request import Request
from pyllama.engine.sampling.banned_strings import MAX_BANNED_CHARACTERS, MAX_HELD_TOKENS
from pyllama.engine.sampling.settings import Sampling
from pyllama.errors import RequestError
from pyllama.text import ChatOptions, ChatTemplate
from pyllama.text.grammar.grammar import Grammar, Thinking
from tests.support.conversations import HI
from tests.support.drafts import check_all_guesses
from tests.support.fake_model import FakeEngine, reply_to
from tests.support.steering import babbling, generate
from tests.support.templates import HERMES, WEATHER
from tests.support.vocabularies import bpe

TOKENIZER = bpe([(" ", "s"), ("h", "i"), (" s", "hi")], user_defined=["<think>", "</think>"])


def preferring(*texts):
    """A model that goes on with the first of the texts that its reply starts, and ends after it."""

    def logits_at(reply):
        logits = -np.arange(TOKENIZER.size, dtype=np.float32) / 100
        for rank, text in enumerate(reversed(texts), 1):
            tokens = [*TOKENIZER.encode(text), TOKENIZER.eos]
            if tokens[: len(reply)] == reply:
                logits[tokens[len(reply)]] = 10 * rank
        return logits

    return logits_at


@pytest.mark.parametrize(
    ("banned", "texts"),
    [
        (["a shiver"], ["Then a shiver", "Then calm"]),
        (["SHIVER"], ["A shiVer", "A nod"]),  # it starts inside a token
        (["hi"], ["a shi", "a!"]),  # it lies inside one
        (["😀"], ["a😀", "ab"]),
        (["straße"], ["xSTRASSE", "xy"]),
        (["cd", "ab"], ["acd", "ab", "ae"]),  # "a" has been sent by the time that "b" follows it
        (["abc", "bx"], ["abx", "ay"]),
        (["ab", ""], ["a"]),  # only a start
    ],
)
def test_the_reply_goes_back_and_takes_another_way(banned, texts):
    reply = generate(TOKENIZER, preferring(*texts), banned_strings=banned, top_logprobs=1)
    assert reply.text == texts[-1]
    assert [token.id for token in reply.tokens] == reply.ids
    assert not any(string.casefold() in reply.text.casefold() for string in banned if string)


def test_limits_and_stop_strings_count_only_the_tokens_that_stay():
    model = preferring("abcd", "xy.z w")
    assert generate(TOKENIZER, model, banned_strings=["abcd"], max_tokens=3).text == "abc"
    assert generate(TOKENIZER, model, banned_strings=["abc"], max_tokens=3).text == "xy."
    stopped = generate(TOKENIZER, model, banned_strings=["abc", "y.z!"], stop=["."])
    assert (stopped.text, stopped.reason, stopped.ids) == ("xy", "stop", list(b"xy."))
    assert generate(TOKENIZER, preferring("abc", "x"), banned_strings=["abc"], stop=["ab"]).text == "x"


def test_with_a_grammar():
    fields = {"grammar": Grammar.gbnf('root ::= "abc" | "abd"'), "logits_at": preferring("abc")}
    assert generate(TOKENIZER, banned_strings=["abc"], **fields).text == "abd"
    with pytest.raises(RequestError, match="cannot go on without 'ab', which is in banned_strings"):
        generate(TOKENIZER, banned_strings=["ab"], **fields)


@pytest.mark.parametrize("seed", range(5))
def test_a_way_round_is_found_even_if_the_model_keeps_returning_to_the_ban(seed):
    tokenizer = bpe([("a", "a"), ("a", "b"), ("b", "b")])
    fields = {"grammar": Grammar.gbnf("root ::= [ab]{40}"), "banned_strings": ["aab", "bbb"]}
    text = generate(tokenizer, babbling(tokenizer, seed), **fields).text
    assert len(text) == 40 and "aab" not in text and "bbb" not in text


def test_the_search_for_a_way_round_has_an_end(monkeypatch):
    monkeypatch.setattr("pyllama.engine.sampling.banned_strings.MAX_RETURNS", 50)
    tokenizer = bpe([("a", "a")])
    with pytest.raises(RequestError, match="cannot go on"):
        generate(tokenizer, babbling(tokenizer, 0), grammar=Grammar.gbnf('root ::= "a"{50}'), banned_strings=["a" * 50])


def test_a_held_call_goes_back_with_the_reply():
    def call(city):
        return f'<tool_call>\n{{"name": "weather", "arguments": {{"city": "{city}"}}}}\n</tool_call>'

    turn = ChatTemplate({}, TOKENIZER, HERMES).prepare(HI, ChatOptions(tools=[WEATHER]))
    model = preferring(call("Oslo"), call("Rome"))
    assert generate(TOKENIZER, model, grammar=turn.grammar, banned_strings=['oslo"}}']).text == call("Rome")


def test_the_reasoning_can_end_and_its_budget_forgets_what_was_taken_back():
    fields = {"banned_strings": ["think"], "thinking": Thinking(inside=True, budget=6)}
    assert generate(TOKENIZER, preferring("I think", "I know</think>A"), **fields).text == "I know</think>A"


@pytest.mark.parametrize("settings", [{"repeat_penalty": 2, "repeat_last_n": 4}, {"dry_multiplier": 1}])
def test_samplers_forget_what_was_taken_back(settings):
    def logits_at(reply):
        logits = np.full(TOKENIZER.size, -100, np.float32)
        logits[list(b"abcde")] = [5, 4.9, 4.8, 4.7, 4.6]
        # Wherever it can, it writes "xab" and so has to go back three tokens.
        written = len(reply) - reply.index(ord("x")) if ord("x") in reply else 0
        logits[b"xab"[written]] = 500
        return logits

    def without_x(reply):
        return np.where(np.arange(TOKENIZER.size) == ord("x"), -100, logits_at(reply)).astype(np.float32)

    fields = {"sampling": Sampling(temperature=0, **settings), "max_tokens": 30}
    banning = generate(TOKENIZER, logits_at, banned_strings=["xab"], **fields)
    assert banning.text[:28] == generate(TOKENIZER, without_x, **fields).text[:28]


def test_only_what_may_start_a_ban_is_held_and_only_so_long():
    def sent(text, banned):
        events, model = [], preferring(text + "!")
        request = Request(prompt=[1], sampling=Sampling(temperature=0), banned_strings=banned)
        generation = Generation(request, events.append, TOKENIZER, SimpleNamespace(parallel=1, context=4096))
        for _ in text:
            generation.take(model(generation.tokens[1:]))
        generation.finish("cancelled")
        return "".join(event.text for event in events) + generation.end.text

    assert sent("ab-ab", ["abc"]) == "ab-"
    assert sent("x" * 100, ["x" * 101]) == "x" * (100 - MAX_HELD_TOKENS)


@pytest.mark.parametrize("banned", [[1], 5, ["x" * (MAX_BANNED_CHARACTERS + 1)]], ids=["item", "list", "size"])
def test_bad_lists_are_named(banned):
    with pytest.raises(RequestError, match="banned_strings"):
        generate(TOKENIZER, preferring("a"), banned_strings=banned)


@pytest.mark.parametrize("seed", range(2))
def test_the_reply_is_the_same_on_any_schedule_and_every_page_is_accounted_for(seed, monkeypatch):
    check_all_guesses(monkeypatch, 5)
    rng = random.Random(seed)
    prompt = rng.choices(range(3), k=rng.randrange(1, 30))
    banned = ["0000", rng.choice(["01", "20", "1000", "2"]), "".join(rng.choices("0012", k=7))]
    assert "0000" in "".join(map(str, reply_to(prompt, 50)))

    def replies(count, cache_prompt=True, **shape):
        engine = FakeEngine(**shape)
        calls = [engine.submit(prompt, 50, banned_strings=banned, cache_prompt=cache_prompt) for _ in range(count)]
        engine.finish()
        assert all(call.end.timings.generated_tokens == 50 for call in calls)
        return [call.reply for call in calls], engine

    (alone,), _ = replies(1)
    assert not any(string in "".join(map(str, alone)) for string in banned)
    drafted, engine = replies(1, speculate=True)
    assert drafted == [alone] and engine.loop.status().totals.drafted_tokens
    crowded, engine = replies(3, cache_prompt=False, context=90, cache_bytes=0)
    assert crowded == [alone] * 3 and engine.scheduler.preemptions
    for shape in (
        {"window": 0},
        {"recurrent": True, "speculate": True, "heads": 1},
        {"cache_bytes": 0},
        {"cache_bytes": 2**15, "step_tokens": 4},
    ):
        assert replies(3, **shape)[0] == [alone] * 3


@pytest.mark.parametrize("shape", [{}, {"recurrent": True, "state_log": 7}])
@pytest.mark.parametrize("cache_prompt", [True, False])
def test_going_back_computes_one_token_again_even_without_a_cache(cache_prompt, shape):
    engine = FakeEngine(**shape, cache_bytes=0, step_tokens=40)
    call = engine.submit([1] * 40, 100, banned_strings=["0000"], cache_prompt=cache_prompt)
    engine.finish()
    assert len(call.reply) == 100 and len(engine.decoder.steps) > 120
    assert {count for step in engine.decoder.steps[1:] for _, count in step} == {1}
