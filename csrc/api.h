// The C interface of the native engine. It trusts its arguments: the Cython layer checks every size and index.
#pragma once

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

enum {
  PL_MAX_NODES = 32,
  PL_MAX_HEAD_SIZE = 256,
  PL_MAX_LATENT_SIZE = 1024,
  PL_MAX_INDEXER_HEADS = 64,  // of one that chooses blocks
  PL_MAX_EXPERT_GROUPS = 64,
  PL_MAX_HEAD_GROUPS = 64,
  PL_MAX_SUMMARY_RATIO = 128,
  PL_MAX_STREAMS = 8,
  PL_MAX_CONV_SIZE = 8,
  PL_STATE_LOG = 7,       // tokens after a state's position whose inputs its buffer keeps
  PL_STREAM_PIECE = 64,   // columns of the streams that one worker updates; it divides the width
  PL_PAGE_TOKENS = 64,    // positions in a KV page
  PL_CHUNK_TOKENS = 256,  // positions that attention reads as one piece
  PL_TEAMS = 2,           // 0 is for decode, 1 for prefill
};

// Layers that see the whole context and layers with a sliding window keep their KV pages apart.
enum { PL_FULL_POOL, PL_WINDOW_POOL, PL_KV_POOLS };

// ---- Workers and memory ----

typedef struct {
  int32_t cpu;    // -1: not pinned
  int32_t node;   // an index into the pool's nodes
  int32_t group;  // workers of one node that share an L3 cache have the same number
  int32_t teams;  // bit t is set for a member of team t
} pl_worker_spec;

typedef struct pl_pool pl_pool;

// Worker 0 is whichever thread calls into the pool. node_ids are the kernel's numbers, or -1 for no binding.
// Null, with errno set, if the threads cannot be started.
pl_pool* pl_pool_create(const pl_worker_spec* workers, int count, const int32_t* node_ids, int nodes, int spin);
void pl_pool_destroy(pl_pool* pool);
void pl_pool_pin_caller(pl_pool* pool);  // pins the calling thread to worker 0's CPU
// Between two jobs: makes these workers the team. 0 if memory is short, and the team is then unchanged.
int pl_pool_set_team(pl_pool* pool, int team, const int32_t* workers, int count);
int pl_pool_pin_error(const pl_pool* pool);   // errno of the first refused pinning, or 0
int pl_pool_bind_error(const pl_pool* pool);  // errno of the first refused memory binding, or 0

// Zeroed huge-page memory on one of the pool's nodes, or interleaved over all for node -1. It is committed as it is
// touched. Null if the address space is refused.
void* pl_allocate(pl_pool* pool, int node, size_t bytes);
void pl_release(void* memory, size_t bytes);

// ---- A model ----

typedef struct {
  int32_t type, experts, rows, columns;
  const float* bias;                      // null, or padded with zeros to whole panels
  int32_t bias_stride;                    // floats from one expert's bias to the next
  int32_t first_panel[PL_MAX_NODES + 1];  // node n multiplies panels [first_panel[n], first_panel[n + 1])
  uint8_t* data[PL_MAX_NODES];            // those panels, expert after expert
  const uint8_t* mapped;                  // instead of `data`: the rows as they are in the file
  int64_t file_stride;                    // bytes from one expert to the next in the file
} pl_matrix;

typedef struct {
  int32_t pairs, adjacent;
  float magnitude;
  const double* frequencies;
  const float* factors;  // null: all 1
} pl_rope;

// In the parts of a layer, an absent one is null. Vectors are padded with zeros to a multiple of 32.
typedef struct {
  int32_t blocks;  // that a token sees; 0: there is no indexer
  int32_t newest;  // of those, how many are its last ones, whatever their rating
  int32_t block_size, head_size;
  const float *q_norm, *k_norm;
  const pl_matrix *q, *k;
} pl_block_indexer;

