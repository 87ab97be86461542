# csrc/api.h, which documents all of this.
from libc.stdint cimport int32_t, int64_t, uint8_t

cdef extern from "api.h" nogil:
    enum:
        PL_MAX_NODES, PL_MAX_HEAD_SIZE, PL_PAGE_TOKENS, PL_CHUNK_TOKENS, PL_TEAMS, PL_KV_POOLS, PL_PHASES
        PL_LOAD_SHORT, PL_LOAD_NOT_FINITE
        PL_MAX_INDEXER_HEADS, PL_MAX_EXPERT_GROUPS, PL_SILU, PL_EARLY_CLAMP_SILU, PL_OAI, PL_SOFTMAX, PL_SIGMOID, PL_SQRT_SOFTPLUS
        PL_ORDINARY_ATTENTION, PL_LATENT_ATTENTION, PL_MAX_LATENT_SIZE
        PL_COMPRESSED_ATTENTION, PL_MAX_HEAD_GROUPS, PL_MAX_SUMMARY_RATIO, PL_MAX_STREAMS, PL_STREAM_PIECE
        PL_RECURRENCE, PL_MAX_CONV_SIZE, PL_STATE_LOG

    ctypedef struct pl_worker_spec:
        int32_t cpu, node, group, teams

    ctypedef struct pl_pool
    ctypedef struct pl_decoder

    pl_pool* pl_pool_create(const pl_worker_spec*, int, const int32_t*, int, int)
    void pl_pool_destroy(pl_pool*)
    void pl_pool_pin_caller(pl_pool*)
    int pl_pool_set_team(pl_pool*, int, const int32_t*, int)
    int pl_pool_pin_error(const pl_pool*)
    int pl_pool_bind_error(const pl_pool*)
    void* pl_allocate(pl_pool*, int, size_t)
    void pl_release(void*, size_t)

    ctypedef struct pl_matrix:
        int32_t type, experts, rows, columns
        const float* bias
        int32_t bias_stride
        int32_t first_panel[PL_MAX_NODES + 1]
        uint8_t* data[PL_MAX_NODES]
        const uint8_t* mapped
        int64_t file_stride

    ctypedef struct pl_rope:
        int32_t pairs, adjacent
        float magnitude
        const double* frequencies
        const float* factors

    ctypedef struct pl_block_indexer:
        int32_t blocks, newest, block_size, head_size
        const float *q_norm
        const float *k_norm
        const pl_matrix *q
        const pl_matrix *k

    ctypedef struct pl_attention:
        pl_block_indexer indexer
        const float *q_norm
        const float *k_norm
        const float *sinks
        int32_t heads, kv_heads, window, head_size, value_size, norms_span_heads, rope, gates_in_q
        float score_scale, output_scale
        const pl_matrix *q
        const pl_matrix *k
        const pl_matrix *v
        const pl_matrix *gate
        const pl_matrix *output

    ctypedef struct pl_indexer:
        int32_t chosen, ratio, heads, head_size, rope, plain_size
        const pl_matrix *q
        const pl_matrix *weights

    ctypedef struct pl_latent_attention:
        int32_t heads, latent_size, plain_size, rotated_size, rope, temperature_length
        float score_scale, temperature
        const float *q_norm
        const float *kv_norm
        const pl_matrix *compress_q
        const pl_matrix *q
        const pl_matrix *kv
        const pl_matrix *output
        const pl_matrix *keys
        const pl_matrix *values
        pl_indexer indexer
        const pl_matrix *index_k
        const float *index_norm
        const float *index_bias
        float index_epsilon

    ctypedef struct pl_compressor:
        const pl_matrix *values
        const pl_matrix *scores
        const float *score_bias
        int32_t bias_stride
        const float *norm

    ctypedef struct pl_compressed_attention:
        int32_t heads, head_size, window, rope, ratio
        float score_scale
        const float *q_norm
        const float *kv_norm
        const float *sinks
        const pl_matrix *compress_q
        const pl_matrix *q
        const pl_matrix *kv
        const pl_matrix *group_output
        const pl_matrix *output
        pl_compressor compressor, index_compressor
        pl_indexer indexer

    ctypedef struct pl_recurrence:
        int32_t key_heads, value_heads, head_size, conv_size, tiled, conv_stride
        const pl_matrix *qkv
        const pl_matrix *gate
        const pl_matrix *beta
        const pl_matrix *alpha
        const pl_matrix *output
        const float *conv
        const float *decay
        const float *decay_bias
        const float *norm

    ctypedef struct pl_hyper_connection:
        const pl_matrix *weights
        const float *scales
        const float *bias

    ctypedef struct pl_mlp:
        const pl_matrix *gate
        const pl_matrix *up
        const pl_matrix *down
        float clamp
        int32_t activation

    ctypedef struct pl_feed_forward:
        const float *norm
        const float *post_norm
        const float *selection_bias
        const float *shared_gate
        pl_mlp shared, routed
        const pl_matrix* router
        const int32_t* token_experts
        int32_t used, gating, normalize, groups, groups_used
        float scale

    ctypedef struct pl_layer:
        int32_t kind
        const float *attention_norm
        const float *attention_post_norm
        pl_attention attention
        pl_latent_attention latent
        pl_compressed_attention compressed
        pl_recurrence recurrence
        pl_feed_forward feed_forward
        pl_hyper_connection attention_connection, feed_forward_connection

    ctypedef struct pl_draft_head:
        const pl_matrix *embedding
        const pl_matrix *join
        const pl_matrix *output
        const float *token_norm
        const float *hidden_norm
        const float *output_norm

    ctypedef struct pl_model:
        int32_t width, nodes, trunk_layers, layer_count, rope_count, panel_rows
        float epsilon, embedding_scale, residual_scale, logit_scale
        const pl_matrix *embedding
        const pl_matrix *output
        const float* output_norm
        const pl_layer* layers
        const pl_rope* ropes
        int32_t streams, sinkhorn_rounds
        float stream_epsilon
        pl_hyper_connection output_connection
        const pl_draft_head* draft_heads
        int32_t hidden_after_norm

    ctypedef struct pl_limits:
        int32_t tokens, sequences, context, key_type, value_type, states
        int32_t pages[PL_KV_POOLS]

    ctypedef struct pl_sizes:
        int64_t shared_scratch, worker_scratch, state
        int64_t page[PL_KV_POOLS]
        int64_t saved[PL_KV_POOLS]
        int64_t saved_hidden[PL_KV_POOLS]
        int32_t kv_by_head

    ctypedef struct pl_state:
        int32_t buffer, position

    ctypedef struct pl_sequence:
        const int32_t* tokens
        int32_t count, position, outputs
        const int32_t* pages[PL_KV_POOLS]
        pl_state state
        const pl_state* new_states
        int32_t new_state_count

    ctypedef struct pl_batch:
        const pl_sequence* sequences
        int32_t count, team
        float* logits
        int32_t logits_stride, timed, hidden, draft_head, rehearsal

    ctypedef struct pl_tally:
        int64_t busy_ns, wait_ns, bytes, operations, barriers, cost

    ctypedef struct pl_probe:
        int32_t kind, team, streams
        int64_t amount
        uint8_t* memory[PL_MAX_NODES]

    ctypedef struct pl_isa:
        const char* name
        int32_t lanes
        int64_t (*panel_bytes)(int, int) noexcept nogil
        int64_t (*file_bytes)(int, int, int) noexcept nogil
        int (*load)(pl_pool*, const pl_matrix*, int, int64_t, int, int32_t*) noexcept nogil
        void (*measure)(const pl_model*, const pl_limits*, pl_sizes*) except + nogil
        pl_decoder* (*create)(pl_pool*, const pl_model*, const pl_limits*) except + nogil
        void (*destroy)(pl_decoder*) noexcept nogil
        int (*step)(pl_decoder*, const pl_batch*, const int32_t*) noexcept nogil
        void (*copy_page)(pl_decoder*, int, int, int) noexcept nogil
        void (*discard_page)(pl_decoder*, int, int) noexcept nogil
        void (*transfer)(pl_decoder*, int, int, int, int, uint8_t*, int) noexcept nogil
        void (*discard_state)(pl_decoder*, int) noexcept nogil
        void (*transfer_state)(pl_decoder*, int, int, uint8_t*, int) noexcept nogil
        int64_t (*progress)(pl_decoder*) noexcept nogil
        pl_tally* (*tallies)(pl_decoder*, int) noexcept nogil
        double (*probe)(pl_pool*, const pl_probe*) noexcept nogil
        void (*multiply)(const pl_matrix*, const float*, int, float*, float*) except + nogil

    const pl_isa* pl_isa_at(int)
    void pl_set_flag(int32_t*, int32_t)
