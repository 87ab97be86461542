"""Samplers with a memory, grammars and budgets give the same reply however the real engine schedules it."""

import queue
import re
from dataclasses import replace

import pytest

from pyllama.engine.request import Done, Failed, Request, Token
from pyllama.engine.sampling.settings import Sampling
from pyllama.errors import RequestError
from pyllama.text.grammar.grammar import Grammar, Thinking
from pyllama.text.grammar.tool_calls import calls_in_text
from pyllama.text.reply.syntaxes import HERMES
from pyllama.text.reply.tools import Tool
from tests.support.drafts import check_all_guesses
from tests.support.replies import open_engine, random_prompt, together

REPEATS = {"repeat_penalty": 1.1, "dry_multiplier": 0.1, "xtc_probability": 0.3, "typical_p": 0.98}
GUIDED = {"grammar": Grammar.gbnf("root ::= [ab]{200}"), "thinking": Thinking(inside=True, budget=5)}


def submit(engine, prompt, **fields):
    events = queue.SimpleQueue()
    engine.submit(Request(prompt=prompt, max_tokens=80, **fields), events.put)
    return events


def collect(events):
    tokens = []
    while not isinstance(event := events.get(), Done | Failed):
        tokens += [event] if isinstance(event, Token) else []
    return tokens, event


@pytest.fixture
def on_every_schedule(tiny_file, monkeypatch):
    """Gives a request's text, once it has been the same alone, with drafts and after preemption."""
    check_all_guesses(monkeypatch, 5)
    prompt = random_prompt("prompt", 250)

    def reply_text(**fields):
        with open_engine(tiny_file("llama")) as engine:
            alone, _ = collect(submit(engine, prompt, **fields))

        with open_engine(tiny_file("llama"), speculate=True) as engine:
            assert collect(submit(engine, prompt, **fields))[0] == alone
            totals = engine.status().totals
            assert 0 < totals.accepted_tokens < totals.drafted_tokens

        with open_engine(tiny_file("llama"), context=448, parallel=2) as engine:
            prompts = (random_prompt(1, 180), prompt)
            older, reply = together(engine, lambda: [submit(engine, one, **fields) for one in prompts])
            assert collect(reply)[0] == alone and len(collect(older)[0]) == 80
            assert engine.status().preemptions == 1
        return "".join(token.text for token in alone)

    return reply_text


@pytest.mark.parametrize("settings", [REPEATS, {"mirostat": 2}])
def test_a_grammar_and_a_budget(on_every_schedule, settings):
    text = on_every_schedule(sampling=Sampling(seed=1, **settings), **GUIDED)
    assert set(text.partition("</think>")[2].strip()) == {"a", "b"}


def test_a_call_that_is_held_once_it_opens(on_every_schedule):
    # A model with random weights would never write <tool_call>.
    syntax = replace(HERMES, before="e", other_openers=tuple("iou"))
    no_blanks = {3 + byte: -100 for byte in b" \t\r\n"}  # the bytes' tokens follow three control tokens
    tool = Tool("f", "", {"properties": {"x": {"type": "string", "pattern": "^[ab]{200}$"}}, "required": ["x"]})
    grammar = calls_in_text(syntax, [tool], parallel=True)
    text = on_every_schedule(sampling=Sampling(seed=1, logit_bias=no_blanks), grammar=grammar)
    assert re.search(r'(?s).[eiou]{"name".*"[ab]{10}', text)


def test_a_grammar_that_fails_midway_fails_only_its_request(tiny_file):
    grammars = [Grammar.gbnf('root ::= "ab" endless\nendless ::= endless'), Grammar.gbnf("root ::= [ab]{200}")]
    with open_engine(tiny_file("llama")) as engine:
        broken, sound = together(engine, lambda: [submit(engine, [5], grammar=grammar) for grammar in grammars])
        assert isinstance(collect(broken)[1].error, RequestError)
        assert collect(sound)[1].reason == "length"


def test_banned_strings_alone_with_drafts_and_after_preemption(tiny_file, monkeypatch):
    check_all_guesses(monkeypatch, 5)
    prompt, path = random_prompt("prompt", 250), tiny_file("step35")
    free = {"sampling": Sampling(seed=1, **REPEATS), "grammar": GUIDED["grammar"]}
    fields = free | {"banned_strings": ["BBB", "abab"], "top_logprobs": 1}
    with open_engine(path) as engine:
        replies = [collect(submit(engine, prompt, **each))[0] for each in (free, fields)]
    unbanned, text = ("".join(token.text for token in reply) for reply in replies)
    assert "abab" in unbanned and "abab" not in text and "bbb" not in text and len(alone := replies[1]) == 80

    with open_engine(path, speculate=True) as engine:
        assert collect(submit(engine, prompt, cache_prompt=False, **fields))[0] == alone
        assert engine.status().totals.accepted_tokens

    with open_engine(path, context=448, parallel=2) as engine:
        older, reply = together(engine, lambda: [submit(engine, p, **fields) for p in (random_prompt(1, 180), prompt)])
        assert collect(reply)[0] == alone and len(collect(older)[0]) == 80
        assert engine.status().preemptions