typedef struct {
  const float *q_norm, *k_norm;
  const float* sinks;  // for each head, one more score in its softmax, which has no value
  int32_t heads, kv_heads, window;
  int32_t head_size, value_size;  // of a query or key, and of a value
  int32_t norms_span_heads;       // each norm runs over all heads at once, and has weights for all
  int32_t rope;                   // an index into the model's ropes, or -1
  int32_t gates_in_q;             // each head's query is followed by a gate for each of its elements
  float score_scale, output_scale;
  const pl_matrix *q, *k, *v, *gate, *output;
  pl_block_indexer indexer;
} pl_attention;

typedef struct {
  int32_t chosen;  // how many keys a token sees; 0: all. Without matrices, those that an earlier layer chose
  int32_t ratio;   // positions for each key
  int32_t heads, head_size;
  int32_t rope, plain_size;  // so many elements of a head come before the rotated ones
  const pl_matrix *q, *weights;
} pl_indexer;

typedef struct {
  int32_t heads, latent_size, plain_size, rotated_size, rope;
  float score_scale, temperature;
  int32_t temperature_length;
  const float *q_norm, *kv_norm;
  const pl_matrix *compress_q, *q, *kv, *output;
  const pl_matrix *keys, *values;  // with a matrix for each head in place of experts
  pl_indexer indexer;
  const pl_matrix* index_k;  // gives the indexer's key, before a layer norm
  const float *index_norm, *index_bias;
  float index_epsilon;
} pl_latent_attention;

typedef struct {
  const pl_matrix *values, *scores;
  const float* score_bias;  // a row for each position of a block
  int32_t bias_stride;
  const float* norm;
} pl_compressor;

typedef struct {
  int32_t heads, head_size, window, rope;
  int32_t ratio;  // positions for each summary, a power of two; 0: there are none
  float score_scale;
  const float *q_norm, *kv_norm, *sinks;
  const pl_matrix *compress_q, *q, *kv, *output;
  const pl_matrix* group_output;  // with a matrix for each group of heads in place of experts
  pl_compressor compressor, index_compressor;
  pl_indexer indexer;
} pl_compressed_attention;

typedef struct {
  int32_t key_heads, value_heads, head_size, conv_size;
  int32_t tiled;           // value head h goes with key head h % key_heads; else each key head's are neighbours
  const pl_matrix* qkv;    // all q, all k, all v; without `gate`, for each key head its q, k, v and z
  const pl_matrix* gate;   // z
  const pl_matrix* beta;   // b; without `alpha`, for each key head its b and then its a
  const pl_matrix* alpha;  // a
  const pl_matrix* output;
  const float* conv;  // a row for each tap, with the channels of all q, all k and all v
  int32_t conv_stride;
  const float *decay, *decay_bias;  // for each value head: gamma = exp(decay * softplus(a + decay_bias))
  const float* norm;
} pl_recurrence;

// With g and y for the products with gate and up, and y clipped to the clamp c on both sides:
enum {
  PL_SILU,              // min(silu(g), c) * y
  PL_EARLY_CLAMP_SILU,  // silu(min(g, c)) * y
  PL_OAI,               // min(g, c) * sigmoid(1.702 * min(g, c)) * (y + 1)
};

typedef struct {
  const pl_matrix *gate, *up, *down;
  float clamp;  // 0: none
  int32_t activation;
} pl_mlp;

// From a router's logits to scores. The numbers are those of GGUF's expert_gating_func.
enum { PL_SOFTMAX = 1, PL_SIGMOID = 2, PL_SQRT_SOFTPLUS = 4 };

typedef struct {
  const float *norm, *post_norm, *selection_bias;
  const float* shared_gate;  // the sigmoid of its product with the input scales the shared MLP
  pl_mlp shared, routed;
  const pl_matrix* router;
  const int32_t* token_experts;  // [token][used]; null: the router's scores choose them
  int32_t used, gating, normalize;
  int32_t groups, groups_used;  // equal runs of experts, and from how many of those a token takes its own
  float scale;
} pl_feed_forward;

