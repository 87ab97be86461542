"""Each KV type: the bytes that it stores, and what every kind of attention reads from them."""

import functools

import numpy as np
import pytest

from pyllama.modelfile import open_model
from pyllama.models import describe
from pyllama.native.limits import FULL, KV_TYPES
from tests.support import reference
from tests.support.engine import logits_of, make_decoder
from tests.support.kv_types import NARROW, NUMBERS, Q6_0_RECORD, gguf_bytes, q6_0_levels, rounded, stored_numbers
from tests.support.tiny_case import WIDTH, head_keys
from tests.support.tiny_models import CASES, VOCABULARY, write_model

TOKENS = np.random.default_rng(0).integers(0, VOCABULARY, 300).tolist()
TABLES = [np.zeros(1, np.int32)] * 2


def model_that_caches(numbers, path, faulty=None):
    """Its first position's keys and values are its biases."""
    case = CASES["qwen2"].but(head_keys(4, 4, 128) | {"block_count": 1})
    tensors = {f"blk.0.attn_{part}.weight": np.zeros((numbers.size, WIDTH), np.float32) for part in "kv"}
    if faulty:
        tensors[f"blk.0.attn_{faulty}.weight"][7, 0] = np.nan
    return write_model(case, path, tensors=tensors | {f"blk.0.attn_{part}.bias": numbers.ravel() for part in "kv"})


@pytest.fixture(scope="module")
def stored_blocks(tmp_path_factory):
    """The keys' and the values', of NUMBERS."""
    path = model_that_caches(NUMBERS, tmp_path_factory.mktemp("kv") / "model.gguf")

    def read(isa, kind):
        decoder = make_decoder(path, isa=isa, kv=kind, tokens=1)
        decoder.step([([5], 0, 1, TABLES)], 0)
        by_head = np.frombuffer(decoder.read_page(FULL, 0, 0, 1), np.uint8).reshape(4, 2, -1)
        return by_head.swapaxes(0, 1).reshape(2 * NUMBERS.size // 32, -1)

    return read


@pytest.mark.parametrize("kind", [kind for kind in KV_TYPES if kind != "q6_0"])
def test_stored_bytes_are_the_gguf_packages(stored_blocks, isa, kind):
    np.testing.assert_array_equal(stored_blocks(isa, kind), gguf_bytes(kind, stored_numbers(kind)))


def test_stored_levels_of_q6_0_are_ik_llama_cpps(stored_blocks, isa):
    """It then fits the scale to the levels, which moves it a little."""
    with np.load(Q6_0_RECORD) as record:
        stored, read = record["stored"], record["read"]
    their_scales = stored[:, :2].copy().view(np.float16).astype(np.float32)
    scales, levels = q6_0_levels(stored_numbers("q6_0"))
    np.testing.assert_array_equal(their_scales * levels, read)
    np.testing.assert_allclose(scales, their_scales, rtol=0.02)
    blocks = stored_blocks(isa, "q6_0")
    np.testing.assert_array_equal(blocks[:, 2:], stored[:, 2:])
    np.testing.assert_array_equal(blocks[:, :2].copy().view(np.float16), scales)


@pytest.mark.parametrize(("number", "faulty"), [(1e-37, None), (1e9, None), (1, "k"), (1, "v")])
def test_extreme_numbers_give_finite_logits_and_a_fault_shows(tmp_path, isa, number, faulty):
    path = model_that_caches(np.full_like(NUMBERS, number), tmp_path / "model.gguf", faulty)
    for kind in ("bf16", *NARROW):
        assert (np.isnan if faulty else np.isfinite)(logits_of(path, TOKENS[:40], isa=isa, kv=kind)).all(), kind


# One layer each, so that a number which rounds the other way here than in NumPy changes little else.
_DENSE = {"block_count": 1, "leading_dense_block_count": 1}
_KINDS = {
    "ordinary": CASES["llama"].but(head_keys(4, 2, 176) | {"block_count": 1, "attention.value_length": 48}),
    "chosen_blocks": CASES["minimax-m3"].but({"block_count": 1, "leading_dense_block_count": 0}),
    "latent": CASES["deepseek2"].but(_DENSE),
    "compressed": CASES["deepseek4"].but(
        {"block_count": 1, "hash_layer_count": 1, "attention.compress_ratios": [4]}
        | {"swiglu_clamp_exp": None, "swiglu_clamp_shexp": None}
    ),
}


@pytest.fixture(scope="module", params=_KINDS)
def model(request, tmp_path_factory):
    """Its path, and NumPy's logits for a type of keys and one of values."""
    path = write_model(_KINDS[request.param], tmp_path_factory.mktemp("kv") / "model.gguf")

    @functools.cache
    def expected(keys, values):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(
                reference, "as_cached", lambda x, part="rows": rounded(values if part == "values" else keys, x, part)
            )
            return reference.reference_logits(describe(open_model(path)), TOKENS)

    return path, expected


@pytest.mark.parametrize("kv", [("bf16", "bf16"), ("q6_0", "q4_0"), ("q5_0", "q6_0"), ("q4_0", "q5_0")], ids="-".join)
def test_attention_reads_what_numpy_rounds_to_on_any_schedule(model, isa, kv):
    path, expected = model
    logits = logits_of(path, TOKENS, isa=isa, kv=kv, threads=1)
    rounding = np.median(abs(expected(*kv) - expected("f32", "f32")))
    assert np.median(abs(logits - expected(*kv))) < rounding / 3
    for schedule in ({"threads": 2, "chunk": 1}, {"threads": 7, "nodes": 3, "chunk": 37}):
        np.testing.assert_array_equal(logits_of(path, TOKENS, isa=isa, kv=kv, **schedule), logits)


@pytest.mark.parametrize(("kind", "block_bytes"), [("bf16", 64), ("q6_0", 26), ("q5_0", 22), ("q4_0", 18)])
def test_a_page_is_no_larger_than_its_blocks(tiny_file, kind, block_bytes):
    for name in ("step35", "deepseek2"):
        halves, pages = (np.array(make_decoder(tiny_file(name), kv=kv).page_bytes) for kv in ("f16", kind))
        np.testing.assert_array_equal(pages * 64, halves * block_bytes)
