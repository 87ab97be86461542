#include "step/scratch.h"

#include <algorithm>

#include "step/streams.h"

namespace pl::PL_ISA {
namespace {

// A worker spills at most this many floats (1.5 MB), which is enough for the experts of about a thousand tokens.
constexpr size_t kMaxSpilledFloats = 384 << 10;

// Bytes of one token's input, in each kind.
struct InputBytes {
  size_t of[kInputKinds] = {};

  void cover(const std::vector<const pl_matrix*>& matrices, bool stacks = false) {
    for (const pl_matrix* matrix : matrices) {
      if (!matrix) continue;
      const InputKind kind = find_format(matrix->type)->input;
      const int inputs = stacks ? matrix->experts : 1;
      of[kind] = max(of[kind], inputs * ceil_div(matrix->columns, kSuperblock) * kInputBytes[kind]);
    }
  }
  size_t largest() const { return *std::max_element(of, of + kInputKinds); }
};

// The largest of each dimension over all layers.
struct Extents {
  int attention_jobs = 0, attention_columns = 0;
  int hidden = 0, routed_hidden = 0, experts = 0, used = 0;
  size_t mapped_panel_bytes = 0;
  InputBytes inputs, routed_inputs, gathered;

  Extents(const pl_model& model, const AttentionKinds& kinds) {
    inputs.cover({model.output});
    for (int index = 0; index < model.layer_count; index++) {
      const pl_layer& layer = model.layers[index];
      cover(kinds.of(layer).matmul_needs(layer));
      cover(layer.feed_forward);
    }
    for (int index = 0; index < model.layer_count - model.trunk_layers; index++) {
      cover(MatmulNeeds{{model.draft_heads[index].join, model.draft_heads[index].output}, 1});
    }
  }

  static int rows_of(const pl_matrix* matrix) { return matrix ? matrix->rows : 0; }

  void cover(const MatmulNeeds& attention) {
    attention_jobs = max(attention_jobs, attention.jobs);
    inputs.cover(attention.readers, true);
    for (const pl_matrix* matrix : attention.readers) {
      if (matrix) attention_columns = max(attention_columns, matrix->columns);
    }
  }

  void cover(const pl_feed_forward& layer) {
    hidden = max(hidden, rows_of(layer.shared.gate));
    routed_hidden = max(routed_hidden, rows_of(layer.routed.gate));
    experts = max(experts, rows_of(layer.router));
    used = max(used, layer.used);
    inputs.cover({layer.router, layer.shared.gate, layer.shared.up, layer.shared.down});
    inputs.cover({layer.routed.gate, layer.routed.up});
    gathered.cover({layer.routed.gate, layer.routed.up});
    routed_inputs.cover({layer.routed.down});
    for (const pl_matrix* matrix : {layer.routed.gate, layer.routed.up, layer.routed.down}) {
      if (matrix) mapped_panel_bytes = max(mapped_panel_bytes, Weights(matrix).panel_bytes);
    }
  }
};

void lay_out_inputs(Arena& arena, size_t tokens, const InputBytes& token_bytes, InputBuffers& inputs) {
  for (int kind = 0; kind < kInputKinds; kind++) {
    inputs.bytes[kind] = tokens * token_bytes.of[kind];
    arena.take(inputs.data[kind], inputs.bytes[kind]);
  }
}

void lay_out_rows(Arena& arena, size_t tokens, const pl_model& model, const Extents& extents, RowBuffers& rows) {
  // With several token groups, the last is laid out at full size even if it has fewer tokens.
  const size_t padded_tokens = tokens > kMaxTokenGroup ? tokens + kMaxTokenGroup : tokens;
  arena.take(rows.residual, tokens, model.width);
  arena.take(rows.stream_weights, tokens, stream_weights_width(model));
  arena.take(rows.rope, tokens, model.rope_count * PL_MAX_HEAD_SIZE);
  lay_out_inputs(arena, padded_tokens, extents.inputs, rows.inputs);
  lay_out_inputs(arena, tokens * extents.used, extents.routed_inputs, rows.routed_inputs);
  arena.take(rows.experts, tokens * extents.used);
  arena.take(rows.expert_weights, tokens * extents.used);
  arena.take(rows.shared_weights, tokens);
}

void lay_out_matmuls(Arena& arena, const pl_limits& limits, const Extents& extents, WorkerScratch& scratch) {
  // The phases with the most jobs are the attention block's and the experts'. There an expert has one job,
  // and one more for each full token group.
  const size_t pairs = size_t(limits.tokens) * extents.used;
  scratch.max_jobs =
      extents.attention_jobs * ceil_div(limits.tokens, kMaxTokenGroup) + extents.experts + pairs / kMaxTokenGroup;
  arena.take(scratch.jobs, scratch.max_jobs);

  for (float*& products : scratch.products) arena.take(products, kMaxTokenGroup * kPair);
  scratch.gathered_bytes = kMaxTokenGroup * extents.gathered.largest();
  for (uint8_t*& gathered : scratch.gathered) arena.take(gathered, scratch.gathered_bytes);
  scratch.repacked_bytes = 2 * extents.mapped_panel_bytes;
  arena.take(scratch.repacked, scratch.repacked_bytes);

  // The earlier of a worker's two shared tiles has at most a record for each job, or two for a gated one, and the later
  // one at most two.
  Spill& spill = scratch.spill;
  spill.max_records = scratch.max_jobs + 4;
  spill.max_products = kMaxSpilledFloats;
  arena.take(spill.header, 1);
  arena.take(spill.records, spill.max_records);
  arena.take(spill.products, spill.max_products);

  arena.take(scratch.expert_ends, extents.experts + 1);
  arena.take(scratch.routed_rows, pairs);
  arena.take(scratch.routed_factors, pairs);
}

}  // namespace

void lay_out(const pl_model& model, const pl_limits& limits, const AttentionKinds& kinds, Arena& arena,
             SharedScratch& scratch) {
  const Extents extents(model, kinds);
  const size_t tokens = limits.tokens;
  arena.take(scratch.segments, 2 * limits.sequences);
  arena.take(scratch.segment_of_row, tokens);
  arena.take(scratch.sequences, limits.sequences);
  lay_out_rows(arena, tokens, model, extents, scratch.rows);
  arena.take(scratch.router_logits, tokens, extents.experts);
  arena.take(scratch.hidden, tokens, extents.hidden);
  arena.take(scratch.routed_hidden, tokens * extents.used, extents.routed_hidden);
  arena.take(scratch.block_output, tokens, model.width);
  arena.take(scratch.streams, tokens, model.streams * model.width);
  arena.take(scratch.stream_products, tokens, stream_products_width(model));
}

void lay_out(const pl_model& model, const pl_limits& limits, const AttentionKinds& kinds, Arena& arena,
             WorkerScratch& scratch) {
  const Extents extents(model, kinds);
  arena.take(scratch.tallies, PL_PHASES);
  lay_out_rows(arena, min(kReplicatedTokens, limits.tokens), model, extents, scratch.rows);
  const int widest_row = round_up(std::max({model.width, extents.experts, extents.attention_columns}), kSubBlock);
  arena.take(scratch.row, widest_row);
  arena.take(scratch.spare_row, widest_row);

  lay_out_matmuls(arena, limits, extents, scratch);
}

}  // namespace pl::PL_ISA
