"""MTP heads on the real engine. A wrong head changes no reply, so these tests look at the drafts themselves."""

import functools
import json
import logging

import numpy as np
import pytest

from pyllama.engine.config import EngineConfig
from pyllama.engine.drafts.head_runner import HeadRunner
from pyllama.engine.sampling.settings import Sampling
from pyllama.engine.single_sequence import SingleSequence
from pyllama.engine.startup.loaded_model import LoadedModel
from pyllama.hardware.pretend import as_pretended
from pyllama.hardware.topology import read_topology
from pyllama.modelfile import open_model
from pyllama.models import describe
from pyllama.models.draft_heads import with_draft_heads
from tests.engine.test_same_guided_replies import collect, submit
from tests.support.draft_models import DRAFT_CASES, RECORDED_DRAFTS, write_easy, write_only_heads, write_with_heads
from tests.support.records import F16_MEAN, TOKENS, checksum
from tests.support.reference import reference_drafts
from tests.support.replies import Reply, ask, open_engine, random_prompt, together
from tests.support.tiny_models import F32, Q8_0, write_model

PROMPT, LENGTH = random_prompt("prompt", 100), 60
THREE = {"speculate": True, "draft_min": 3, "draft_max": 3}
each_family = pytest.mark.parametrize("name", DRAFT_CASES)
easy_families = pytest.mark.parametrize(
    "name", ["step35", "qwen35moe", *(pytest.param(name, marks=pytest.mark.heavy) for name in ("glm4moe", "deepseek2"))]
)


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("heads")
    return functools.cache(lambda write, name, kind=F32: write(name, folder / f"{write.__name__}-{name}-{kind}", kind))


class Drafter:
    """The trunk and the heads of one sequence, without a scheduler."""

    def __init__(self, path, heads=None, topology=None, **settings):
        file = open_model(path)
        self.spec = with_draft_heads(describe(file), open_model(heads or path))
        config = EngineConfig(**{"context": 256, "threads": 2, "cache_ram": 0} | settings)
        model = LoadedModel(file, self.spec, config, topology=topology)
        self._sequence = SingleSequence(model)
        self._runner = HeadRunner(model, self._sequence._cache)

    def logits(self, tokens, count):
        """Each call's tokens continue those of the last."""
        self._sequence.compute(tokens[self._sequence.length : -1], 0)
        lease, rows = self._sequence._lease, []
        self._sequence._cache.extend(lease, len(tokens))
        for index in range(count):
            assert self._runner.catch_up(index, lease, tokens, 1, patiently=True)
            rows.append(self._runner.logits(index, [(lease, tokens, [int(row.argmax()) for row in rows])])[0])
        return np.array(rows)


@each_family
def test_logits_against_numpy(written, name, isa, monkeypatch):
    monkeypatch.setenv("PYLLAMA_ISA", isa)
    drafter = Drafter(written(write_with_heads, name))
    gaps = []
    for known in (1, 2, 40, 41, 63, 66):
        logits, expected = drafter.logits(TOKENS[:known], 4), reference_drafts(drafter.spec, TOKENS[:known], 4)
        # A row depends on the argmax of those before it, which rounding may change in a near tie.
        agreed = np.cumprod([True, *(logits.argmax(1) == expected.argmax(1))[:-1]]).astype(bool)
        gaps += abs(logits - expected).mean(1)[agreed].tolist()
    assert len(gaps) >= 20 and np.mean(gaps) <= F16_MEAN


@each_family
def test_drafts_against_llama_cpp(written, name):
    path, record = written(write_with_heads, name), json.loads(RECORDED_DRAFTS.read_text())[name]
    assert checksum(path) == record["checksum"], "run tools/record_drafts.py again"
    drafter, equal = Drafter(path), []
    for length, (chosen, *drafts) in record["after"].items():
        tokens = [*TOKENS[: int(length)], chosen]
        assert reference_drafts(drafter.spec, tokens, 3).argmax(1).tolist() == drafts
        equal.append(drafter.logits(tokens, 3).argmax(1).tolist() == drafts)
    assert len(equal) >= 15 and equal.count(False) <= 1  # the engine has an f16 cache


@pytest.mark.parametrize("name", ["step35", "qwen35moe", "deepseek2"])
def test_the_same_bits_on_any_schedule_and_from_a_file_of_only_heads(written, tiny_file, name, monkeypatch):
    whole = written(write_with_heads, name, Q8_0)
    types = {"cache_type_k": "q8_0", "cache_type_v": "q8_0"}
    expected = Drafter(whole, threads=1, **types).logits(TOKENS, 3)
    apart = Drafter(tiny_file(name, Q8_0), written(write_only_heads, name, Q8_0), ubatch=7, **types)
    for known in (3, 50, 90, 95):
        apart.logits(TOKENS[:known], 2)
    np.testing.assert_array_equal(apart.logits(TOKENS, 3), expected)
    for machine in ("2x5", "3x2"):
        monkeypatch.setenv("PYLLAMA_PRETEND", machine)
        spread = Drafter(whole, topology=as_pretended(read_topology()), threads=None, mmap=True, **types)
        np.testing.assert_array_equal(spread.logits(TOKENS, 3), expected)


