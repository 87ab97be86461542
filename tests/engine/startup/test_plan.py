"""The plan of memory for Step-3.5-Flash in Q4_K, from its keys and the shapes of its tensors alone."""

import math
import re
from dataclasses import replace
from pathlib import Path

import pytest
from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Q

from pyllama.engine.config import EngineConfig
from pyllama.engine.startup.plan import make_plan
from pyllama.hardware.cgroup import Cgroup
from pyllama.hardware.reservations import ReservationLimit
from pyllama.modelfile import ModelFile, TensorInfo
from pyllama.models import describe
from pyllama.models.cost import token_cost
from pyllama.models.draft_heads import with_draft_heads
from pyllama.native.runtime import Isa
from tests.support.machines import GIB, machine, numactl
from tools.shapes import SLICES

TWO_SOCKETS = machine([128, 128], smt=2, free=384)
HEADS = [96 if layer % 4 else 64 for layer in range(45)]
KEYS = {
    "block_count": 45, "embedding_length": 4096, "context_length": 262144, "feed_forward_length": 11264,
    "attention.head_count": HEADS, "attention.head_count_kv": 8, "attention.key_length": 128,
    "attention.value_length": 128, "attention.layer_norm_rms_epsilon": 1e-5, "attention.sliding_window": 512,
    "attention.sliding_window_pattern": [heads == 96 for heads in HEADS], "expert_count": 288, "expert_used_count": 8,
    "expert_feed_forward_length": 1280, "expert_shared_feed_forward_length": 1280,
}  # fmt: skip


def shapes():
    yield from {"token_embd": (128896, 4096), "output": (128896, 4096), "output_norm": (4096,)}.items()
    for index, heads in enumerate(HEADS):
        layer = {
            "attn_norm": (4096,), "ffn_norm": (4096,), "attn_q_norm": (128,), "attn_k_norm": (128,),
            "attn_q": (heads * 128, 4096), "attn_k": (1024, 4096), "attn_v": (1024, 4096),
            "attn_output": (4096, heads * 128), "attn_gate": (heads, 4096),
        }  # fmt: skip
        mlps = {"": (11264,)} if index < 3 else {"_exps": (288, 1280), "_shexp": (1280,)}
        for suffix, (*experts, hidden) in mlps.items():
            layer |= {f"ffn_{part}{suffix}": (*experts, hidden, 4096) for part in ("gate", "up")}
            layer[f"ffn_down{suffix}"] = (*experts, 4096, hidden)
        if index >= 3:
            layer |= {"ffn_gate_inp": (288, 4096), "exp_probs_b": (288,)}
        yield from ((f"blk.{index}.{name}", shape) for name, shape in layer.items())


