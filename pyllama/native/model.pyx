"""A model spec as the native step reads it, and the memory of its weights.

Every shape is checked against the others here, whatever the file's reader has checked already.
"""

cimport cython
from libc.string cimport memset

import os
from itertools import accumulate

import numpy as np

from pyllama.native.runtime cimport Memory

cdef int MAX_SIZE = 1 << 22  # rows or columns
cdef int MAX_EXPERTS = 4096
cdef int VECTOR_PADDING = 32  # zeros after a vector, for kernels that read whole registers


cdef int require(bint condition, str what) except -1:
    if not condition:
        raise ValueError(f"the model's {what} is inconsistent")


include "compressed_attention.pxi"
include "draft_heads.pxi"
include "latent_attention.pxi"
include "ordinary_attention.pxi"
include "recurrence.pxi"
include "streams.pxi"


@cython.no_gc_clear
cdef class Model:
    def __cinit__(self, spec, Isa isa not None, shares, bint file_backed=False, int panel_rows=0):
        self.isa, self.shares = isa, list(shares)
        require(1 <= len(self.shares) <= PL_MAX_NODES and min(self.shares) > 0, "split among nodes")
        self.matrices, self.vectors, self.index_tables, self.memory, self.referenced = [], [], [], [], []
        self.matrix_indices, self.rope_indices = {}, {}
        self.vocabulary = spec.vocabulary
        cdef pl_model* model = &self.description
        model.width, model.nodes, model.epsilon = spec.width, len(self.shares), spec.epsilon
        model.embedding_scale, model.residual_scale = spec.embedding_scale, spec.residual_scale
        model.panel_rows = panel_rows or isa.lanes
        require(0 < model.panel_rows <= 64, "panel height")
        model.logit_scale = 1 / spec.logit_divisor
        model.embedding = self.add_matrix(spec.embedding, 1, self.vocabulary, model.width)
        describe_streams(self, spec)
        for layer in spec.layers:
            self.layers.push_back(self.describe_layer(layer))
        model.output_norm = self.add_vector(spec.output_norm, model.width)
        model.output = self.add_matrix(spec.output, 1, self.vocabulary, model.width)
        require(model.embedding and model.output and model.output_norm and self.layers.size(), "list of parts")
        model.trunk_layers = self.layers.size()
        describe_draft_heads(self, spec)
        require(not (self.window and any([layer.attention.kind == "recurrent" for layer in spec.layers])), "window")
        model.layers, model.layer_count = self.layers.data(), self.layers.size()
        model.ropes, model.rope_count = self.ropes.data(), self.ropes.size()

        layers = [*spec.layers, *[head.layer for head in spec.draft_heads]]
        routed = [layer.feed_forward.routed for layer in layers if file_backed and layer.feed_forward.routed]
        self.file_backed = frozenset([self.matrix_indices[m] for mlp in routed for m in (mlp.gate, mlp.up, mlp.down)])
        require(self.file_backed.isdisjoint([self.matrix_indices[spec.embedding]]), "embedding")
        self.unmapped = set(self.file_backed)
        self.node_bytes = [
            sum([self.part_bytes(index, node) for index in range(len(self.matrices))]) for node in range(model.nodes)
        ]

    cdef const float* add_vector(self, values, int size) except? NULL:
        if values is None:
            return NULL
        require(0 < size <= values.size <= MAX_SIZE, "vector size")
        padded = np.zeros((values.experts, values.size + VECTOR_PADDING), np.float32)
        self.vectors.append((values, padded[:, : values.size]))
        self.referenced.append(padded)
        cdef float[:, ::1] view = padded
        return &view[0, 0]

    cdef const int32_t* add_indices(self, table, int rows, int columns, int bound) except? NULL:
        if table is None:
            return NULL
        require(table.tensor.shape == (rows, columns) and 0 < table.bound <= bound, table.tensor.name)
        values = np.zeros((rows, columns), np.int32)
        self.index_tables.append((table, values))
        self.referenced.append(values)
        cdef int32_t[:, ::1] view = values
        return &view[0, 0]

    cdef const pl_matrix* add_matrix(self, matrix, int experts, int rows, int columns) except? NULL:
        if matrix is None:
            return NULL
        require((matrix.experts, matrix.rows, matrix.columns) == (experts, rows, columns), matrix.tensor.name)
        if matrix in self.matrix_indices:
            return self.matrix_at(self.matrix_indices[matrix])
        panels = -(-rows // self.description.panel_rows)
        require(0 < rows <= MAX_SIZE and 0 < experts <= MAX_EXPERTS and panels * experts < 2**31, matrix.tensor.name)
        require(self.isa.file_bytes(matrix.tensor.type, rows, columns) > 0, matrix.tensor.name)
        cdef pl_matrix described
        memset(&described, 0, sizeof(described))
        described.type, described.experts = matrix.tensor.type, experts
        described.rows, described.columns = rows, columns
        if matrix.bias is not None:
            require(matrix.bias.experts == experts, matrix.bias.tensor.name)
            described.bias = self.add_vector(matrix.bias, rows)
            described.bias_stride = matrix.bias.size + VECTOR_PADDING
        described.file_stride = matrix.tensor.nbytes // experts
        total = sum(self.shares)
        for node, reached in enumerate(accumulate(self.shares)):
            described.first_panel[node + 1] = (2 * panels * reached + total) // (2 * total)
        self.descriptions.push_back(described)
        self.matrix_indices[matrix] = len(self.matrices)
        self.matrices.append(matrix)
        return &self.descriptions.back()

    cdef int add_rope(self, rope, int head_size) except -2:
        if rope is None:
            return -1
        cdef int pairs = len(rope.frequencies)
        cdef double[::1] frequencies = np.array(rope.frequencies, np.float64)
        require(0 < 2 * pairs <= head_size, "RoPE")
        if rope not in self.rope_indices:
            self.rope_indices[rope] = self.ropes.size()
            self.referenced.append(frequencies)
            self.ropes.push_back(
                pl_rope(pairs, rope.adjacent, rope.magnitude, &frequencies[0], self.add_vector(rope.factors, pairs))
            )
        return self.rope_indices[rope]

    cdef int add_window(self, int window) except -1:
        require(window == 0 or (window > 0 and self.window in (0, window)), "window")
        self.window = max(self.window, window)
        return window

    cdef pl_layer describe_layer(self, layer) except *:
        cdef pl_layer described
        memset(&described, 0, sizeof(described))
        attention = layer.attention
        described.attention_norm = self.add_vector(attention.norm, self.description.width)
        described.attention_post_norm = self.add_vector(attention.post_norm, self.description.width)
        require(described.attention_norm != NULL, "attention")
        if attention.kind == "ordinary":
            described.kind = PL_ORDINARY_ATTENTION
            described.attention = describe_ordinary_attention(self, attention)
        elif attention.kind == "latent":
            described.kind = PL_LATENT_ATTENTION
            described.latent = describe_latent_attention(self, attention)
        elif attention.kind == "compressed":
            described.kind = PL_COMPRESSED_ATTENTION
            described.compressed = describe_compressed_attention(self, attention)
        elif attention.kind == "recurrent":
            described.kind = PL_RECURRENCE
            described.recurrence = describe_recurrence(self, attention)
        else:
            require(False, "kind of attention")
        described.feed_forward = self.describe_feed_forward(layer.feed_forward)
        described.attention_connection = describe_connection(self, layer.attention_connection, False)
        described.feed_forward_connection = describe_connection(self, layer.feed_forward_connection, False)
        return described

    cdef pl_mlp describe_mlp(self, mlp, int experts) except *:
        cdef pl_mlp m = pl_mlp(NULL, NULL, NULL, 0, PL_SILU)
        cdef int width = self.description.width
        if mlp is not None:
            m.gate = self.add_matrix(mlp.gate, experts, mlp.gate.rows, width)
            m.up = self.add_matrix(mlp.up, experts, mlp.gate.rows, width)
            m.down = self.add_matrix(mlp.down, experts, width, mlp.gate.rows)
            m.clamp, m.activation = mlp.clamp, mlp.activation
            require(m.up and m.down and m.activation in (PL_SILU, PL_EARLY_CLAMP_SILU, PL_OAI), "MLP")
        return m

    cdef pl_feed_forward describe_feed_forward(self, layer) except *:
        cdef pl_feed_forward f
        cdef int width = self.description.width
        memset(&f, 0, sizeof(f))
        f.norm, f.post_norm = self.add_vector(layer.norm, width), self.add_vector(layer.post_norm, width)
        f.shared = self.describe_mlp(layer.shared, 1)
        router = layer.router
        if router is not None:
            experts = router.weights.rows
            f.router = self.add_matrix(router.weights, 1, experts, width)
            f.selection_bias = self.add_vector(router.selection_bias, experts)
            f.routed = self.describe_mlp(layer.routed, experts)
            f.used, f.gating, f.normalize, f.scale = router.used, router.gating, router.normalize, router.scale
            f.groups, f.groups_used = router.groups, router.groups_used
            require(f.routed.gate != NULL and f.gating in (PL_SOFTMAX, PL_SIGMOID, PL_SQRT_SOFTPLUS), "router")
            require(0 < f.groups_used <= f.groups <= PL_MAX_EXPERT_GROUPS and experts % f.groups == 0, "grouping")
            require(0 < f.used <= experts // f.groups * f.groups_used, "number of experts used")
            f.token_experts = self.add_indices(router.token_experts, self.vocabulary, f.used, experts)
        f.shared_gate = self.add_vector(layer.shared_gate, width)
        require(not f.shared_gate or (f.router and f.shared.gate), "gate of the shared expert")
        require(f.norm and (f.router or f.shared.gate), "feed-forward part")
        return f

    cdef pl_matrix* matrix_at(self, int index) except NULL:
        if not 0 <= index < len(self.matrices):
            raise IndexError(index)
        return &self.descriptions[index]

    def part_bytes(self, int index, int node):
        cdef pl_matrix* m = self.matrix_at(index)
        require(0 <= node < self.description.nodes, "node")
        if index in self.file_backed:
            return 0
        size = self.isa.panel_bytes(m.type, m.columns) * m.experts * (m.first_panel[node + 1] - m.first_panel[node])
        return -(-size // 64) * 64

    def allocate(self, Pool pool not None):
        require(self.pool is None and pool.nodes == self.description.nodes, "pool")
        cdef Memory memory
        cdef size_t used
        for node in range(pool.nodes):
            memory, used = Memory(pool, node, self.node_bytes[node]), 0
            self.memory.append(memory)
            self.referenced.append(memory)
            for index in range(len(self.matrices)):
                self.matrix_at(index).data[node] = memory.data + used
                used += self.part_bytes(index, node)
        self.pool = pool

    def map(self, int index, const uint8_t[::1] file, int64_t offset):
        cdef pl_matrix* m = self.matrix_at(index)
        end = offset + (m.experts - 1) * <object>m.file_stride + self.isa.file_bytes(m.type, m.rows, m.columns)
        require(0 <= offset and 0 <= m.file_stride and end <= file.shape[0], "mapping")
        self.unmapped.remove(index)
        self.referenced.append(file)
        m.mapped = &file[offset]

    def load(self, int index, int file, int64_t offset, bint check):
        require(self.description.panel_rows == self.isa.lanes, "panel height")
        cdef pl_matrix* m = self.matrix_at(index)
        cdef int32_t expert = 0
        require(self.pool is not None and index not in self.unmapped, "memory")
        self.pool.claim()
        with nogil:
            result = self.isa.table.load(self.pool.handle, m, file, offset, check, &expert)
        self.pool.busy = False
        if result == PL_LOAD_SHORT:
            raise EOFError
        if result > 0:
            raise OSError(result, os.strerror(result))
        return expert if result == PL_LOAD_NOT_FINITE else None
