"""How many drafts are made and checked, on the fake model and a clock that only the steps move."""

from types import SimpleNamespace

import numpy as np
import pytest

from pyllama.engine import executor
from pyllama.engine.drafts import heads, speculator
from tests.support.fake_model import FakeEngine, reply_to

LENGTH = 700


@pytest.fixture
def speed(monkeypatch):
    """Gives the gain over plain steps, and the drafts in a step, for shares of a plain step that things cost."""
    monkeypatch.setattr(speculator, "Ngrams", speculator.ForcedText)  # the fake model's text is too easy to guess

    def measure(*, draft, head, wrong_until=0, replies=1, **settings):
        engine, now = FakeEngine(speculate=True, heads=3, context=4000, page_tokens=64, **settings), [0.0]
        engine.audit = lambda: None
        step = engine.decoder.step

        def timed_step(sequences, team, hidden=False, draft_head=None):
            rows = step(sequences, team, hidden, draft_head)
            if draft_head is None:
                now[0] += 1 + draft * sum(len(tokens) - 1 for tokens, *_ in sequences)
                return rows
            now[0] += head if len(rows) else 0
            return np.roll(rows, 4, axis=-1) if sequences[0][1] < wrong_until else rows

        engine.decoder.step = timed_step
        for module in (executor, heads):
            monkeypatch.setattr(module, "time", SimpleNamespace(perf_counter=lambda: now[0]))
        calls = [engine.submit([reply], LENGTH) for reply in range(replies)]
        engine.finish()
        assert [call.reply for call in calls] == [reply_to(call.prompt, LENGTH) for call in calls]
        totals = engine.loop.status().totals
        return LENGTH / now[0], totals.drafted_tokens / totals.sequence_steps

    return measure


def test_the_count_follows_the_cost(speed):
    """The heads are right four times in five."""
    cheap, fair, dear = (speed(draft=draft, head=0.08) for draft in (0.05, 0.45, 0.95))
    assert cheap[0] > 1.9 and cheap[1] > 2.5
    assert fair[0] > 1.12 and 0.7 < fair[1] < 2
    assert dear[0] > 0.96 and dear[1] < 0.2


@pytest.mark.parametrize("head", [0.08, 0.3])
def test_heads_that_are_always_wrong_cost_little(speed, head):
    gain, drafts = speed(draft=0.45, head=head, wrong_until=LENGTH)
    assert gain > 0.98 and drafts < 0.02


def test_heads_that_become_right_are_used_again(speed):
    assert speed(draft=0.1, head=0.08, wrong_until=200)[0] > 1.25


def test_a_fixed_count_ignores_the_cost(speed):
    assert speed(draft=0.95, head=0.3, wrong_until=LENGTH, draft_min=2, draft_max=2)[1] == pytest.approx(2, abs=0.01)


def test_a_small_batch_drafts_where_it_pays(speed):
    assert speed(draft=0.05, head=0.08, replies=3)[0] > 1.5
    assert speed(draft=0.33, head=0.08, replies=3)[0] > 0.96
    assert speed(draft=0.0, head=0.0, replies=5, parallel=5)[1] == 0
