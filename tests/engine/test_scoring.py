"""The log-probs of a prompt, on the real engine."""

import queue
import tracemalloc

import numpy as np
import pytest

from pyllama.engine import scoring
from pyllama.engine.request import Done, Failed, Request, Scored, Token
from pyllama.engine.sampling.settings import Sampling
from pyllama.errors import RequestError
from tests.support.draft_models import write_easy
from tests.support.records import F16_MEAN
from tests.support.reference import reference_logits
from tests.support.replies import Reply, ask, open_engine, random_prompt, together
from tests.support.scripted_engine import PATIENCE
from tests.support.tiny_case import WIDTH
from tests.support.tiny_models import VOCABULARY, write_model

PROMPT = random_prompt("prompt", 150)


class Scoring:
    def __init__(self, engine, prompt, length=0, **fields):
        self._events = queue.SimpleQueue()
        usual = {"sampling": Sampling(seed=1, ignore_eos=True), "top_logprobs": 5}
        engine.submit(Request(prompt=prompt, max_tokens=length, score_prompt=True, **usual | fields), self._events.put)

    def wait(self):
        self.steps, self.reply = [], []
        while not isinstance(event := self._events.get(timeout=PATIENCE), Done | Failed):
            assert not (isinstance(event, Scored) and self.reply)
            self.steps += [event.tokens] if isinstance(event, Scored) else []
            self.reply += [event] if isinstance(event, Token) else []
        self.scores, self.end = [token for step in self.steps for token in step], event
        return self


@pytest.fixture(scope="module")
def engine(tiny_file):
    with open_engine(tiny_file("step35")) as engine:
        yield engine


def test_against_numpy(engine):
    first, *scores = Scoring(engine, PROMPT[:60]).wait().scores
    logits = reference_logits(engine.spec, PROMPT[:59]).astype(np.float64)
    expected = logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)
    assert (first.id, first.logprob, [token.id for token in scores]) == (PROMPT[0], None, PROMPT[1:60])
    assert abs([token.logprob for token in scores] - expected[range(59), PROMPT[1:60]]).mean() <= F16_MEAN
    likeliest = [[logprob for _, logprob in token.top_logprobs] for token in scores]
    assert abs(likeliest + np.sort(-expected)[:, :5]).mean() <= F16_MEAN


@pytest.mark.parametrize("length", [1, 2, 150])
def test_a_reply_is_unchanged_and_scores_as_it_was_written(engine, length):
    plain = ask(engine, PROMPT[:length], 9)  # which also leaves it all in the cache
    assert Scoring(engine, PROMPT[:length], 9).wait().reply == plain.tokens
    scores = Scoring(engine, PROMPT[:length] + plain.ids).wait().scores
    assert scores[length:] == [Token(token.id, "", token.logprob, token.top_logprobs) for token in plain.tokens]


def test_bits_do_not_depend_on_chunks_neighbours_or_preemption(engine, tiny_file):
    expected, neighbour = Scoring(engine, PROMPT, 40).wait(), random_prompt("neighbour", 60)
    with open_engine(tiny_file("step35"), ubatch=2, context=256, parallel=2, speculate=True) as small:
        reply, scored = together(small, lambda: (Reply(small, neighbour, 120), Scoring(small, PROMPT, 40)))
        assert (scored.wait().scores, scored.reply) == (expected.scores, expected.reply)
        assert reply.wait().tokens == ask(engine, neighbour, 120).tokens
        assert small.status().preemptions


@pytest.mark.parametrize(("name", "kv"), [("qwen35moe", "q4_0"), ("step35", "q5_0")])
def test_recurrent_layers_and_draft_heads_change_no_score(tmp_path, name, kv):
    path, types = write_easy(name, tmp_path / "model.gguf"), {"cache_type_k": kv, "cache_type_v": kv}
    with open_engine(path, **types) as plain:
        reply = ask(plain, PROMPT, 40, temperature=0)
        expected = Scoring(plain, PROMPT + reply.ids).wait().scores
    assert [token.logprob for token in expected[150:]] == [token.logprob for token in reply.tokens]

    drafting = {"speculate": True, "draft_min": 3, "draft_max": 3}
    with open_engine(path, ubatch=8, context=256, parallel=2, **drafting, **types) as small:
        greedy = Sampling(temperature=0, ignore_eos=True)
        neighbour, scored = together(  # the neighbour's third page preempts the other, before its prompt is scored
            small, lambda: (Reply(small, PROMPT[:127], 12), Scoring(small, PROMPT, 40, sampling=greedy))
        )
        assert (scored.wait().scores, scored.reply) == (expected[:150], reply.tokens)
        assert scored.end.timings.accepted_tokens and neighbour.wait().drafted and small.status().preemptions


def test_the_logits_of_a_step_are_bounded_whatever_the_prompts(tiny_file, monkeypatch):
    monkeypatch.setattr(scoring, "MAX_LOGITS_BYTES", 20 * 4 * VOCABULARY)
    prompt = random_prompt("long", 1000)
    with open_engine(tiny_file("llama"), context=4096, ubatch=2048) as engine:
        Scoring(engine, PROMPT).wait()  # what is allocated only once
        tracemalloc.start()
        try:
            both = [
                each.wait()
                for each in together(engine, lambda: [Scoring(engine, prompt, top_logprobs=0) for _ in "ab"])
            ]
            kept, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert all(len(each.scores) == 1000 and max(map(len, each.steps[1:])) == 10 for each in both)
    assert peak - kept < len(prompt) * 4 * VOCABULARY / 4


def test_the_prompt_and_the_reply_share_the_limit_on_log_probs(engine):
    assert len(Scoring(engine, PROMPT, 20, max_logprobs=6 * 153).wait().reply) == 3
    for refuse in (engine.check, lambda request: engine.submit(request, print)):
        with pytest.raises(RequestError, match="150 tokens, and at most 149 can be scored"):
            refuse(Request(prompt=PROMPT, score_prompt=True, top_logprobs=5, max_logprobs=6 * 150))


def test_a_faulty_model_fails_the_request(tmp_path):
    path = write_model(
        "llama", tmp_path / "m.gguf", tensors={"output.weight": np.full((VOCABULARY, WIDTH), np.nan, "f4")}
    )
    with open_engine(path) as engine:
        assert "not finite" in str(Scoring(engine, PROMPT).wait().end.error)
