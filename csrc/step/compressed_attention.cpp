// Its phases: the projections of the layer's input, the queries' expansion, the summaries of blocks that end in this
// step, the indexer's, attention, a fold if a context was split, and the two output projections.
#include "step/compressed_attention.h"

#include <array>

#include "kernels/rows.h"
#include "step/query_expansion.h"

namespace pl::PL_ISA {

// A layer's parts of the pages of both pools.
struct CompressedAttention::Pages {
  RowArray window;
  CompressorArrays compressor, index_compressor;

  Pages(const pl_compressed_attention& layer, const pl_limits& limits)
      : window{{row_codec(limits), layer.head_size, 0}},
        compressor(layer.compressor, window.layout, layer.ratio, window.end(), 0),
        index_compressor(layer.index_compressor, index_layout(layer.indexer), layer.ratio, compressor.entries.end(),
                         compressor.summaries.end()) {}

  std::array<RowArray, 3> arrays(int pool) const {
    if (pool == PL_WINDOW_POOL) return {window, compressor.entries, index_compressor.entries};
    return {RowArray{}, compressor.summaries, index_compressor.summaries};
  }
};

// One worker's part in one layer.
class CompressedAttention::Run final : LatentSource {
 public:
  Run(const CompressedAttention& kind, Step& step, int layer_index, const Pages& pages)
      : kind_(kind),
        step_(step),
        layer_index_(layer_index),
        layer_(step.model.layers[layer_index].compressed),
        plain_size_(layer_.head_size - 2 * step.model.ropes[layer_.rope].pairs),
        window_(step.cache, layer_index, PL_WINDOW_POOL, pages.window),
        compressor_(step, layer_index, layer_.compressor, kind.compressor_, pages.compressor),
        index_compressor_(step, layer_index, layer_.index_compressor, kind.index_compressor_, pages.index_compressor) {}

  void run() {
    project_input();
    step_.drop_unneeded_rows(layer_index_);
    const pl_matrix* const index_q = IndexPhase::must_choose(step_, layer_.indexer) ? layer_.indexer.q : nullptr;
    store_and_expand(step_, {kind_.compressed_q_, layer_.q_norm, layer_.q, kind_.q_, index_q, kind_.indexer_.queries()},
                     layer_.head_size + compressor_.stored_floats() + index_compressor_.stored_floats(),
                     [&](int row) { store_row(row); });
    summarize();
    if (step_.live_rows == 0) return;

    if (index_q) {
      step_.wait_for_team();
      kind_.indexer_.run(step_, layer_.indexer, index_compressor_.summaries());
    }
    kind_.attention_.run(step_, kind_.sizes_of(layer_), *this);
    project_groups();
    project_block_output(step_, layer_.output, kind_.grouped_);
  }

 private:
  void project_input() {
    const pl_compressor &own = layer_.compressor, &index = layer_.index_compressor;
    const int rows = step_.shape.rows;
    const Inputs inputs = step_.plan_inputs(rows, {layer_.compress_q, layer_.kv, own.values, own.scores, index.values,
                                                   index.scores, layer_.indexer.weights});
    Projection projection(step_, PL_PHASE_QKV);
    projection.add_plain(layer_.compress_q, inputs, kind_.compressed_q_, step_.query_rows(layer_index_));
    projection.add_plain(layer_.indexer.weights, inputs, kind_.indexer_.weights(), step_.query_rows(layer_index_));
    projection.add_plain(layer_.kv, inputs, kind_.kv_, rows);
    projection.add_plain(own.values, inputs, kind_.compressor_.values, rows);
    projection.add_plain(own.scores, inputs, kind_.compressor_.scores, rows);
    projection.add_plain(index.values, inputs, kind_.index_compressor_.values, rows);
    projection.add_plain(index.scores, inputs, kind_.index_compressor_.scores, rows);
    projection.plan();
    step_.begin_layer(layer_index_, inputs);
    projection.run();
  }

  void store_row(int row) const {
    alignas(64) float key[PL_MAX_LATENT_SIZE];
    rms_norm(kind_.kv_[row], layer_.kv_norm, layer_.head_size, step_.model.epsilon, key);
    step_.rotate(layer_.rope, row, key + plain_size_);
    encode_row(window_.layout(), key, window_.row(step_.segment_of(row), step_.position_of(row)));
    compressor_.store(row);
    index_compressor_.store(row);
  }

  // A step in which no block ends needs no barrier for this.
  void summarize() {
    const int ratio = layer_.ratio;
    const auto ends_block = [&](const Segment& segment) { return segment.position % ratio + segment.count >= ratio; };
    const Segment* const segments = step_.shared.segments;
    if (!ratio || std::none_of(segments, segments + step_.shape.segments, ends_block)) return;
    step_.wait_for_team();
    const Span mine = even_part(step_.shape.rows, step_.worker.rank, step_.worker.team_size);
    for (int row = mine.begin; row < mine.end; row++) {
      if ((step_.position_of(row) + 1) % ratio) continue;
      compressor_.summarize(row);
      index_compressor_.summarize(row);
    }
    step_.end_phase(PL_PHASE_ROWS);
  }

  // Each group of heads has a matrix of its own.
  void project_groups() {
    const pl_matrix& stack = *layer_.group_output;
    const int rows = step_.live_rows;
    const Inputs first = step_.plan_inputs(rows, {&stack});
    Inputs inputs[PL_MAX_HEAD_GROUPS];
    Projection projection(step_, PL_PHASE_OUTPUT);
    for (int group = 0; group < stack.experts; group++) {
      inputs[group] = first.after(group * round_up(rows, first.group_size));
      Job job = Projection::job(Job::kStore, &stack, inputs[group], kind_.grouped_.from_column(group * stack.rows));
      job.expert = group;
      projection.add_groups(job, rows);
    }
    projection.plan();
    step_.wait_for_team();
    for (int group = 0; group < stack.experts; group++) {
      step_.quantize_rows(kind_.q_.from_column(group * stack.columns), rows, inputs[group]);
    }
    step_.end_row_work();
    projection.run();
  }

