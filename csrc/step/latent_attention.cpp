// Its phases: the projections of the layer's input, the queries' expansion, their absorption together with the
// indexer's ratings, the choice of positions, attention, a fold if a context was split, the heads' values, and the
// output projection.
#include "step/latent_attention.h"

#include <cmath>

#include "kernels/rows.h"
#include "step/query_expansion.h"
#include "step/stacked_matmul.h"

namespace pl::PL_ISA {

// One worker's part in one layer.
class LatentAttention::Run final : LatentSource {
 public:
  Run(const LatentAttention& kind, Step& step, int layer_index)
      : kind_(kind),
        step_(step),
        layer_index_(layer_index),
        layer_(step.model.layers[layer_index].latent),
        latents_(step.cache, layer_index, PL_FULL_POOL, kind.page_of(layer_).latents),
        index_keys_(step.cache, layer_index, PL_FULL_POOL, kind.page_of(layer_).index_keys) {}

  void run() {
    project_input();
    step_.drop_unneeded_rows(layer_index_);
    const pl_matrix* const q = layer_.compress_q ? layer_.q : nullptr;
    const pl_matrix* const index_q = IndexPhase::must_choose(step_, layer_.indexer) ? layer_.indexer.q : nullptr;
    store_and_expand(step_, {kind_.compressed_q_, layer_.q_norm, q, kind_.q_, index_q, kind_.indexer_.queries()},
                     latents_.layout().size() + index_keys_.layout().size(), [&](int row) {
                       store_latent(row);
                       if (layer_.index_k) store_index_key(row);
                     });
    if (step_.live_rows == 0) return;

    if (q) step_.wait_for_team();
    multiply(PL_PHASE_QKV, {layer_.keys, kind_.q_, layer_.plain_size + layer_.rotated_size, kind_.absorbed_});
    if (index_q) kind_.indexer_.run(step_, layer_.indexer, index_keys_);
    kind_.attention_.run(step_, kind_.sizes_of(layer_), *this);
    step_.wait_for_team();
    multiply(PL_PHASE_OUTPUT, {layer_.values, kind_.absorbed_, layer_.latent_size, kind_.q_});
    project_block_output(step_, layer_.output, kind_.q_);
  }

 private:
  void multiply(int phase, const Stack& stack) {
    multiply_stack(step_, phase, stack, kind_.stack_inputs_[step_.worker.id], kind_.stack_bytes_);
  }

  void project_input() {
    const pl_matrix* const q = layer_.compress_q ? layer_.compress_q : layer_.q;
    const Inputs inputs = step_.plan_inputs(step_.shape.rows, {q, layer_.kv, layer_.index_k, layer_.indexer.weights});
    const int query_rows = step_.query_rows(layer_index_);
    Projection projection(step_, PL_PHASE_QKV);
    projection.add_plain(q, inputs, layer_.compress_q ? kind_.compressed_q_ : kind_.q_, query_rows);
    projection.add_plain(layer_.kv, inputs, kind_.kv_, step_.shape.rows);
    projection.add_plain(layer_.index_k, inputs, kind_.index_k_, step_.shape.rows);
    projection.add_plain(layer_.indexer.weights, inputs, kind_.indexer_.weights(), query_rows);
    projection.plan();
    step_.begin_layer(layer_index_, inputs);
    projection.run();
  }

  void store_latent(int row) const {
    alignas(64) float latent[PL_MAX_LATENT_SIZE + PL_MAX_HEAD_SIZE];
    rms_norm(kind_.kv_[row], layer_.kv_norm, layer_.latent_size, step_.model.epsilon, latent);
    append_rotated(row, kind_.kv_[row] + layer_.latent_size, latent);
    encode_row(latents_.layout(), latent, latents_.row(step_.segment_of(row), step_.position_of(row)));
  }

  void store_index_key(int row) const {
    alignas(64) float key[PL_MAX_HEAD_SIZE];
    layer_norm(kind_.index_k_[row], layer_.index_norm, layer_.index_bias, layer_.indexer.head_size,
               layer_.index_epsilon, key);
    step_.rotate(layer_.indexer.rope, row, key);
    encode_row(index_keys_.layout(), key, index_keys_.row(step_.segment_of(row), step_.position_of(row)));
  }

  // Puts the rotated part of a key or a query after its latent part.
  void append_rotated(int row, const float* unrotated, float* latent) const {
    copy_padded(unrotated, layer_.rotated_size, latent + layer_.latent_size);
    step_.rotate(layer_.rope, row, latent + layer_.latent_size);
  }