// How a block reads and writes the residual's streams (step/streams.h).
typedef struct {
  const pl_matrix* weights;  // F32 and transposed, with a matrix for each stream in place of experts
  const float *scales, *bias;
} pl_hyper_connection;

// The kinds of attention.
enum { PL_ORDINARY_ATTENTION, PL_LATENT_ATTENTION, PL_COMPRESSED_ATTENTION, PL_RECURRENCE, PL_ATTENTION_KINDS };

typedef struct {
  int32_t kind;
  const float *attention_norm, *attention_post_norm;
  union {  // by kind
    pl_attention attention;
    pl_latent_attention latent;
    pl_compressed_attention compressed;
    pl_recurrence recurrence;
  };
  pl_feed_forward feed_forward;
  pl_hyper_connection attention_connection, feed_forward_connection;
} pl_layer;

// What an MTP head has beside its layer (step/draft_head.h).
typedef struct {
  const pl_matrix *embedding, *join, *output;
  const float *token_norm, *hidden_norm, *output_norm;
} pl_draft_head;

typedef struct {
  int32_t width, nodes, rope_count;
  int32_t trunk_layers, layer_count;  // each layer after the trunk's is a draft head's
  int32_t panel_rows;                 // the instruction set's, except in a rehearsal for another one
  float epsilon, embedding_scale, residual_scale, logit_scale;
  const pl_matrix *embedding, *output;
  const float* output_norm;
  const pl_layer* layers;
  const pl_rope* ropes;
  int32_t streams;  // of the residual; 0: it is a plain sum, without hyper-connections
  int32_t sinkhorn_rounds;
  float stream_epsilon;
  pl_hyper_connection output_connection;
  const pl_draft_head* draft_heads;
  int32_t hidden_after_norm;  // they read a hidden state after its final norm
} pl_model;

// ---- Decoding ----

typedef struct {
  int32_t tokens, sequences;  // in one step
  int32_t context;            // positions of one sequence
  int32_t key_type, value_type;
  int32_t pages[PL_KV_POOLS];
  int32_t states;  // buffers
} pl_limits;

typedef struct {
  int64_t shared_scratch, worker_scratch;
  int64_t page[PL_KV_POOLS];          // over all nodes; 0 if no layer uses the pool
  int64_t saved[PL_KV_POOLS];         // of one position in `transfer`: for the trunk's layers,
  int64_t saved_hidden[PL_KV_POOLS];  // and then for its hidden state
  int64_t state;                      // a buffer, over all nodes; 0 if no layer is recurrent
  int32_t kv_by_head;                 // else page p lies on node p % nodes
} pl_sizes;

// The recurrent layers' state after so many tokens.
typedef struct {
  int32_t buffer, position;  // buffer -1: the zeros of position 0
} pl_state;

typedef struct {
  const int32_t* tokens;
  int32_t count, position;            // `count` tokens from `position` on
  int32_t outputs;                    // the last so many of them get logits
  const int32_t* pages[PL_KV_POOLS];  // indexed by position / PL_PAGE_TOKENS
  // `state` is only read. If it lies before `position`, its log has the tokens between. The new states ascend from
  // there, and the last one's log must reach the end of the tokens.
  pl_state state;
  const pl_state* new_states;
  int32_t new_state_count;
} pl_sequence;

typedef struct {
  const pl_sequence* sequences;
  int32_t count, team;
  float* logits;  // a row for each output, in the order of the sequences
  int32_t logits_stride;
  int32_t timed;
  int32_t hidden;      // the rows are the normalized inputs of the output head, in place of its results
  int32_t draft_head;  // 0 for the trunk, or 1 + the head that computes the batch
  int32_t rehearsal;   // 0, or 1 + a layer for which the tallies only count what each worker would do
} pl_batch;

