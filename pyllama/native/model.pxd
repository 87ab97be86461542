from libcpp.deque cimport deque
from libcpp.vector cimport vector

from pyllama.native.api cimport *
from pyllama.native.runtime cimport Isa, Pool


cdef class Model:
    cdef pl_model description
    cdef deque[pl_matrix] descriptions  # of `matrices`; a deque never moves them
    cdef vector[pl_layer] layers
    cdef vector[pl_draft_head] draft_heads
    cdef vector[pl_rope] ropes
    cdef dict matrix_indices, rope_indices
    cdef list shares, referenced
    cdef set unmapped
    cdef readonly Isa isa
    cdef readonly Pool pool
    cdef readonly list matrices, vectors, index_tables, memory, node_bytes
    cdef readonly frozenset file_backed
    cdef readonly int vocabulary, window

    cdef const float* add_vector(self, values, int size) except? NULL
    cdef const int32_t* add_indices(self, table, int rows, int columns, int bound) except? NULL
    cdef const pl_matrix* add_matrix(self, matrix, int experts, int rows, int columns) except? NULL
    cdef int add_rope(self, rope, int head_size) except -2
    cdef int add_window(self, int window) except -1
    cdef pl_layer describe_layer(self, layer) except *
    cdef pl_mlp describe_mlp(self, mlp, int experts) except *
    cdef pl_feed_forward describe_feed_forward(self, layer) except *
    cdef pl_matrix* matrix_at(self, int index) except NULL
