"""A recurrent state is only ever read or written whole, and its log reaches the tokens after it."""

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Q

from pyllama.native.decoder import STATE_LOG
from tests.support.engine import logits_of, make_decoder
from tests.support.records import TOKENS

TABLES = [np.arange(2, dtype=np.int32)] * 2
START = (-1, 0)


@pytest.fixture(params=["qwen35moe", "qwen3next-early"])
def path(request, tiny_file):
    return tiny_file(request.param, Q.Q8_0)


def step(decoder, start, tokens, *states):
    return decoder.step([(tokens, start, len(tokens), TABLES, states)], 0)


@pytest.mark.parametrize(("threads", "nodes"), [(1, 1), (7, 2)])
def test_snapshots_in_mid_step_and_every_place_in_their_logs(path, isa, threads, nodes):
    expected = logits_of(path, TOKENS, isa=isa)
    decoder = make_decoder(path, isa=isa, threads=threads, nodes=nodes)
    states = list(enumerate([0, 1, 1, 16, 41, 57]))
    np.testing.assert_array_equal(step(decoder, 0, TOKENS[:64], START, *states), expected[:64])
    for buffer, base in states:
        for start in (base, base + 2, base + STATE_LOG):
            logits = step(decoder, start, TOKENS[start : start + 3], (buffer, base), (9, start + 3))
            np.testing.assert_array_equal(logits, expected[start : start + 3])


def test_wrong_drafts_and_cancelled_steps_leave_no_trace(path, isa):
    expected, rng = logits_of(path, TOKENS, isa=isa), np.random.default_rng(0)
    decoder = make_decoder(path, isa=isa, threads=3)
    state, known = START, 0
    while known < 80:
        right, wrong = (int(count) for count in rng.integers(0, 4, 2))
        tokens = TOKENS[known : known + 1 + right] + [5] * wrong
        # As early as the log allows, which may be before the step's first token.
        written = (1 - max(0, state[0]), max(state[1], known + len(tokens) - STATE_LOG, known + 1 - wrong))
        decoder.cancel.set(True)
        assert step(decoder, known, tokens, state, written) is None
        decoder.cancel.set(False)
        logits = step(decoder, known, tokens, state, written)
        np.testing.assert_array_equal(logits[: 1 + right], expected[known : known + 1 + right])
        state, known = written, known + 1 + right


def test_a_saved_state_suits_any_nodes_and_has_no_later_tokens(path):
    saved = []
    for nodes, later in [(1, TOKENS[32:36]), (3, [7] * 4)]:
        decoder = make_decoder(path, threads=nodes, nodes=nodes)
        step(decoder, 0, TOKENS[:32] + later, START, (0, 30))
        saved.append(decoder.read_state(0, 2))
    assert saved[0] == saved[1]
    decoder.write_state(1, 2, saved[0])
    np.testing.assert_array_equal(step(decoder, 32, TOKENS[32:36], (1, 30)), logits_of(path, TOKENS)[32:36])


@pytest.mark.parametrize(
    ("start", "states"),
    [
        (3, [START, (0, 13)]),  # only position 0 needs no buffer
        (9, [(0, 1), (1, 19)]),
        (0, [START]),
        (0, [START, (0, 2)]),
        (0, [START, (0, 10), (1, 9)]),
        (0, [START, (0, 11)]),
        (0, [START, (16, 10)]),
        (5, [(0, 5), (0, 15)]),
    ],
)
def test_states_that_do_not_fit_are_refused(tiny_file, start, states):
    with pytest.raises((ValueError, IndexError)):
        step(make_decoder(tiny_file("qwen35moe", Q.Q8_0)), start, TOKENS[:10], *states)