enum {
  PL_PHASE_ROWS,  // work on single tokens between matmuls: norms, quantizing, top-k, storing K and V
  PL_PHASE_STREAMS,
  PL_PHASE_QKV,
  PL_PHASE_INDEX,   // an indexer rates the positions
  PL_PHASE_CHOICE,  // and the best are picked
  PL_PHASE_ATTENTION,
  PL_PHASE_FOLD,
  PL_PHASE_RECURRENCE,
  PL_PHASE_OUTPUT,
  PL_PHASE_ROUTER,  // with the shared MLP's gate and up
  PL_PHASE_GATE_UP,
  PL_PHASE_DOWN,
  PL_PHASE_HEAD,
  PL_PHASES,
};

// One worker's running totals for one phase. The times advance only in timed batches.
typedef struct {
  int64_t busy_ns, wait_ns, bytes, operations, barriers;
  int64_t cost;  // the estimate by which work is divided: a time, in units of reading one byte
} pl_tally;

typedef struct pl_decoder pl_decoder;

enum { PL_LOAD_SHORT = -1, PL_LOAD_NOT_FINITE = -2 };

enum { PL_PROBE_FILL, PL_PROBE_READ, PL_PROBE_MULTIPLY, PL_PROBE_BARRIER };

typedef struct {
  int32_t kind, team;
  int32_t streams;                // that each worker reads side by side
  int64_t amount;                 // bytes for each node, rounds of multiplying, or barriers
  uint8_t* memory[PL_MAX_NODES];  // what each node's workers fill or read; null: they wait
} pl_probe;

// Everything that is compiled once for each instruction set.
typedef struct {
  const char* name;
  int32_t lanes;  // rows in a panel
  // 0 if the type has no kernels or the width does not suit it.
  int64_t (*panel_bytes)(int type, int columns);
  int64_t (*file_bytes)(int type, int rows, int columns);  // likewise, and 0 if the height does not
  // All workers read and repack their node's rows. Gives 0, an errno or PL_LOAD_*, with *expert set for the latter.
  int (*load)(pl_pool* pool, const pl_matrix* matrix, int file, int64_t offset, int check, int32_t* expert);
  void (*measure)(const pl_model* model, const pl_limits* limits, pl_sizes* sizes);
  pl_decoder* (*create)(pl_pool* pool, const pl_model* model, const pl_limits* limits);  // null: no memory
  void (*destroy)(pl_decoder* decoder);
  // Gives 0 if *cancel was found set between two layers; the batch then counts as not computed.
  int (*step)(pl_decoder* decoder, const pl_batch* batch, const int32_t* cancel);
  void (*copy_page)(pl_decoder* decoder, int pool, int from, int to);
  void (*discard_page)(pl_decoder* decoder, int pool, int page);  // returns its memory to the system
  // Moves positions of a page to or from `saved`: for each position, layer and KV head, what it caches, as GGUF rows.
  // Draft heads have only the hidden state there, from which their KV can be computed again.
  void (*transfer)(pl_decoder* decoder, int pool, int page, int first, int count, uint8_t* saved, int restore);
  void (*discard_state)(pl_decoder* decoder, int buffer);
  // Moves a state and the first entries of its log to or from `saved`, in a form that suits any machine.
  void (*transfer_state)(pl_decoder* decoder, int buffer, int logged, uint8_t* saved, int restore);
  int64_t (*progress)(pl_decoder* decoder);               // layers begun so far; any thread may ask, during a step too
  pl_tally* (*tallies)(pl_decoder* decoder, int worker);  // PL_PHASES of them
  // Bytes for each node, int8 operations, or barriers, in a second.
  double (*probe)(pl_pool* pool, const pl_probe* probe);
  // Without a model: out[token][row], and the matrix as floats, from rows as they are in a file.
  void (*multiply)(const pl_matrix* mapped, const float* inputs, int tokens, float* out, float* dequantized);
} pl_isa;

// The instruction sets that this CPU can run, best first; null past the last.
const pl_isa* pl_isa_at(int index);

void pl_set_flag(int32_t* flag, int32_t value);  // an atomic store, for `cancel`

#ifdef __cplusplus
}
#endif
