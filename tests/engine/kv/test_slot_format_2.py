"""Slot files with snapshots of recurrent state, and with hidden states for draft heads."""

import random
from pathlib import Path

import pytest

from pyllama.errors import RequestError
from tests.support.draft_models import DRAFT_CASES
from tests.support.replies import ask, open_engine, random_prompt
from tests.support.tiny_case import head_keys
from tests.support.tiny_models import write_model

# Never to be written again: users have files like it. It has snapshots before and after its last token.
FORMAT_2 = Path(__file__).parents[2] / "fixtures/slots/format-2.slot"
SMALL = {"block_count": 3, "full_attention_interval": 2, "ssm.state_size": 16, "ssm.inner_size": 96}
MODEL = DRAFT_CASES["qwen35"].but(head_keys(4, 1, 64) | SMALL)
SETTINGS = {"speculate": True, "draft_min": 2, "draft_max": 2, "parallel": 1}
TOKENS = random_prompt("prompt", 20)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_model(MODEL, tmp_path_factory.mktemp("format-2") / "model.gguf")


def test_a_stored_file_opens_whole(path):
    prompts = [TOKENS, [*TOKENS, 5, 6]]
    with open_engine(path, cache_ram=0, **SETTINGS) as engine:
        expected = [ask(engine, prompt, 1).tokens[0] for prompt in prompts]
    with open_engine(path, **SETTINGS) as engine:
        assert engine.slots.restore(0, FORMAT_2.parent, FORMAT_2.name).tokens == len(TOKENS)
        replies = [ask(engine, prompt, 1) for prompt in prompts]
    assert [reply.cached for reply in replies] == [len(TOKENS) - 1, len(TOKENS)]
    for reply, token in zip(replies, expected, strict=True):  # it may come from another instruction set
        assert list(reply.tokens[0].top_logprobs.logprobs) == pytest.approx(token.top_logprobs.logprobs, abs=0.01)


def test_a_damaged_or_cut_file_changes_nothing(path, tmp_path):
    rng, sound = random.Random(0), FORMAT_2.read_bytes()
    with open_engine(path, **SETTINGS) as engine:
        for place in rng.sample(range(len(sound)), 30):
            for data in (sound[:place], sound[:place] + bytes([sound[place] ^ 1]) + sound[place + 1 :]):
                (tmp_path / "chat").write_bytes(data)
                with pytest.raises(RequestError):
                    engine.slots.restore(0, tmp_path, "chat")
        assert engine.status().cache_bytes == 0