  // ---- For the attention phase ----

  void list_keys(const Segment& segment, int row, Span keys, RowList& list) const override {
    if (layer_.indexer.chosen && step_.position_of(row) >= layer_.indexer.chosen) {
      latents_.gather(segment, kind_.indexer_.chosen(row), keys, list);
    } else {
      latents_.list(segment, keys, list);
    }
  }

  float load_query(int row, int head, float* query) const override {
    memcpy(query, kind_.absorbed_[row] + head * layer_.latent_size, layer_.latent_size * sizeof(float));
    append_rotated(row, kind_.q_[row] + head * (layer_.plain_size + layer_.rotated_size) + layer_.plain_size, query);
    if (layer_.temperature == 0) return layer_.score_scale;
    const int lengths = step_.position_of(row) / layer_.temperature_length;
    return layer_.score_scale * (1 + layer_.temperature * std::log(float(1 + lengths)));
  }

  void write_result(int row, int head, const OnlineSoftmax& state, Span dimensions) const override {
    state.write_values(1 / state.total, dimensions, kind_.absorbed_[row] + head * layer_.latent_size);
  }

  const LatentAttention& kind_;
  Step& step_;
  const int layer_index_;
  const pl_latent_attention& layer_;
  const PagedRows latents_, index_keys_;
};

LatentAttention::LatentAttention(const pl_model& model, const pl_limits& limits, int workers)
    : limits_(limits), attention_(limits, workers), indexer_(limits, workers), stack_inputs_(workers) {
  each_layer_of(model, PL_LATENT_ATTENTION, [&](const pl_layer& whole_layer) {
    const pl_latent_attention& layer = whole_layer.latent;
    attention_.cover(sizes_of(layer));
    indexer_.cover(layer.indexer);
    compressed_q_.cover(layer.compress_q);
    kv_.cover(layer.kv);
    index_k_.cover(layer.index_k);
    q_.cover(layer.q);
    q_.cover(layer.values);
    absorbed_.cover(layer.keys);
    for (const pl_matrix* stack : {layer.keys, layer.values}) {
      stack_bytes_ = max(stack_bytes_, stack_scratch_bytes(*stack, limits.tokens));
    }
  });
}

LatentAttention::Page LatentAttention::page_of(const pl_latent_attention& layer) const {
  const RowArray latents = {{row_codec(limits_), layer.latent_size, round_up(layer.rotated_size, kSubBlock)}};
  return {latents, {index_layout(layer.indexer), 1, latents.end()}};
}

LatentSizes LatentAttention::sizes_of(const pl_latent_attention& layer) const {
  return {layer.heads, page_of(layer).latents.layout, {layer.indexer.chosen ? layer.indexer.chosen : INT_MAX}};
}

KvShare LatentAttention::kv_share(const pl_layer& layer, int pool) const {
  if (pool != PL_FULL_POOL) return {};
  return {1, page_of(layer.latent).index_keys.end() / kPage};
}

void LatentAttention::transfer(const pl_layer& layer, int, uint8_t* head, int slot, uint8_t* saved,
                               bool restore) const {
  const Page page = page_of(layer.latent);
  for (const RowArray& array : {page.latents, page.index_keys}) saved = array.transfer(head, slot, saved, restore);
}

MatmulNeeds LatentAttention::matmul_needs(const pl_layer& whole_layer) const {
  const pl_latent_attention& layer = whole_layer.latent;
  constexpr int kInputJobs = 4;  // of project_input()
  return {{layer.compress_q, layer.q, layer.kv, layer.output, layer.index_k, layer.indexer.q, layer.indexer.weights},
          kInputJobs};
}

void LatentAttention::lay_out_shared(Arena& arena) {
  for (SizedRows* rows : {&compressed_q_, &kv_, &index_k_, &q_, &absorbed_})
    arena.take(*rows, limits_.tokens, rows->width);
  attention_.lay_out_shared(arena);
  indexer_.lay_out_shared(arena);
}

void LatentAttention::lay_out_worker(Arena& arena, int worker) {
  arena.take(stack_inputs_[worker], stack_bytes_);
  attention_.lay_out_worker(arena, worker);
  indexer_.lay_out_worker(arena, worker);
}

void LatentAttention::run(Step& step, int layer_index, uint32_t) const { Run(*this, step, layer_index).run(); }

}  // namespace pl::PL_ISA
