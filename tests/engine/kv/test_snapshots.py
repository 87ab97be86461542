"""What a model with recurrent layers computes and reuses, on the fake model."""

import itertools

import pytest

from tests.engine.kv.test_reuse import cost, message
from tests.support.fake_model import PAGE_BYTES, STATE_BYTES, FakeEngine, reply_to

SYSTEM, QUESTION, OPENING = message(0, 23), message(1, 30), [5, 6]


def hybrid(**shape):
    return FakeEngine(recurrent=True, **{"snapshot_interval": 1000, "context": 1000} | shape)


def chat(engine, *messages, length=1):
    """What a prompt costs, with the points that a template would find in it."""
    ends = [sum(map(len, messages[: count + 1])) for count in range(len(messages))]
    return cost(engine, [*itertools.chain(*messages), *OPENING], length, resume_points=sorted({ends[0], *ends[-2:]}))


def snapshots(engine):
    found, nodes = [], list(engine.cache.roots.values())
    for node in nodes:
        nodes += node.children
        found += [state.position for state in node.snapshots.values()]
    return sorted(found)


@pytest.mark.parametrize("drafts", [{}, {"speculate": True, "heads": 1, "draft_min": 3, "draft_max": 3}])
def test_a_next_turn_computes_only_its_new_text(drafts):
    engine, prompt = hybrid(**drafts), SYSTEM + QUESTION + OPENING
    for turn in range(2, 8):
        prompt += engine.run(prompt, 20 + turn).reply
        known, prompt = len(prompt), prompt + message(turn, 9) + OPENING
        assert engine.run(prompt, 1).cached == known - 1  # a reply's last token was never read


def test_regenerating_editing_and_stripping_compute_from_the_start_of_a_message():
    engine = hybrid()
    chat(engine, SYSTEM, QUESTION, length=40)
    assert chat(engine, SYSTEM, QUESTION, length=40) == len(OPENING)
    answer, follow_up = [5, 4, *message(2, 10)], message(3, 9)  # the reply, without its reasoning
    assert chat(engine, SYSTEM, QUESTION, answer, follow_up) == len(answer + follow_up + OPENING)
    edited = [*follow_up[:4], 7, *follow_up[4:]]
    assert chat(engine, SYSTEM, QUESTION, answer, edited) == len(edited + OPENING)
    assert chat(engine, SYSTEM, message(4, 12)) == 12 + len(OPENING)


@pytest.mark.parametrize("length", range(50, 55))
def test_a_repeated_plain_prompt_costs_one_token(length):
    engine = hybrid(parallel=1)
    assert [cost(engine, [1] * length, 30) for _ in range(3)] == [length, 1, 1]


def test_a_fork_in_mid_text_is_computed_once_more_and_then_kept(no_regular_fallbacks):
    engine, document = hybrid(), [1, 2] * 195
    assert [cost(engine, document + [token] * 10) for token in range(4)] == [400, 400, 10, 10]


def test_an_edit_in_a_long_text_computes_from_the_last_interval():
    engine = hybrid(snapshot_interval=100)
    engine.run([1] * 450, 1)
    assert cost(engine, [1] * 330 + [2] * 10) == 40


def test_prompts_that_arrive_together_compute_their_common_start_once():
    engine = hybrid()
    calls = [engine.submit([1] * 101 + [token] * 10, 1) for token in (2, 3, 4)]
    engine.finish()
    assert [call.reply for call in calls] == [reply_to(call.prompt, 1) for call in calls]
    assert engine.computed == 101 + 3 * 10


def test_regular_snapshots_are_thinned_out_first(no_regular_fallbacks):
    engine = hybrid(snapshot_interval=40, cache_bytes=101 * PAGE_BYTES[0] + 5 * STATE_BYTES)
    engine.run([1] * 390, 10)
    kept = snapshots(engine)
    assert len(kept) == 5 and kept[-2:] == [389, 399] and {160, 320} < set(kept)


def test_a_long_chat_does_not_push_another_out_with_the_snapshots_of_its_old_turns():
    engine, messages = hybrid(cache_bytes=130 * PAGE_BYTES[0] + 9 * STATE_BYTES), [SYSTEM]
    cost(engine, [2] * 40)
    for turn in range(1, 30):
        messages.append([*OPENING, *message(turn, 7)])
        assert chat(engine, *messages) == (9 if turn > 1 else len(SYSTEM) + 9 + len(OPENING))
    assert cost(engine, [2] * 40) == 1


def test_without_room_for_a_snapshot_replies_are_still_right():
    engine = hybrid(cache_bytes=STATE_BYTES - 1)
    assert [cost(engine, [1] * 12, 5) for _ in range(2)] == [12, 12] and not snapshots(engine)