@easy_families
@pytest.mark.parametrize("temperature", [0, 0.5])
def test_replies_are_the_same_and_so_are_the_drafts_after_a_hit(written, name, temperature):
    path, prompts = written(write_easy, name, Q8_0), [PROMPT, random_prompt(1, 7), PROMPT]
    with open_engine(path) as engine:
        plain = [ask(engine, prompt, LENGTH, temperature=temperature).tokens for prompt in prompts]
        stop = "".join(token.text for token in plain[0][20:23])
        stopping = {"sampling": Sampling(seed=1, temperature=temperature, ignore_eos=True), "stop": [stop]}
        stopped, _ = collect(submit(engine, PROMPT, **stopping))
    with open_engine(path, **THREE) as engine:
        cold, hit = (ask(engine, PROMPT, LENGTH, temperature=temperature) for _ in range(2))
        assert cold.tokens == hit.tokens == plain[0] and hit.cached == len(PROMPT) - 1
        assert 10 < cold.accepted < cold.drafted
        assert collect(submit(engine, PROMPT, **stopping))[0] == stopped
        # A hit drafts along with its last prompt token already, so only two hits have the same steps.
        again = ask(engine, PROMPT, LENGTH, temperature=temperature)
        assert (again.drafted, again.accepted) == (hit.drafted, hit.accepted)
    with open_engine(path, threads=2, **THREE) as engine:
        crowd = together(engine, lambda: [Reply(engine, p, LENGTH, temperature=temperature) for p in prompts])
        assert [reply.wait().tokens for reply in crowd] == plain and all(reply.accepted for reply in crowd)


@pytest.mark.parametrize("name", ["step35", "qwen35moe"])
@pytest.mark.parametrize(("saving", "restoring"), [(THREE, THREE), ({}, THREE), (THREE, {})])
def test_slot_files_pass_between_servers_with_and_without_heads(written, tmp_path, name, saving, restoring):
    path = written(write_easy, name, Q8_0)
    with open_engine(path, **saving) as engine:
        first = ask(engine, PROMPT, 20)
        engine.slots.save(first.slot, tmp_path, "chat")
        prompt = [*PROMPT, *first.ids, 5, 6]
        expected = ask(engine, prompt, LENGTH)
    assert (tmp_path / "chat").read_bytes()[8] == (2 if saving or name == "qwen35moe" else 1)
    with open_engine(path, **restoring) as engine:
        assert engine.slots.restore(0, tmp_path, "chat").tokens == len(PROMPT) + 19
        reply = ask(engine, prompt, LENGTH)
        assert (reply.cached, reply.tokens) == (len(PROMPT) + 19, expected.tokens)
        assert saving != restoring or (reply.drafted, reply.accepted) == (expected.drafted, expected.accepted)
        assert ask(engine, PROMPT, 1).cached == len(PROMPT) - 1


def test_an_embedding_leaves_the_hidden_states_that_a_later_reply_drafts_from(written):
    path = written(write_easy, "step35", Q8_0)
    counts = []
    for warm_up in (lambda engine: engine.embed(PROMPT, "last").result(), lambda engine: ask(engine, PROMPT, 1)):
        with open_engine(path, **THREE) as engine:
            warm_up(engine)
            reply = ask(engine, [*PROMPT, 5, 6], LENGTH)
            counts.append((reply.cached, reply.drafted, reply.accepted))
    assert counts[0] == counts[1] and counts[0][0] == len(PROMPT)


@pytest.mark.parametrize(
    ("settings", "count"),
    [({}, 3), ({"draft_heads": 1}, 1), ({"draft_max": 2}, 2), ({"draft_heads": 0}, 0), ({"speculate": False}, 0)],
)
def test_only_the_heads_in_use_are_loaded(written, settings, count):
    with open_engine(written(write_with_heads, "step35"), **{"speculate": True} | settings) as engine:
        assert len(engine.spec.draft_heads) == count


def test_heads_stop_below_the_least_probability(written):
    with open_engine(written(write_with_heads, "step35"), draft_p_min=0.9999, **THREE) as engine:
        assert ask(engine, PROMPT, 10).drafted == 0


def test_heads_that_cannot_be_used_get_a_warning_and_the_model_runs(written, tiny_file, tmp_path, caplog):
    broken = write_model(DRAFT_CASES["step35"], tmp_path / "broken", tensors={"blk.6.nextn.hnorm.weight": None})
    for path, draft_model, cause in [
        (tiny_file("step35"), written(write_only_heads, "glm4moe"), "are for glm4moe with a width of 256"),
        (tiny_file("step35"), tiny_file("llama"), "has no MTP heads"),
        (tiny_file("step35"), tmp_path / "absent.gguf", "absent.gguf"),
        (broken, None, "blk.6.nextn.hnorm.weight is missing"),
    ]:
        caplog.clear()
        with caplog.at_level(logging.WARNING), open_engine(path, speculate=True, draft_model=draft_model) as engine:
            assert not engine.spec.draft_heads and len(ask(engine, PROMPT, 2).ids) == 2
        assert cause in caplog.text
