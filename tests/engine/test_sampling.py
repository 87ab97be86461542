import math
from collections import Counter

import numpy as np
import pytest

from pyllama.engine import sampling_stages as stages
from pyllama.engine.sampling import Sampler, Sampling, default_sampling, top_logprobs
from pyllama.errors import EngineError, RequestError

NEUTRAL = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "seed": 1}
LOGITS = np.log([0.1, 0.4, 0.05, 0.3, 0.15]).astype(np.float32)


def draws(logits, count=400, **settings):
    sampler = Sampler(Sampling(**NEUTRAL | settings), len(logits), {1})
    logits = np.array(logits, np.float32)
    logits.flags.writeable = False
    return [sampler.sample(logits, range(position)) for position in range(count)]


@pytest.mark.parametrize(
    ("settings", "survivors"),
    [
        ({}, {0, 1, 2, 3, 4}),
        ({"top_k": 2}, {1, 3}),
        ({"top_k": 10**30}, {0, 1, 2, 3, 4}),
        ({"top_p": 0.69}, {1, 3}),
        ({"top_p": 0.71}, {1, 3, 4}),
        ({"top_p": 0}, {1}),
        ({"min_p": 0.3}, {1, 3, 4}),
        ({"min_p": 1}, {1}),
        ({"top_k": 3, "top_p": 0.8}, {1, 3}),  # renormalized over the three: 0.7 / 0.85 > 0.8
        ({"top_p": 0.8, "min_p": 0.3}, {1, 3, 4}),  # with min-p first, top-p would leave two
        ({"top_p": 0.69, "temperature": 100}, {1, 3}),  # the temperature comes after the cuts
        ({"temperature": 0}, {1}),
        ({"temperature": -1}, {1}),
        ({"temperature": 5e-324}, {1}),
        ({"temperature": 1e308, "logit_bias": {0: -math.inf}}, {1, 2, 3, 4}),
        ({"logit_bias": {2: 3}, "top_k": 1}, {2}),  # the bias comes before them
        ({"logit_bias": {0: 1e308, 1: -(10**400)}}, {0}),
        ({"ignore_eos": True, "logit_bias": {1: 100}}, {0, 2, 3, 4}),
        ({"ignore_eos": True, "temperature": 0}, {3}),
    ],
)
def test_which_tokens_can_be_drawn(settings, survivors):
    assert set(draws(LOGITS, **settings)) == survivors


@pytest.mark.parametrize("settings", [{"top_k": 2}, {"top_p": 0.5}])
def test_ties_go_to_the_lower_id(settings):
    logits = [-math.inf, 1, 1, 1, 1]
    assert set(draws(logits, **settings)) == {1, 2}
    assert set(draws(logits, temperature=0)) == {1}


@pytest.mark.parametrize("temperature", [0.5, 1, 2])
def test_draws_follow_the_probabilities(temperature):
    count = 8000
    seen = Counter(draws(LOGITS, count, temperature=temperature))
    expected = np.exp(LOGITS / temperature) / np.exp(LOGITS / temperature).sum() * count
    assert sum((seen[token] - mean) ** 2 / mean for token, mean in enumerate(expected)) < 18.5  # chi-squared, p = 0.001


def test_a_draw_depends_only_on_the_seed_and_the_position():
    forwards = draws(LOGITS, 50, seed=7)
    sampler = Sampler(Sampling(**NEUTRAL | {"seed": 7}), 5, ())
    assert [sampler.sample(LOGITS, [3] * position) for position in reversed(range(50))] == forwards[::-1]
    assert draws(LOGITS, 50, seed=8) != forwards
    assert draws(LOGITS, 50, seed=0) == draws(LOGITS, 50, seed=0)


@pytest.mark.parametrize("seed", [None, -1, 2**32 - 1])
def test_a_random_seed_is_drawn_once_and_can_be_used_again(seed):
    samplers = [Sampler(Sampling(**NEUTRAL | {"seed": seed}), 5, ()) for _ in range(3)]
    assert len({sampler.seed for sampler in samplers}) > 1
    assert [samplers[0].sample(LOGITS, range(i)) for i in range(50)] == draws(LOGITS, 50, seed=samplers[0].seed)


def shapes(size):
    normal = np.random.default_rng(size).standard_normal(size).astype(np.float32) * 3
    one_column = normal + 50 * (np.arange(size) % 1024 == 5).astype(np.float32)
    mostly_banned = np.where(normal > 8, normal, np.float32(-np.inf))
    mostly_banned[-1] = 0
    return [normal, normal.round(), np.sort(normal), np.zeros_like(normal), one_column, mostly_banned]


