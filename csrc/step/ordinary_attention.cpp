// Its phases: QKV, an indexer's ratings if it must choose, attention, a fold if a context was split, and the output
// projection.
#include "step/ordinary_attention.h"

#include "kernels/choice.h"
#include "step/attention_phase.h"
#include "step/projection.h"

namespace pl::PL_ISA {

OrdinaryAttention::OrdinaryAttention(const pl_model& model, const pl_limits& limits, int workers)
    : limits_(limits),
      key_codec_(KvCodecs::find(limits.key_type)),
      value_codec_(KvCodecs::find(limits.value_type)),
      own_(workers) {
  each_layer_of(model, PL_ORDINARY_ATTENTION, [&](const pl_layer& whole_layer) {
    const pl_attention& layer = whole_layer.attention;
    extents_.q = max(extents_.q, layer.q->rows);
    extents_.k = max(extents_.k, layer.k->rows);
    extents_.v = max(extents_.v, layer.v->rows);
    extents_.results = max(extents_.results, layer.output->columns);
    extents_.gate = max(extents_.gate, layer.gate ? layer.gate->rows : 0);
    extents_.heads = max(extents_.heads, layer.heads);
    extents_.kv_heads = max(extents_.kv_heads, layer.kv_heads);
    extents_.key_size = max(extents_.key_size, layout_of(layer).key_size());
    extents_.value_size = max(extents_.value_size, layout_of(layer).value_size());
    // In these cases a result could land on a query that another worker has yet to read.
    if (layer.value_size != layer.head_size || layer.norms_span_heads || layer.gates_in_q)
      results_replace_queries_ = false;
    if (layer.indexer.blocks) cover_indexer(layer.indexer);
  });
}

void OrdinaryAttention::cover_indexer(const pl_block_indexer& indexer) {
  extents_.index_q = max(extents_.index_q, indexer.q->rows);
  extents_.index_k = max(extents_.index_k, indexer.k->rows);
  extents_.rated_blocks = max(extents_.rated_blocks, ceil_div(limits_.context, indexer.block_size));
  extents_.chosen_blocks = max(extents_.chosen_blocks, indexer.blocks);
}

// ---- KV pages ----

KvLayout OrdinaryAttention::layout_of(const pl_attention& layer) const {
  return {key_codec_, value_codec_, ceil_div(layer.head_size, kSubBlock), ceil_div(layer.value_size, kSubBlock)};
}

KvShare OrdinaryAttention::kv_share(const pl_layer& layer, int pool) const {
  if (pool != pool_of(layer.attention)) return {};
  const size_t index_bytes = index_slice_size(layer.attention) * sizeof(uint16_t);
  return {layer.attention.kv_heads, layout_of(layer.attention).row_bytes() + index_bytes};
}

void OrdinaryAttention::transfer(const pl_layer& layer, int, uint8_t* head, int slot, uint8_t* saved,
                                 bool restore) const {
  const KvLayout layout = layout_of(layer.attention);
  const int slice_size = index_slice_size(layer.attention);
  if (restore) {
    write_position(layout, head, slot, saved);
    write_index_slice(head + layout.bytes(), slice_size, slot, saved + layout.row_bytes());
  } else {
    read_position(layout, head, slot, saved);
    read_index_slice(head + layout.bytes(), slice_size, slot, saved + layout.row_bytes());
  }
}

// ---- Scratch ----

MatmulNeeds OrdinaryAttention::matmul_needs(const pl_layer& whole_layer) const {
  const pl_attention& layer = whole_layer.attention;
  constexpr int kQkvJobs = 6;  // with the gate and the indexer
  return {{layer.q, layer.k, layer.v, layer.gate, layer.output, layer.indexer.q, layer.indexer.k}, kQkvJobs};
}

void OrdinaryAttention::lay_out_shared(Arena& arena) {
  arena.take(shared_.kv_stored, extents_.kv_heads);
  arena.take(shared_.q, limits_.tokens, extents_.q);
  arena.take(shared_.k, limits_.tokens, extents_.k);
  arena.take(shared_.v, limits_.tokens, extents_.v);
  arena.take(shared_.gate, limits_.tokens, extents_.gate);
  shared_.results = shared_.q;
  if (!results_replace_queries_) arena.take(shared_.results, limits_.tokens, extents_.results);
  arena.take(shared_.query_squares, limits_.tokens, ceil_div(extents_.q, kSuperblock));
  arena.take(shared_.index_q, limits_.tokens, extents_.index_q);
  arena.take(shared_.index_k, limits_.tokens, extents_.index_k);
  arena.take(shared_.ratings, size_t(limits_.tokens) * extents_.kv_heads, extents_.rated_blocks);
  shared_.max_partials = partials_to_reserve(limits_, extents_.heads);
  arena.take(shared_.partials, shared_.max_partials * OnlineSoftmax::bytes(extents_.value_size));
}

void OrdinaryAttention::lay_out_worker(Arena& arena, int worker) {
  Own& own = own_[worker];
  arena.take(own.query_squares, kReplicatedTokens, ceil_div(extents_.q, kSuperblock));
  arena.take(own.segment_plans, 2 * limits_.sequences);
  arena.take(own.staged_kv, staged_kv_bytes(extents_.key_size, extents_.value_size));
  arena.take(own.queries, kQueryRows);
  arena.take(own.visible, kQueryRows);
  for (uint8_t*& states : own.states) arena.take(states, kQueryRows * OnlineSoftmax::bytes(extents_.value_size));
  arena.take(own.index_queries, kRatedQueries * extents_.index_k);
  arena.take(own.candidates, Candidates::scratch_size(extents_.chosen_blocks));
  arena.take(own.blocks, kQueryRows * extents_.chosen_blocks);
}

// ---- The step ----

void OrdinaryAttention::project_qkv(Step& step, int layer_index) const {
  const pl_attention& layer = step.model.layers[layer_index].attention;
  const int query_rows = step.query_rows(layer_index);
  const Inputs inputs =
      step.plan_inputs(step.shape.rows, {layer.q, layer.k, layer.v, layer.gate, layer.indexer.q, layer.indexer.k});

  Projection qkv(step, PL_PHASE_QKV);
  const auto add = [&](const pl_matrix* matrix, Rows out, int rows) {
    if (matrix) qkv.add_groups(Projection::job(Job::kStore, matrix, inputs, out), rows);
  };
  add(layer.q, shared_.q, query_rows);
  add(layer.gate, shared_.gate, query_rows);
  add(layer.indexer.q, shared_.index_q, query_rows);
  add(layer.k, shared_.k, step.shape.rows);
  add(layer.v, shared_.v, step.shape.rows);
  add(layer.indexer.k, shared_.index_k, step.shape.rows);
  qkv.plan();
  step.begin_layer(layer_index, inputs);
  qkv.run();
}

void OrdinaryAttention::run(Step& step, int layer_index, uint32_t stamp) const {
  project_qkv(step, layer_index);
  step.drop_unneeded_rows(layer_index);

  AttentionPhase attention(step, *this, layer_index, stamp);
  step.wait_for_team();
  attention.store_new_kv();
  if (step.live_rows == 0) return;
  attention.attend();

  const pl_attention& layer = step.model.layers[layer_index].attention;
  const Inputs inputs = step.plan_inputs(step.live_rows, {layer.output});
  Projection output(step, PL_PHASE_OUTPUT);
  output.add_groups(Projection::job(Job::kStore, layer.output, inputs, step.shared.block_output, layer.output_scale),
                    step.live_rows);
  output.plan();
  step.wait_for_team();
  if (attention.needs_fold()) {
    attention.fold();
    step.wait_for_team();
  }

  step.quantize_rows(shared_.results, step.live_rows, inputs);
  step.end_row_work();
  output.run();
}

}  // namespace pl::PL_ISA
