"""Each quantized type as a whole model's matrices, experts and token embedding."""

import functools
import math

import numpy as np
import pytest

from pyllama.errors import ModelError
from pyllama.modelfile import open_model
from pyllama.modelfile.weight_types import IkType, storage
from pyllama.models import describe
from pyllama.models.loader import load_weights
from tests.support.blocks import TYPES, random_weights
from tests.support.engine import logits_of, make_decoder
from tests.support.reference import reference_logits
from tests.support.tiny_models import CASES, VOCABULARY, write_model

QUANTIZED = [kind for kind in TYPES if storage(kind).block_weights > 1]
ONE_MORE_TOKEN = {"tokenizer.ggml.tokens": "spare", "tokenizer.ggml.token_type": 1}
SIZES = (0.03, 0.2)  # of a block's largest weight
TOKENS = np.random.default_rng(0).integers(0, VOCABULARY, 30).tolist()
# With every expert in use, rounding cannot swap one for another.
CASE = CASES["llama-moe"].but({"block_count": 2, "feed_forward_length": 256, "expert_count": 3, "expert_used_count": 3})


def name_of(kinds):
    return kinds[0].name if len(kinds) == 1 else "mixed"


@functools.cache
def stock_of_blocks(kind):
    """For the types whose moderate blocks are slow to find."""
    return random_weights(kind, 200, storage(kind).block_weights, np.random.default_rng(1), SIZES)


def small_weights(kind, rows, columns, rng):
    if isinstance(kind, IkType):
        return random_weights(kind, rows, columns, rng, SIZES)
    return rng.choice(stock_of_blocks(kind), (rows, columns // storage(kind).block_weights))


def write_in(kinds, path, case=CASE):
    """Each matrix is made of random blocks of the next of these types."""
    rng = np.random.default_rng(1)
    file = open_model(write_model(case, path))
    shapes = {name: tensor.shape for name, tensor in file.tensors.items()}
    metadata = {}
    if any(storage(kind).unit_rows > 1 for kind in kinds):  # one more token makes the vocabulary a multiple of 4
        shapes |= {name: (VOCABULARY + 1, *shape[1:]) for name, shape in shapes.items() if shape[0] == VOCABULARY}
        metadata = {key: [*file.metadata[key], last] for key, last in ONE_MORE_TOKEN.items()}
    matrices = [name for name, shape in shapes.items() if len(shape) > 1 and "gate_inp" not in name]
    stored = {}
    for index, name in enumerate(matrices):
        kind = kinds[index % len(kinds)]
        *rows, columns = shapes[name]
        stored[name] = small_weights(kind, math.prod(rows), columns, rng).reshape(*rows, -1), kind
    return write_model(case, path, stored=stored, metadata=metadata)


@pytest.fixture(scope="module", params=[*([kind] for kind in QUANTIZED), QUANTIZED[::-1]], ids=name_of)
def model(request, tmp_path_factory):
    path = write_in(request.param, tmp_path_factory.mktemp("types") / "model.gguf")
    return path, reference_logits(describe(open_model(path)), TOKENS)


def test_right_logits_and_the_same_bits_on_any_schedule(model, isa):
    path, expected = model
    logits = logits_of(path, TOKENS, isa=isa, threads=1)
    assert abs(logits - expected).mean() < 0.03 * expected.std()
    for options in ({"threads": 3, "nodes": 2, "chunk": 1}, {"threads": 3, "nodes": 3, "chunk": 7, "mapped": True}):
        np.testing.assert_array_equal(logits_of(path, TOKENS, isa=isa, **options), logits)


@pytest.mark.parametrize("first", range(0, len(QUANTIZED), 7))
def test_mixed_types_in_the_heads_own_matrices(tmp_path, isa, first):
    keys = {"attention.head_count": 2, "attention.q_lora_rank": 256, "attention.kv_lora_rank": 256}
    keys |= {"attention.key_length_mla": 256 + 16, "attention.value_length_mla": 128, "leading_dense_block_count": 2}
    case = CASES["mistral4"].but(keys | {"block_count": 2, "feed_forward_length": 256})
    path = write_in(QUANTIZED[first:] + QUANTIZED[:first], tmp_path / "model.gguf", case)
    test_right_logits_and_the_same_bits_on_any_schedule(
        (path, reference_logits(describe(open_model(path)), TOKENS)), isa
    )


def test_rows_that_end_inside_a_superblock(tmp_path, isa):
    """Two of these types have blocks of 32, but heads and inputs like those with blocks of 256."""
    kinds = [IkType.IQ1_S_R4, IkType.Q6_0, IkType.IQ1_M_R4]
    for first in range(len(kinds)):
        path = write_in(kinds[first:] + kinds[:first], tmp_path / "model.gguf", CASE.but({"feed_forward_length": 352}))
        expected = reference_logits(describe(open_model(path)), TOKENS)
        test_right_logits_and_the_same_bits_on_any_schedule((path, expected), isa)


def write_undivided(kind, path, key_size, value_size):
    """A latent model of the older kind, whose attn_kv_b is cut in two when it is loaded."""
    keys = {"attention.kv_lora_rank": 256, "attention.key_length": key_size + 16, "attention.value_length": value_size}
    case = CASES["deepseek2-old"].but(keys)
    tensors = open_model(write_model(case, path)).tensors
    rng = np.random.default_rng(2)
    stored = {name: (small_weights(kind, *tensors[name].shape, rng), kind) for name in tensors if "attn_kv_b" in name}
    assert stored
    return write_model(case, path, stored=stored)


@pytest.mark.parametrize("kind", [IkType.IQ6_K, IkType.IQ4_KS, IkType.IQ5_KS_R4], ids=lambda kind: kind.name)
def test_a_tensor_that_is_cut_and_transposed(tmp_path, kind):
    path = write_undivided(kind, tmp_path / "model.gguf", 32, 32)
    expected = reference_logits(describe(open_model(path)), TOKENS)
    assert abs(logits_of(path, TOKENS) - expected).mean() < 0.03 * expected.std()


def test_interleaved_rows_cannot_be_cut_apart(tmp_path):
    path = write_undivided(IkType.IQ4_K_R4, tmp_path / "model.gguf", 30, 32)
    with pytest.raises(ModelError, match=r"attn_kv_b\.weight has a part of 62 rows, but IQ4_K_R4 stores 4 rows as one"):
        describe(open_model(path))


@pytest.mark.parametrize("kind", QUANTIZED, ids=lambda kind: kind.name)
def test_validation_names_the_tensor_and_the_expert(kind, tmp_path):
    path = write_in([kind], tmp_path / "model.gguf")
    load_weights(make_decoder(path).model, None, check=True)
    tensor, sizes = open_model(path).tensors["blk.1.ffn_up_exps.weight"], storage(kind)
    with path.open("r+b") as file:
        file.seek(tensor.offset + tensor.nbytes - sizes.nbytes((8, tensor.shape[-1])))
        file.write(b"\xff" * (sizes.head_bytes or sizes.block_bytes))
    with pytest.raises(ModelError, match=r"(?=.*blk\.1\.ffn_up_exps\.weight).*expert 2"):
        load_weights(make_decoder(path).model, None, check=True)