  // ---- For the attention phase ----

  // A token's keys are its window, and then its summaries.
  void list_keys(const Segment& segment, int row, Span keys, RowList& list) const override {
    const int positions = step_.position_of(row) + 1;
    const int in_window = min(positions, layer_.window);
    window_.list(segment, keys.within({0, in_window}).shifted(positions - in_window), list);
    if (keys.end <= in_window) return;
    const Span summaries = {max(0, keys.begin - in_window), keys.end - in_window};
    if (layer_.indexer.chosen && positions / layer_.ratio > layer_.indexer.chosen) {
      compressor_.summaries().gather(segment, kind_.indexer_.chosen(row), summaries, list);
    } else {
      compressor_.summaries().list(segment, summaries, list);
    }
  }

  // The query's norm has no weights, so it goes into the factor.
  float load_query(int row, int head, float* query) const override {
    memcpy(query, kind_.q_[row] + head * layer_.head_size, layer_.head_size * sizeof(float));
    const float factor = layer_.score_scale * inverse_rms(query, layer_.head_size, step_.model.epsilon);
    step_.rotate(layer_.rope, row, query + plain_size_);
    return factor;
  }

  // The values were rotated to their own positions, so the result is turned back by the token's.
  void write_result(int row, int head, const OnlineSoftmax& state, Span dimensions) const override {
    float* const out = kind_.q_[row] + head * layer_.head_size;
    state.write_values(1 / state.total_with_sink(layer_.sinks[head]), dimensions, out);
    const Span pairs = {max(0, dimensions.begin - plain_size_) / 2, (dimensions.end - plain_size_) / 2};
    undo_adjacent_rope(step_.model.ropes[layer_.rope], step_.rope_table_of(layer_.rope, row), pairs, out + plain_size_);
  }

  const CompressedAttention& kind_;
  Step& step_;
  const int layer_index_;
  const pl_compressed_attention& layer_;
  const int plain_size_;  // elements of a head before the rotated ones
  const PagedRows window_;
  const Compressor compressor_, index_compressor_;
};

CompressedAttention::CompressedAttention(const pl_model& model, const pl_limits& limits, int workers)
    : limits_(limits), attention_(limits, workers), indexer_(limits, workers) {
  each_layer_of(model, PL_COMPRESSED_ATTENTION, [&](const pl_layer& whole_layer) {
    const pl_compressed_attention& layer = whole_layer.compressed;
    attention_.cover(sizes_of(layer));
    indexer_.cover(layer.indexer);
    compressed_q_.cover(layer.compress_q);
    q_.cover(layer.q);
    kv_.cover(layer.kv);
    grouped_.cover(layer.group_output);
    compressor_.values.cover(layer.compressor.values);
    compressor_.scores.cover(layer.compressor.scores);
    index_compressor_.values.cover(layer.index_compressor.values);
    index_compressor_.scores.cover(layer.index_compressor.scores);
  });
}

LatentSizes CompressedAttention::sizes_of(const pl_compressed_attention& layer) const {
  const KeyLimits keys = {layer.window, layer.ratio, layer.indexer.chosen ? layer.indexer.chosen : INT_MAX};
  return {layer.heads, Pages(layer, limits_).window.layout, keys};
}

KvShare CompressedAttention::kv_share(const pl_layer& layer, int pool) const {
  const size_t position_bytes = Pages(layer.compressed, limits_).arrays(pool).back().end() / kPage;
  return {position_bytes > 0, position_bytes};
}

void CompressedAttention::transfer(const pl_layer& layer, int pool, uint8_t* head, int slot, uint8_t* saved,
                                   bool restore) const {
  for (const RowArray& array : Pages(layer.compressed, limits_).arrays(pool)) {
    saved = array.transfer(head, slot, saved, restore);
  }
}

MatmulNeeds CompressedAttention::matmul_needs(const pl_layer& whole_layer) const {
  const pl_compressed_attention& layer = whole_layer.compressed;
  const pl_compressor &own = layer.compressor, &index = layer.index_compressor;
  constexpr int kInputJobs = 7;  // of project_input()
  return {{layer.compress_q, layer.q, layer.kv, layer.group_output, layer.output, own.values, own.scores, index.values,
           index.scores, layer.indexer.q, layer.indexer.weights},
          max(kInputJobs, layer.group_output->experts)};
}

void CompressedAttention::lay_out_shared(Arena& arena) {
  for (SizedRows* rows : {&compressed_q_, &q_, &kv_, &grouped_, &compressor_.values, &compressor_.scores,
                          &index_compressor_.values, &index_compressor_.scores}) {
    arena.take(*rows, limits_.tokens, rows->width);
  }
  attention_.lay_out_shared(arena);
  indexer_.lay_out_shared(arena);
}

void CompressedAttention::lay_out_worker(Arena& arena, int worker) {
  attention_.lay_out_worker(arena, worker);
  indexer_.lay_out_worker(arena, worker);
}

void CompressedAttention::run(Step& step, int layer_index, uint32_t) const {
  Run(*this, step, layer_index, Pages(step.model.layers[layer_index].compressed, limits_)).run();
}

}  // namespace pl::PL_ISA
