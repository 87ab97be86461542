import itertools
import random

import pytest

from pyllama.engine.drafts.cost import DraftCost
from pyllama.engine.drafts.ngrams import Follower
from pyllama.engine.drafts.speculator import MAX_DRAFT


def guessed(tokens, most=3):
    return [token for token, _ in Follower().guess(tokens, most)]


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        ([1], []),
        ([1, 2, 3], []),
        ([1, 2, 3, 4, 5, 1], [2, 3, 4]),
        ([1, 2, 7, 7, 7, 3, 2, 8, 8, 8, 1, 2], [7, 7, 7]),  # the longest match
        ([1, 7, 7, 7, 1, 8, 8, 8, 0, 1], [8, 8, 8]),  # of equal ones, the latest
        ([1, 2, 1], [2, 1, 2]),  # a loop goes on past the end of the text
        ([4, 4], [4, 4, 4]),
    ],
)
def test_guesses(tokens, expected):
    assert guessed(tokens) == expected
    assert guessed(tokens, 0) == guessed(tokens, -1) == []


def test_a_guess_always_continues_an_earlier_occurrence_however_the_text_grows():
    rng, follower, tokens = random.Random(0), Follower(), []
    for _ in range(300):
        tokens += rng.choices(range(4), k=rng.choice([1, 1, 1, 5]))
        guesses = follower.guess(tokens, MAX_DRAFT)
        followers = {after for before, after in itertools.pairwise(tokens) if before == tokens[-1]}
        assert guesses[0][0] in followers if followers else not guesses
        chances = [chance for _, chance in guesses]
        assert chances == sorted(chances, reverse=True) and all(0 <= chance <= 1 for chance in chances)


def drafts_while_writing(prompt, reply):
    follower, cost = Follower(), DraftCost()
    return [cost.choose([follower.guess(prompt + reply[:length], MAX_DRAFT)], 99)[0] for length in range(1, len(reply))]


def test_copying_earns_long_drafts_and_recovers_from_an_edit():
    text = list(range(100))
    drafts = drafts_while_writing(text, [*text[:50], 500, *text[51:]])
    assert drafts[49] == text[50:61] and drafts[50] == [] and drafts[70] == text[71:82]


def test_noise_earns_almost_none():
    noise = random.Random(0).choices(range(30), k=1000)
    assert sum(map(len, drafts_while_writing(noise[:500], noise[500:]))) < 10


def test_the_length_follows_the_measured_cost():
    guesses = [(token, 0.8 ** (token + 1)) for token in range(MAX_DRAFT)]

    def trained(share):
        cost = DraftCost()
        cost.record(4, 0, 100.0)  # nothing to compare it with yet
        for _ in range(50):
            cost.record(0, 0, 0.01)
            cost.record(4, 0, 0.01 * (1 + 4 * share))
        return cost

    cheap, fair, dear = map(trained, (0.01, 0.3, 1.0))
    assert [len(cost.choose([guesses], 99)[0]) for cost in (cheap, fair, dear)] == [MAX_DRAFT, 3, 0]
    for _ in range(200):
        dear.record(0, 0, 0.01)
    assert dear.choose([guesses], 99)[0]  # it tries again, in case the machine was only busy
