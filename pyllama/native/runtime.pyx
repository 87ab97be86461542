"""Instruction sets, the worker pool and node-bound memory.

Native objects end with their last reference and have no close(), so none can be used after it is gone.
"""

cimport cython
from libc.errno cimport errno
from libcpp.vector cimport vector
from posix.unistd cimport getpid

import os

import numpy as np

from pyllama.errors import ConfigError, EngineError

MAX_NODES = PL_MAX_NODES
PAGE_TOKENS = PL_PAGE_TOKENS
CHUNK_TOKENS = PL_CHUNK_TOKENS


def supported_isas():
    names = []
    while pl_isa_at(len(names)):
        names.append(pl_isa_at(len(names)).name.decode())
    return names


cdef class Isa:
    def __cinit__(self, name=None):
        names = supported_isas()
        if not names:
            raise ConfigError("this build has no kernels for this CPU; build again without PYLLAMA_KERNELS")
        name = name or os.environ.get("PYLLAMA_ISA", "").strip().lower() or names[0]
        if name not in names:
            raise ConfigError(f"this CPU has no {name!r} kernels; set PYLLAMA_ISA to one of {', '.join(names)}")
        self.table = pl_isa_at(names.index(name))

    @property
    def name(self):
        return self.table.name.decode()

    @property
    def lanes(self):
        return self.table.lanes

    def panel_bytes(self, int kind, int columns):
        return self.table.panel_bytes(kind, columns) if 0 < columns <= 1 << 20 else 0

    def multiply(self, int kind, const uint8_t[:, ::1] weights, const float[:, ::1] inputs):
        cdef pl_matrix matrix
        matrix.type, matrix.rows, matrix.columns = kind, weights.shape[0], inputs.shape[1]
        matrix.mapped, matrix.file_stride = &weights[0, 0], 0
        if weights.size != self.file_bytes(kind, matrix.rows, matrix.columns):
            raise ValueError("the weights do not match their type and the inputs")
        products = np.empty((inputs.shape[0], matrix.rows), np.float32)
        floats = np.empty((matrix.rows, matrix.columns), np.float32)
        cdef float[:, ::1] out = products, dequantized = floats
        self.table.multiply(&matrix, &inputs[0, 0], inputs.shape[0], &out[0, 0], &dequantized[0, 0])
        return products, floats

    def file_bytes(self, int kind, int rows, int columns):
        return self.table.file_bytes(kind, rows, columns) if rows > 0 and self.panel_bytes(kind, columns) else 0


cdef class Pool:
    def __cinit__(self, workers, node_ids, bint spin):
        cdef vector[pl_worker_spec] placed = [pl_worker_spec(cpu, node, l3, teams) for cpu, node, l3, teams in workers]
        cdef vector[int32_t] ids = node_ids
        self.size, self.nodes, self.process = placed.size(), ids.size(), getpid()
        if not 1 <= self.nodes <= PL_MAX_NODES or not (set(node_ids) == {-1} or all(0 <= i < 4096 for i in node_ids)):
            raise ValueError(f"a pool cannot have the nodes {node_ids}")
        if any(not (-1 <= cpu < 1 << 20 and 1 <= teams < 1 << PL_TEAMS) for cpu, _, _, teams in workers):
            raise ValueError("a worker has no valid CPU or team")
        self.homes = tuple([node for _, node, _, _ in workers])
        for team in range(PL_TEAMS):
            self.check_team([index for index in range(self.size) if workers[index][3] >> team & 1])
        with nogil:
            self.handle = pl_pool_create(placed.data(), self.size, ids.data(), self.nodes, spin)
        if not self.handle:
            raise ConfigError(f"cannot start {self.size} threads ({os.strerror(errno)}); ask for fewer")

    def __dealloc__(self):
        if self.handle and not self.inherited():
            pl_pool_destroy(self.handle)

    cdef bint inherited(self) noexcept:
        """A forked child has neither the threads nor the memory."""
        return self.process != getpid()

    cdef int claim(self) except -1:
        """The caller must reset `busy`. The GIL guards it."""
        if self.inherited():
            raise EngineError("a model cannot be used after fork; load it in the child process")
        if self.busy:
            raise RuntimeError("another thread is using the pool")
        self.busy = True

    cdef check_team(self, members):
        if len(set(members)) != len(members) or not set(members) <= set(range(self.size)):
            raise ValueError("a team lists each of its workers once")
        if {self.homes[member] for member in members} != set(range(self.nodes)):
            raise ValueError("each team needs a worker on each node")
        if 0 not in members:
            raise ValueError("worker 0 must be in each team")

    def set_team(self, int team, members):
        cdef vector[int32_t] ids = members
        if not 0 <= team < PL_TEAMS:
            raise ValueError("no such team")
        self.check_team(list(ids))
        self.claim()
        done = pl_pool_set_team(self.handle, team, ids.data(), ids.size())
        self.busy = False
        if not done:
            raise MemoryError

    def pin_caller(self):
        if not self.inherited():
            pl_pool_pin_caller(self.handle)

    @property
    def pin_error(self):
        return pl_pool_pin_error(self.handle)

    @property
    def bind_error(self):
        return pl_pool_bind_error(self.handle)


@cython.no_gc_clear
cdef class Memory:
    def __cinit__(self, Pool pool not None, int node, size_t size):
        if not 0 <= node < pool.nodes or size >> 56:
            raise ValueError("no such node or size")
        self.pool, self.size = pool, size
        self.data = <uint8_t*>pl_allocate(pool.handle, node, size)
        if not self.data:
            raise MemoryError

    def __dealloc__(self):
        if self.data and not self.pool.inherited():
            pl_release(self.data, self.size)

    @property
    def address(self):
        return <size_t>self.data


def probe(Isa isa not None, Pool pool not None, int team, kind, int64_t amount, memory=(), int streams=1):
    cdef pl_probe request
    cdef Memory block
    memory = tuple(memory)
    request.kind = ("fill", "read", "multiply", "barrier").index(kind)
    request.team, request.amount, request.streams = team, amount, streams
    if not (0 <= team < PL_TEAMS and amount > 0 and streams > 0 and len(memory) <= pool.nodes):
        raise ValueError("no such probe")
    for node in range(PL_MAX_NODES):
        block = memory[node] if node < len(memory) else None
        if block is not None and block.size < <size_t>amount:
            raise ValueError("the memory is too small")
        request.memory[node] = <uint8_t*>NULL if block is None else block.data
    pool.claim()
    with nogil:
        rate = isa.table.probe(pool.handle, &request)
    pool.busy = False
    return rate


cdef class Flag:
    def set(self, bint value):
        pl_set_flag(&self.value, value)