@pytest.fixture(scope="module")
def file():
    path, tensors = Path("absent.gguf"), {}
    for name, shape in shapes():
        kind = Q.F32 if len(shape) == 1 or name.endswith("gate_inp") else Q.Q4_K
        block, size = GGML_QUANT_SIZES[kind]
        full = f"{name}.bias" if name.endswith("probs_b") else f"{name}.weight"
        tensors[full] = TensorInfo(full, kind, shape, path, 0, math.prod(shape) // block * size)
    metadata = {f"step35.{key}": value for key, value in KEYS.items()}
    metadata |= {"general.architecture": "step35", "tokenizer.ggml.tokens": [""] * 128896}
    return ModelFile(path, (path,), metadata, tensors)


@pytest.fixture(scope="module")
def plan(file):
    spec = describe(file)
    return lambda topology, **settings: make_plan(spec, EngineConfig(**settings), topology, Isa())


def test_the_size_and_the_work_are_those_on_the_model_card(file):
    assert round(file.parameters / 1e9) == 197
    read, operations = token_cost(describe(file))
    active = operations / 2 + 128896 * 4096
    assert round(active / 1e9) == 11
    assert read == pytest.approx(active * 4.5 / 8, rel=0.04)  # the routers are F32


def test_window_layers_get_window_sized_kv(plan, file):
    made = plan(
        numactl(TWO_SOCKETS, cpus=[0], policy="bind", memory=[0]),
        context=65536, cache_type_k="q8_0", cache_type_v="q8_0", batch=4096, ubatch=4096, parallel=1,
        threads=96, threads_batch=128, numa="numactl", mmap=False, check_tensors=True,
    )  # fmt: skip
    [node] = made.memory.nodes
    full_layers = 12 * 65536 * 2 * 1024 * 34 // 32
    assert full_layers < node.kv == made.kv.running_bytes <= 2.1 * GIB
    assert file.size * 0.999 < node.weights < file.size * 1.03
    assert (node.id, made.memory.bound, made.memory.refusal, made.warnings) == (0, True, None, ())


@pytest.mark.parametrize(("cores", "kv_nodes"), [([128, 128], 1), ([16] * 8, 1), ([43, 43, 42, 32, 32, 16], 6)])
def test_weights_go_to_the_nodes_in_proportion_to_their_workers(plan, file, cores, kv_nodes):
    made = plan(machine(cores, free=96))
    shares = [node.weights / file.size for node in made.memory.nodes]
    assert shares == pytest.approx([count / sum(cores) for count in cores], abs=0.015)
    assert (made.kv.context, made.kv.nodes, made.kv.cache_bytes) == (262144, kv_nodes, 8 * GIB)
    assert made.memory.bound and not made.model.file_backed


def test_the_context_is_the_largest_that_fits(plan):
    small = machine([64, 64], free=57)
    made = plan(small, cache_ram=0, mmap=False)
    assert 4096 < made.kv.context < 262144 and made.memory.bound
    assert not plan(small, context=made.kv.context + 256, mmap=False).memory.bound
    default = plan(small)
    assert 0 < default.kv.cache_bytes <= default.memory.spare and default.kv.context < made.kv.context


@pytest.mark.parametrize(
    ("topology", "settings", "words"),
    [
        (machine([28], free=64), {"mmap": False}, r"needs 10\d\.\d+ GiB .* but 63\.\d+ GiB is free; drop --no-mmap"),
        (machine([28], free=64), {"context": 2**30}, "of KV for 1073741824 tokens.*; lower -c, or"),
        (machine([28], free=2), {}, "free; use a smaller quantization"),
        (replace(TWO_SOCKETS, cgroup=Cgroup(None, 64 * GIB, 60 * GIB)), {"mmap": False}, "limit of 64.00 GiB"),
        (numactl(machine([8, 8], free=64), policy="bind", memory=[1]), {"mmap": False}, "on node 1; .* more nodes"),
    ],
)
def test_what_cannot_fit_is_refused_with_both_figures_and_a_remedy(plan, topology, settings, words):
    assert re.search(words, plan(topology, **settings).memory.refusal)


def test_experts_stay_in_their_files_when_they_do_not_fit_or_on_request(plan):
    forced, asked = plan(machine([28], free=64)), plan(TWO_SOCKETS, mmap=True)
    for made in (forced, asked):
        assert made.memory.file_backed_bytes >= 42 * 288 * 3 * 1280 * 4096 * 4.5 / 8
        assert sum(made.model.node_bytes) < 5 * GIB and not made.memory.refusal
    assert (forced.memory.experts_fit, asked.memory.experts_fit, asked.warnings) == (False, True, ())
    [warning] = forced.warnings
    assert "stay in their files" in warning


@pytest.mark.parametrize(
    ("topology", "node"), [(machine([8, 8], free=[200, 30]), 1), (machine([8, 0], free=[64, 256]), 0)]
)
def test_a_full_node_spills_over(plan, topology, node):
    made = plan(topology)
    [warning] = made.warnings
    assert warning.startswith(f"node {node} needs") and not made.memory.bound and not made.model.file_backed


@pytest.mark.parametrize(
    ("cpus", "policy", "memory", "bound"),
    [
        ([0, 1], "interleave", [0, 1], True),
        ([0], "interleave", [0, 1], False),
        ([0], "preferred", [1], False),
        ([1], "preferred", [1], True),
    ],
)
def test_a_policy_over_other_nodes_than_the_workers_is_left_to_the_kernel(plan, cpus, policy, memory, bound):
    made = plan(numactl(TWO_SOCKETS, cpus=cpus, policy=policy, memory=memory), context=4096)
    assert (made.memory.bound, made.warnings) == (bound, ())


@pytest.mark.parametrize(("cache_ram", "warned"), [(None, False), (-1, False), (1024, False), (99999, True)])
def test_the_cache_stays_within_the_cgroups_limit(plan, cache_ram, warned):
    limited = replace(TWO_SOCKETS, cgroup=Cgroup(None, 112 * GIB, 112 * GIB))
    made = plan(limited, context=8192, cache_ram=cache_ram)
    assert GIB <= made.kv.cache_bytes < 112 * GIB - made.memory.needed
    assert (bool(made.warnings), made.memory.files_fit) == (warned, False)


def test_each_node_has_room_for_its_share_of_the_context_and_the_cache(plan):
    made = plan(machine([64, 64], free=[300, 58]), cache_ram=-1)
    share = made.kv.cache_bytes // 2
    assert made.memory.bound and share > 0 and all(node.needed + share <= node.free for node in made.memory.nodes)


@pytest.mark.parametrize("cache_ram", [None, -1, 8192])
def test_all_that_is_mapped_fits_under_a_limit(plan, cache_ram):
    limit = ReservationLimit("ulimit -v", 115 * GIB, counts_files=True)
    made = plan(replace(TWO_SOCKETS, reservation_limits=(limit,)), cache_ram=cache_ram)
    kv = sum(pages * size for pages, size in zip(made.kv.capacity, made.kv.unit_bytes, strict=True))
    rest = sum(node.weights + node.scratch for node in made.memory.nodes) + 256 * limit.thread_stack
    assert made.kv.cache_bytes > GIB / 2 and kv + rest < limit.free - GIB / 2


def test_experts_in_their_files_escape_only_a_limit_on_private_memory(plan):
    private, everything = (
        plan(replace(TWO_SOCKETS, reservation_limits=(ReservationLimit(name, 32 * GIB, counts_files),))).memory
        for name, counts_files in (("ulimit -d", False), ("ulimit -v", True))
    )
    assert private.file_backed_bytes and not private.refusal
    assert "under `ulimit -v`; raise that limit" in everything.refusal


def test_draft_heads_give_way_before_experts_stay_in_their_files():
    file = SLICES["step35-whole-mtp"](experts=288).headers()
    spec = with_draft_heads(describe(file), file)

    def plan_with(free):
        return make_plan(spec, EngineConfig(context=4096), machine([64], free=free), Isa())

    roomy = plan_with(200)
    tight = plan_with(round(roomy.memory.needed / GIB / 0.99) - 1)
    assert len(roomy.spec.draft_heads) == 3 and not roomy.warnings
    assert not (tight.spec.draft_heads or tight.memory.file_backed_bytes) and "MTP heads" in tight.warnings[0]
    assert len(plan_with(50).spec.draft_heads) == 3  # the experts stay in their files in any case
