"""Text that a grammar or a reasoning budget dictates is checked in one step."""

import pytest

from pyllama.engine.drafts import speculator
from pyllama.engine.sampling.settings import Sampling
from pyllama.modelfile import open_model
from pyllama.text import Tokenizer
from pyllama.text.grammar.grammar import Grammar, Thinking
from pyllama.text.grammar.hold import Hold
from pyllama.text.grammar.matcher import Matcher, Spelling
from pyllama.text.grammar.tool_calls import calls_in_text
from pyllama.text.reply.syntaxes import HERMES
from pyllama.text.reply.tools import Tool
from tests.engine.test_same_guided_replies import collect, submit
from tests.support.drafts import check_all_guesses
from tests.support.replies import open_engine


@pytest.fixture
def spelling(tiny_file):
    return Spelling(Tokenizer(open_model(tiny_file("llama")).metadata), False)


@pytest.mark.parametrize(
    ("source", "forced"),
    [
        ('root ::= "the rain " [a-z]+', b"the rain "),
        ('root ::= "<a" ("x>" | "y>")', b"<a"),
        ('root ::= "OK" "!"?', b"OK"),
        ('root ::= [a-z]+ "."', b""),
        ('root ::= "Z"{1000}', b"Z" * 11),
    ],
)
def test_what_is_forced(spelling, source, forced):
    matcher = Matcher(Grammar.gbnf(source), spelling)
    before = matcher.mask()
    assert matcher.forced_text(11) == forced
    assert (matcher.mask() == before).all()


def test_a_call_is_forced_only_once_it_has_begun(spelling):
    grammar = calls_in_text(HERMES, [Tool("look_up", "", {"properties": {}})], parallel=True)
    hold = Hold(grammar, grammar.triggers, None, spelling)
    assert hold.forced_text(11) == b""
    for token in spelling.tokens('<tool_call>\n{"name": "l'):
        hold.take(token)
    assert hold.forced_text(11).startswith(b'ook_up"')


@pytest.mark.parametrize(
    "fields",
    [
        {"grammar": Grammar.gbnf('root ::= [ab] "<FUNCTION=" [cd] "></FUNCTION>"')},
        {"thinking": Thinking(inside=True, budget=2, budget_message="I HAVE TO ANSWER NOW.")},
    ],
)
def test_the_reply_is_the_same_in_fewer_steps(tiny_file, monkeypatch, fields):
    check_all_guesses(monkeypatch, 11)
    monkeypatch.setattr(speculator, "Ngrams", speculator.ForcedText)
    runs = []
    for speculate in (False, True):
        with open_engine(tiny_file("llama"), speculate=speculate) as engine:
            runs.append(collect(submit(engine, [5, 6], sampling=Sampling(seed=1), top_logprobs=2, **fields)))
    (plain, _), (drafted, end) = runs
    assert drafted == plain and end.timings.accepted_tokens >= 15
