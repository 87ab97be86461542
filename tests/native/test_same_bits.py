"""On one instruction set, logits do not depend on how the work was scheduled."""

import functools
import itertools

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Q
from gguf import GGUFReader

from pyllama.modelfile import open_model
from pyllama.models import describe
from tests.support.engine import States, logits_of, make_decoder
from tests.support.records import F16_MEAN, QUANTIZED_MEAN
from tests.support.reference import reference_logits
from tests.support.tiny_models import CASES, VOCABULARY, write_model

# Past two chunks of keys, so that attention is split and folded.
TOKENS = np.random.default_rng(0).integers(0, VOCABULARY, 560).tolist()
MODELS = [("step35", Q.Q4_0, "q8_0"), ("afmoe", Q.Q8_0, "f16"), ("llama", Q.F16, ("q8_0", "f16"))]
MODELS += [("mimo2", Q.Q4_0, ("f16", "q8_0")), ("minimax-m2", Q.Q8_0, "q8_0"), ("gpt-oss", Q.MXFP4, "f16")]
MODELS += [("minimax-m3", Q.Q8_0, "q8_0")]
MODELS += [("deepseek2", Q.Q8_0, "q8_0"), ("glm-dsa-wide", Q.Q4_0, "f16"), ("deepseek4-wide", Q.Q8_0, "q8_0")]
MODELS += [("qwen35moe", Q.Q8_0, "q8_0"), ("qwen3next-early", Q.Q4_0, "f16")]
each_model = pytest.mark.parametrize(
    "model", [MODELS[0], *(pytest.param(model, marks=pytest.mark.heavy) for model in MODELS[1:])], ids=lambda m: m[0]
)


@pytest.fixture(scope="module")
def run(tiny_file):
    @functools.cache
    def logits(model, isa, length=None, **options):
        name, kind, kv = model
        return logits_of(tiny_file(name, kind), TOKENS[:length], isa=isa, kv=kv, **{"threads": 1, **options})

    return logits


@each_model
@pytest.mark.parametrize(("threads", "chunk"), [(1, 1), (3, 2), (2, 7), (5, 37), (2, 300)])
def test_threads_and_chunks(run, isa, model, threads, chunk):
    np.testing.assert_array_equal(run(model, isa, threads=threads, chunk=chunk), run(model, isa))


@each_model
@pytest.mark.parametrize(("nodes", "threads"), [(2, 2), (2, 5), (3, 7), (8, 8), (8, 64)])
def test_nodes(run, tiny_file, isa, model, nodes, threads):
    name, kind, kv = model
    decoder = make_decoder(tiny_file(name, kind), isa=isa, kv=kv, threads=threads, nodes=nodes)
    tables = [np.arange(9, dtype=np.int32)[::-1].copy()] * 2
    cuts = [0, 1, 254, 255, 257, 511, 512, 513, 519, 560]
    states = States()
    logits = [decoder.step([states.entry(TOKENS[a:b], a, b - a, tables)], a % 2) for a, b in itertools.pairwise(cuts)]
    np.testing.assert_array_equal(np.concatenate(logits), run(model, isa))


