# Part of model.pyx.

cdef int describe_draft_heads(Model model, spec) except -1:
    """Their layers follow the trunk's."""
    cdef pl_draft_head h
    cdef int width = model.description.width
    for head in spec.draft_heads:
        attention = head.layer.attention
        require(width % 32 == 0 and spec.streams is None and spec.residual_scale == 1, "trunk for draft heads")
        require(attention.kind in ("ordinary", "latent") and attention.indexer is None, "draft head's attention")
        require(attention.kind == "ordinary" or not attention.chosen, "draft head's attention")
        require(attention.window == spec.draft_heads[0].layer.attention.window, "draft head's window")
        model.layers.push_back(model.describe_layer(head.layer))
        h.embedding = model.add_matrix(head.embedding, 1, model.vocabulary, width)
        h.join = model.add_matrix(head.join, 1, width, 2 * width)
        h.output = model.add_matrix(head.output, 1, model.vocabulary, width)
        h.token_norm, h.hidden_norm = model.add_vector(head.token_norm, width), model.add_vector(head.hidden_norm, width)
        h.output_norm = model.add_vector(head.output_norm, width)
        require(h.embedding and h.join and h.output and h.token_norm and h.hidden_norm and h.output_norm, "draft head")
        model.draft_heads.push_back(h)
    model.description.draft_heads = model.draft_heads.data()
    model.description.hidden_after_norm = spec.hidden_after_norm
