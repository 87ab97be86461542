"""The plan of threads, on described machines."""

import random
from collections import Counter
from dataclasses import replace

import pytest

from pyllama.errors import ConfigError
from pyllama.hardware.advice import advise
from pyllama.hardware.cgroup import Cgroup
from pyllama.hardware.cpu import Processor
from pyllama.hardware.threads import plan_threads
from pyllama.hardware.topology import count_cores
from tests.support.machines import machine, numactl

TWO_SOCKETS = machine([128, 128], smt=2)


def ids(team):
    return {cpu.id for cpu in team}


@pytest.mark.parametrize(
    "cores", [[4], [128, 128], [16] * 8, [43, 43, 42, 20, 7, 1], [320, 320]], ids=lambda cores: f"{len(cores)} nodes"
)
@pytest.mark.parametrize("interleaved", [False, True])
def test_by_default_each_core_has_one_worker_at_its_own_node(cores, interleaved):
    plan = plan_threads(machine(cores, smt=2, interleaved=interleaved))
    assert plan.teams[0] == plan.teams[1] and count_cores(plan.teams[0]) == len(plan.teams[0])
    assert (plan.shares, plan.spin, plan.warnings) == (cores, True, ())
    assert all(cpu.node == home for cpu, home in plan.homes.items())


def test_both_teams_spread_over_nodes_and_l3_groups():
    plan = plan_threads(TWO_SOCKETS, threads=96, threads_batch=128)
    assert [Counter(Counter(cpu.l3 for cpu in team).values()) for team in plan.teams] == [{3: 32}, {4: 32}]
    assert count_cores(plan.homes) == len(plan.homes) == 128


def test_siblings_are_taken_last_and_evenly():
    plan = plan_threads(TWO_SOCKETS, threads=320)
    assert (count_cores(plan.teams[0]), set(Counter(cpu.l3 for cpu in plan.teams[0]).values())) == (256, {10})


def test_numactl_confines_threads_and_weights():
    plan = plan_threads(numactl(TWO_SOCKETS, cpus=[1], policy="bind", memory=[1]), threads=96, threads_batch=128)
    assert (plan.nodes, {cpu.node for cpu in plan.homes}, count_cores(plan.homes)) == ((1,), {1}, 128)


def test_cpus_beside_the_allowed_memory_come_first():
    plan = plan_threads(numactl(TWO_SOCKETS, policy="bind", memory=[1]), threads=128)
    assert (plan.nodes, {cpu.node for cpu in plan.homes}) == ((1,), {1})


def test_isolate_stays_where_the_process_started():
    plan = plan_threads(replace(TWO_SOCKETS, current_cpu=500), isolate=True)
    assert (plan.nodes, ids(plan.homes)) == ((1,), set(range(128, 256)))


def test_nodes_without_memory_read_the_nearest_and_nodes_without_cpus_hold_nothing():
    plan = plan_threads(machine([8, 8, 8, 8, 0], free=[64, 0, 0, 64, 512]))
    assert (plan.nodes, {cpu.node: home for cpu, home in plan.homes.items()}) == ((0, 3), {0: 0, 1: 0, 2: 3, 3: 3})


def test_fewer_threads_than_nodes():
    plan = plan_threads(machine([16] * 8), threads=3, threads_batch=48)
    assert (plan.counts(0), plan.counts(1)) == ([1, 1, 1], [16, 16, 16])
    assert all(cpu.node == home for cpu, home in plan.homes.items())


def test_cpu_masks():
    plan = plan_threads(TWO_SOCKETS, cpus=[*range(124, 132), 9999], cpus_batch=range(120, 136))
    assert (ids(plan.teams[0]), ids(plan.teams[1])) == (set(range(124, 132)), set(range(120, 136)))
    with pytest.raises(ConfigError, match=r"-C or -Cr names no CPU .* choose among 0-127,256-383"):
        plan_threads(numactl(TWO_SOCKETS, cpus=[0]), cpus=[128])


@pytest.mark.parametrize(
    ("quota", "threads", "size", "spin", "warnings"),
    [
        (4, None, 4, True, ()),
        (4, 96, 4, True, ("-t 96 is more than the cgroup's quota of 4 CPUs; using 4",)),
        (2.5, None, 2, True, ()),
        (0.5, None, 1, False, ()),
        (None, 600, 512, True, ("-t 600 is more than the 512 allowed CPUs; using 512",)),
    ],
)
def test_threads_are_clamped(quota, threads, size, spin, warnings):
    plan = plan_threads(replace(TWO_SOCKETS, cgroup=Cgroup(quota)), threads=threads)
    assert (list(map(len, plan.teams)), plan.spin, plan.warnings) == ([size, size], spin, warnings)


def test_in_any_plan_both_teams_start_alike_and_reach_every_node():
    rng = random.Random(0)
    for _ in range(300):
        cores = [rng.randint(1, 3), *(rng.randint(0, 3) for _ in range(rng.randrange(8)))]
        free = rng.sample([1, *(rng.choice([0, 1]) for _ in cores[1:])], len(cores))
        topology = machine(cores, smt=rng.randint(1, 2), group=2, free=free, interleaved=rng.random() < 0.5)
        everyone = sorted(topology.allowed_cpus)
        masks = [rng.choice([None, rng.sample(everyone, rng.randint(1, len(everyone)))]) for _ in range(2)]
        sizes = [rng.choice([None, rng.randint(1, 12)]) for _ in range(2)]
        plan = plan_threads(
            topology,
            threads=sizes[0],
            threads_batch=sizes[1],
            cpus=masks[0],
            cpus_batch=masks[1],
            isolate=rng.random() < 0.2,
        )
        assert ids(plan.teams[0]) <= set(masks[0] or everyone)
        assert ids(plan.teams[1][1:]) <= set(masks[1] or masks[0] or everyone)
        assert all(free[node] for node in plan.nodes)
        assert plan.teams[0][0] == plan.teams[1][0] == next(iter(plan.homes))
        assert min(plan.counts(0) + plan.counts(1)) > 0


@pytest.mark.parametrize(
    ("topology", "threads", "kernels", "words"),
    [
        (TWO_SOCKETS, None, "avx2", None),
        (machine([8], numa_balancing=True), None, "avx2", None),
        (replace(TWO_SOCKETS, numa_balancing=True), None, "avx2", "kernel.numa_balancing=0"),
        (replace(TWO_SOCKETS, huge_pages="never"), None, "avx2", "huge pages are off"),
        (replace(TWO_SOCKETS, cgroup=Cgroup(4)), None, "avx2", "quota is 4 CPUs"),
        (numactl(TWO_SOCKETS, cpus=[0], policy="bind", memory=[1]), None, "avx2", "node 0 read another node's"),
        (numactl(TWO_SOCKETS, cpus=[0], policy="bind", memory=[0]), None, "avx2", "node 1 goes unused"),
        (TWO_SOCKETS, 512, "avx2", "two workers"),
        (TWO_SOCKETS, None, "portable", "unset PYLLAMA_ISA"),
    ],
)
def test_advice(topology, threads, kernels, words):
    advice = list(advise(topology, plan_threads(topology, threads=threads), Processor("", {"AVX2": True}), kernels))
    assert [words in line for line in advice] == [True] * bool(words)
