"""Described machines, so that tests can plan for hardware that they do not run on."""

from dataclasses import replace

from pyllama.hardware.topology import Cpu, Node, Topology

GIB = 1 << 30


def machine(cores, *, smt=1, group=8, free=256, interleaved=False, **fields):
    """`cores` and perhaps `free` (GiB) go by node. As in Linux, second threads are numbered after all first ones."""
    free = [free] * len(cores) if isinstance(free, int | float) else free
    places = [(node, core) for node, count in enumerate(cores) for core in range(count)]
    if interleaved:
        places.sort(key=lambda place: place[1])
    number = {place: index for index, place in enumerate(places)}
    cpus = tuple(
        Cpu(thread * len(places) + index, node, number[node, core - core % group], index)
        for thread in range(smt)
        for (node, core), index in number.items()
    )
    ids = range(len(cores))
    nodes = tuple(
        Node(node, int(size * GIB), int(size * GIB), {other: 10 + 5 * abs(other - node) for other in ids})
        for node, size in enumerate(free)
    )
    defaults = {
        "allowed_cpus": frozenset(cpu.id for cpu in cpus),
        "allowed_nodes": frozenset(ids),
        "free": sum(node.free for node in nodes),
    }
    return Topology(nodes=nodes, cpus=cpus, **defaults | fields)


def numactl(topology, *, cpus=None, policy="default", memory=()):
    """The machine under `numactl -N cpus` with a policy over the nodes `memory`."""
    allowed = frozenset(cpu.id for cpu in topology.cpus if cpus is None or cpu.node in cpus)
    return replace(topology, allowed_cpus=allowed, policy=policy, policy_nodes=frozenset(memory))
