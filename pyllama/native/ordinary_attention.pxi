# Part of model.pyx.

cdef pl_block_indexer describe_block_indexer(Model model, attention) except *:
    cdef pl_block_indexer b = pl_block_indexer(0, 0, 0, 0, NULL, NULL, NULL, NULL)
    cdef int width = model.description.width
    indexer = attention.indexer
    if indexer is None:
        return b
    b.blocks, b.newest, b.block_size, b.head_size = indexer.blocks, indexer.newest, indexer.block_size, indexer.k.rows
    require(0 < b.newest < b.blocks <= 256 and b.block_size in (16, 32, 64, 128, 256), "choice of blocks")
    require(0 < b.head_size <= PL_MAX_HEAD_SIZE and b.head_size % 16 == 0, "indexer's head size")
    require(attention.kv_heads <= PL_MAX_INDEXER_HEADS and b.head_size % attention.kv_heads == 0, "indexer's heads")
    require(model.add_rope(attention.rope, b.head_size) >= 0 and attention.window == 0, "indexer's layer")
    b.q_norm, b.k_norm = model.add_vector(indexer.q_norm, b.head_size), model.add_vector(indexer.k_norm, b.head_size)
    b.q = model.add_matrix(indexer.q, 1, attention.kv_heads * b.head_size, width)
    b.k = model.add_matrix(indexer.k, 1, b.head_size, width)
    require(b.q and b.k and b.q_norm and b.k_norm, "indexer")
    return b


cdef pl_attention describe_ordinary_attention(Model model, attention) except *:
    cdef pl_attention a
    cdef int width = model.description.width
    a.heads, a.kv_heads, a.window = attention.heads, attention.kv_heads, model.add_window(attention.window)
    a.head_size, a.value_size = attention.head_size, attention.value_size
    a.score_scale, a.output_scale = attention.score_scale, attention.output_scale
    require(0 < a.kv_heads <= a.heads <= 4096 and a.heads % a.kv_heads == 0, "head count")
    for size in (a.head_size, a.value_size):
        require(0 < size <= PL_MAX_HEAD_SIZE and size % 16 == 0, "head size")
    a.norms_span_heads = attention.norms_span_heads
    a.q_norm = model.add_vector(attention.q_norm, (a.heads if a.norms_span_heads else 1) * a.head_size)
    a.k_norm = model.add_vector(attention.k_norm, (a.kv_heads if a.norms_span_heads else 1) * a.head_size)
    require(not a.norms_span_heads or (a.q_norm != NULL and a.k_norm != NULL), "norm of queries and keys")
    a.sinks = model.add_vector(attention.sinks, a.heads)
    a.rope = model.add_rope(attention.rope, a.head_size)
    a.gates_in_q = attention.gates_in_q
    require(not a.gates_in_q or (a.value_size == a.head_size and not (attention.gate or a.norms_span_heads)), "gate")
    a.q = model.add_matrix(attention.q, 1, (2 if a.gates_in_q else 1) * a.heads * a.head_size, width)
    per_head = attention.gate is not None and attention.gate.rows == a.heads
    a.gate = model.add_matrix(attention.gate, 1, a.heads if per_head else a.heads * a.value_size, width)
    a.k = model.add_matrix(attention.k, 1, a.kv_heads * a.head_size, width)
    a.v = model.add_matrix(attention.v, 1, a.kv_heads * a.value_size, width)
    a.output = model.add_matrix(attention.output, 1, width, a.heads * a.value_size)
    require(a.q and a.k and a.v and a.output, "attention")
    a.indexer = describe_block_indexer(model, attention)
    return a