@pytest.mark.parametrize("kv", ["f16", "q8_0"])
@pytest.mark.parametrize("depth", [5000, pytest.param(35000, marks=pytest.mark.heavy)])
def test_deep_contexts_at_every_level_of_the_fold_tree(tiny_file, isa, kv, depth):
    """Teams of different sizes pass from attending to folding at different levels. The context repeats 7 pages."""

    def logits(threads, nodes, chunk):
        decoder = make_decoder(tiny_file("step35", Q.Q4_0), isa=isa, kv=kv, threads=threads, nodes=nodes, context=36000)
        decoder.step([(TOKENS[:512], 0, 0, [np.arange(8, dtype=np.int32)] * 2)], 0)
        old_pages = np.random.default_rng(0).integers(0, 7, depth // 64)
        tables = [np.array([*old_pages, 7, 8], np.int32)] * 2
        steps = [(TOKENS[at : at + chunk], depth + at, chunk, tables) for at in range(0, 24, chunk)]
        return np.concatenate([decoder.step([step], 0) for step in steps])

    expected = logits(1, 1, 24)
    assert np.isfinite(expected).all()
    for schedule in [(2, 1, 1), (3, 1, 24), (7, 1, 12), (12, 3, 3), (64, 2, 24)]:
        np.testing.assert_array_equal(logits(*schedule), expected, str(schedule))


@each_model
@pytest.mark.parametrize("chunk", [16, 17, 133])
def test_more_workers_than_tiles(run, isa, model, chunk):
    np.testing.assert_array_equal(run(model, isa, 2 * chunk, threads=45, chunk=chunk), run(model, isa)[: 2 * chunk])


@pytest.mark.heavy
def test_a_down_projection_too_large_to_spill_is_shared_by_tokens(tmp_path, isa):
    keys = {"block_count": 1, "leading_dense_block_count": 0, "expert_count": 64, "expert_used_count": 48}
    path = write_model(CASES["afmoe"].but(keys | {"expert_feed_forward_length": 32}), tmp_path / "model.gguf", Q.Q4_0)
    alone, shared = (logits_of(path, TOKENS * 2, isa=isa, threads=threads) for threads in (1, 45))
    np.testing.assert_array_equal(shared, alone)


@each_model
def test_other_sequences_and_fewer_outputs(run, tiny_file, isa, model):
    name, kind, kv = model
    decoder = make_decoder(tiny_file(name, kind), isa=isa, kv=kv, threads=3)
    tables = [[np.arange(9 * i, 9 * i + 9, dtype=np.int32)] * 2 for i in range(3)]
    done, rng = [0, 0, 0], np.random.default_rng(1)
    states = [States(2 * i) for i in range(3)]
    while min(done) < 300:
        counts = {i: int(rng.choice([1, 1, 2, 5, 70])) for i in range(3) if done[i] < 300 and rng.random() < 0.7}
        batch = [
            states[i].entry(TOKENS[done[i] : done[i] + n], done[i], int(rng.integers(min(n, 2) + 1)), tables[i])
            for i, n in counts.items()
        ]
        if batch:
            rows = [row for part, at, outputs, *_ in batch for row in range(at + len(part) - outputs, at + len(part))]
            np.testing.assert_array_equal(decoder.step(batch, 0), run(model, isa)[rows])
        for i, count in counts.items():
            done[i] += count


@pytest.mark.parametrize("chunk", [1, 40])
@pytest.mark.parametrize("name", ["step35-fused", "granitemoe", "gpt-oss"])
def test_file_backed_experts(run, isa, name, chunk):
    model = (name, Q.Q4_0, "f16")
    np.testing.assert_array_equal(
        run(model, isa, 80, threads=3, nodes=2, chunk=chunk, mapped=True), run(model, isa, 80)
    )


@pytest.mark.parametrize(
    "sizes", [(16, 16), (16, 48), *(pytest.param(s, marks=pytest.mark.heavy) for s in [(80, 16), (256, 256)])], ids=str
)
@pytest.mark.parametrize(("kv", "tolerance"), [("f16", F16_MEAN), ("q8_0", QUANTIZED_MEAN / 2)])
def test_long_windows_and_odd_heads_against_numpy(tmp_path, isa, sizes, kv, tolerance):
    keys = {"attention.sliding_window": 300, "attention.key_length": sizes[0], "attention.value_length": sizes[1]}
    keys |= {"block_count": 4, "leading_dense_block_count": 4, "rope.dimension_count": 16, "attention.head_count": 26}
    path = write_model(CASES["afmoe"].but(keys), tmp_path / "model.gguf")
    expected = reference_logits(describe(open_model(path)), TOKENS)
    assert abs(logits_of(path, TOKENS, isa=isa, kv=kv, chunk=200) - expected)[256:].mean() <= tolerance


@pytest.mark.parametrize("kv", ["f16", "q8_0", "bf16", "q5_0"])
@pytest.mark.parametrize("name", ["step35", "glm-dsa", "deepseek4"])
def test_leftovers_in_a_page_are_never_read(run, tiny_file, isa, name, kv):
    decoder = make_decoder(tiny_file(name, Q.Q4_0), isa=isa, kv=kv)
    for pool, size in enumerate(decoder.page_bytes):
        if size:
            decoder.write_page(pool, 0, 0, 64, b"\xff" * size)  # NaN, as halves
    tables = [np.zeros(1, np.int32)] * 2
    logits = [decoder.step([(TOKENS[a:b], a, b - a, tables)], 0) for a, b in [(0, 1), (1, 30), (30, 31)]]
    np.testing.assert_array_equal(np.concatenate(logits), run((name, Q.Q4_0, kv), isa, 31))


@pytest.mark.parametrize("chunk", [1, 3, 20])
@pytest.mark.parametrize("name", ["afmoe", "deepseek4"])
def test_hidden_rows_are_what_the_output_head_reads(tiny_file, isa, name, chunk):
    decoder = make_decoder(tiny_file(name), isa=isa, threads=3)
    batches = [[(TOKENS[at : at + chunk], at, chunk, [np.zeros(1, np.int32)] * 2)] for at in range(0, 60, chunk)]
    hidden = np.concatenate([decoder.step(batch, 0, hidden=True) for batch in batches])
    head = next(tensor.data for tensor in GGUFReader(tiny_file(name)).tensors if tensor.name == "output.weight")
    np.testing.assert_allclose(hidden @ head.T, logits_of(tiny_file(name), TOKENS[:60], isa=isa), atol=1e-4)