@pytest.mark.parametrize("size", [7, 1024, 1025, 4096, 49155])
@pytest.mark.parametrize("count", [1, 2, 40, 512, 513, 3000])
def test_ranking_equals_a_full_sort(size, count):
    for logits in shapes(size):
        assert stages.ranked(logits, count).tolist() == np.argsort(-logits, kind="stable")[:count].tolist()


def by_the_rules(logits, top_k, top_p, min_p):
    order = sorted(range(len(logits)), key=lambda token: -logits[token])[:top_k]
    weights = [math.exp(logits[token] - logits[order[0]]) for token in order]
    kept, mass, total = [], 0, sum(weights)
    for token, weight in zip(order, weights, strict=True):
        if mass < top_p * total and weight >= min_p:
            kept.append(token)
        mass += weight
    return sorted(kept)


@pytest.mark.parametrize(("top_k", "top_p", "min_p"), [(40, 0.95, 0.05), (5000, 0.9, 1e-9), (700, 0.5, 0.01)])
def test_the_cuts_follow_their_rules_on_a_large_vocabulary(top_k, top_p, min_p):
    for logits in shapes(5000):
        candidates = stages.Candidates(np.arange(5000), logits)
        for stage in (stages.top_k(top_k), stages.top_p(top_p), stages.min_p(min_p)):
            candidates = stage(candidates, [])
        assert candidates.ids.tolist() == by_the_rules(logits.tolist(), top_k, top_p, min_p)


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("place", [0, 4999])
@pytest.mark.parametrize("settings", [{}, {"top_k": 40}, {"temperature": 0}, {"logit_bias": {0: -math.inf}}])
def test_non_finite_logits_are_an_error(bad, place, settings):
    logits = shapes(5000)[0]
    logits[place] = bad
    with pytest.raises(EngineError, match="not finite"):
        draws(logits, 1, **settings)
    with pytest.raises(EngineError, match="not finite"):
        top_logprobs(logits, 1, 0)


@pytest.mark.parametrize("settings", [{}, {"top_p": 0.5}, {"temperature": 0}])
def test_a_banned_token_is_never_the_last_resort(settings):
    with pytest.raises(EngineError, match="banned"):
        draws([-math.inf, 0], 1, ignore_eos=True, **settings)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("temperature", ["hot", None, math.nan, math.inf, 10**400, True]),
        ("top_k", [1.5, "1", True]),
        ("top_p", [7, -0.1, math.nan]),
        ("min_p", [1.1, -1, None]),
        ("seed", [1.0, 2**64, "1"]),
        ("ignore_eos", [1, "false"]),
        ("logit_bias", [[(1, 2)], {"1": 2}, {-1: 2}, {1: math.nan}, {1: math.inf}, {1: False}]),
    ],
)
def test_bad_settings_are_named(name, values):
    for value in values:
        with pytest.raises(RequestError, match=name):
            Sampling(**{name: value})


def test_a_bias_is_checked_against_the_vocabulary():
    with pytest.raises(RequestError, match="logit_bias names token 5"):
        draws(LOGITS, logit_bias={5: 1})
    with pytest.raises(RequestError, match="bans every token"):
        draws([0, 0], logit_bias={0: -math.inf}, ignore_eos=True)


def test_the_file_overrides_the_built_in_defaults(caplog):
    assert default_sampling({}) == Sampling(temperature=0.8, top_k=40, top_p=0.95, min_p=0.05)
    recommended = {"top_p": float(np.float32(0.8)), "temp": 0.5, "top_k": 20, "min_p": 3.0}
    metadata = {f"general.sampling.{key}": value for key, value in recommended.items()}
    assert default_sampling(metadata) == Sampling(temperature=0.5, top_k=20, top_p=0.8)
    assert "general.sampling.min_p" in caplog.text


def test_log_probabilities_come_from_the_raw_logits():
    logprob, best = top_logprobs(LOGITS + 100, 2, 2)
    assert logprob == pytest.approx(math.log(0.05), abs=1e-5)
    assert best == [(1, pytest.approx(math.log(0.4), abs=1e-5)), (3, pytest.approx(math.log(0.3), abs=1e-5))]
    assert top_logprobs(LOGITS, 2, 0)[1] == []
    assert [token for token, _ in top_logprobs(LOGITS, 2, 20)[1]] == [1, 3, 4, 0, 2]
