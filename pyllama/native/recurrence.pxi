# Part of model.pyx.

cdef pl_recurrence describe_recurrence(Model model, layer) except *:
    cdef pl_recurrence r
    cdef int width = model.description.width
    r.key_heads, r.value_heads, r.head_size, r.tiled = layer.key_heads, layer.value_heads, layer.head_size, layer.tiled
    require(0 < r.key_heads <= r.value_heads <= 4096 and r.value_heads % r.key_heads == 0, "head count")
    require(r.head_size in (16, 32, 64, 128, 256), "state size")  # so that no head lies in two superblocks
    require(not r.tiled or (layer.gate is not None and layer.alpha is not None), "order of heads")
    cdef int values = r.value_heads * r.head_size
    cdef int channels = 2 * r.key_heads * r.head_size + values
    r.gate, r.alpha = model.add_matrix(layer.gate, 1, values, width), model.add_matrix(layer.alpha, 1, r.value_heads, width)
    r.qkv = model.add_matrix(layer.qkv, 1, channels if r.gate else channels + values, width)
    r.beta = model.add_matrix(layer.beta, 1, r.value_heads if r.alpha else 2 * r.value_heads, width)
    r.output = model.add_matrix(layer.output, 1, width, values)
    r.conv, r.conv_size = model.add_vector(layer.conv, channels), layer.conv.experts
    r.conv_stride = layer.conv.size + VECTOR_PADDING
    require(0 < r.conv_size <= PL_MAX_CONV_SIZE, "convolution")
    r.decay, r.decay_bias = model.add_vector(layer.decay, r.value_heads), model.add_vector(layer.decay_bias, r.value_heads)
    r.norm = model.add_vector(layer.head_norm, r.head_size)
    require(r.qkv and r.beta and r.output and r.decay and r.decay_bias and r.norm, "recurrent layer")
    return r
