#include "step/decoder.h"

#include "kernels/rows.h"
#include "runtime/guard.h"
#include "step/draft_head.h"
#include "step/projection.h"
#include "step/streams.h"

namespace pl::PL_ISA {
namespace {

// Starts the residual stream of this worker's rows, and their RoPE tables. The first norm deals rows out in the same
// way, or in a replicated step begins with the group's barrier, so none is needed here.
void embed(const Step& step) {
  const pl_model& model = step.model;
  const Span rows = step.my_part(step.shape.rows);
  for (int row = rows.begin; row < rows.end; row++) {
    if (!step.do_row_work(model.width)) continue;
    const Segment& segment = step.segment_of(row);
    const int token = row - segment.row;
    float* const residual = step.rows.residual[row];
    read_row(model.embedding, segment.tokens[token], residual);
    for (int i = 0; i < model.width; i++) residual[i] *= model.embedding_scale;
    step.fill_rope_tables(row);
  }
}

// What follows the last layer of the trunk, or that of a draft head.
struct Ending {
  Junction junction;
  const pl_matrix* output;
};

Ending trunk_ending(const pl_model& model) {
  const float* const post_norm = model.layers[model.trunk_layers - 1].feed_forward.post_norm;
  return {{post_norm, model.output_connection, model.output_norm}, model.output};
}

bool has_draft_heads(const pl_model& model) { return model.layer_count > model.trunk_layers; }

// The normalized inputs of the output head, which embeddings are pooled from.
void write_hidden_states(Step& step, Rows out) {
  const pl_model& model = step.model;
  step.wait_for_team();
  if (model.streams) update_streams(step, model.output_connection, false);
  const Span rows = even_part(step.live_rows, step.worker.rank, step.worker.team_size);
  for (int row = rows.begin; row < rows.end; row++) {
    step.advance_residual(trunk_ending(model).junction, row, {0, model.width});
    if (has_draft_heads(model)) store_hidden_state(step, row, model.output_norm);
    if (row >= step.shape.output_rows) continue;
    rms_norm(step.rows.residual[row], model.output_norm, model.width, model.epsilon, out[row]);
  }
  step.end_phase(PL_PHASE_ROWS);
}

void write_logits(Step& step, const Ending& ending, Rows out) {
  const Inputs inputs = step.plan_inputs(step.live_rows, {ending.output});
  Projection head(step, PL_PHASE_HEAD);
  const Job job = Projection::job(Job::kStore, ending.output, inputs, out, step.model.logit_scale);
  head.add_groups(job, step.shape.output_rows);
  head.plan();
  step.wait_for_team();
  step.normalize(ending.junction, inputs);
  if (has_draft_heads(step.model)) {
    const Span rows = even_part(step.live_rows, step.worker.rank, step.worker.team_size);
    for (int row = rows.begin; row < rows.end; row++) store_hidden_state(step, row, ending.junction.norm);
  }
  head.run();
}

// One layer on its own, or after the last one the embedding and the head.
void rehearse(Step& step, const AttentionKinds& kinds, int layer_index) {
  if (layer_index < step.model.trunk_layers) {
    const pl_layer& layer = step.model.layers[layer_index];
    kinds.of(layer).run(step, layer_index, 0);
    if (step.live_rows > 0) feed_forward_block(step, layer);
    return;
  }
  embed(step);
  step.live_rows = step.shape.output_rows;
  if (step.live_rows > 0) write_logits(step, trunk_ending(step.model), {});
}

}  // namespace

Decoder::Decoder(pl_pool& pool, const pl_model& model, const pl_limits& limits)
    : pool_(pool),
      model_(model),
      limits_(limits),
      kinds_(model, limits, pool.size()),
      cache_(model, limits, kinds_),
      states_(model, limits, kinds_),
      workers_(pool.size()) {}

bool Decoder::allocate() {
  // A first pass measures, and a second one lays out the memory.
  const auto place = [&](int node, auto lay_out_all) {
    Arena measured(nullptr);
    lay_out_all(measured);
    regions_.push_back(pool_.allocate(node, measured.used()));
    Arena arena(regions_.back().data());
    lay_out_all(arena);
    return regions_.back().data() != nullptr;
  };
  for (int worker = 0; worker < pool_.size(); worker++) {
    const auto lay_out_worker = [&](Arena& arena) {
      lay_out(model_, limits_, kinds_, arena, workers_[worker]);
      kinds_.lay_out_worker(arena, worker);
    };
    if (!place(pool_.node_of(worker), lay_out_worker)) return false;
  }
  const auto lay_out_shared = [&](Arena& arena) {
    lay_out(model_, limits_, kinds_, arena, shared_);
    kinds_.lay_out_shared(arena);
  };
  constexpr int kInterleaved = -1;
  return place(kInterleaved, lay_out_shared) && cache_.allocate(pool_) && states_.allocate(pool_);
}

// Gives each token of the batch its row.
StepShape Decoder::arrange(const pl_batch& batch) {
  StepShape shape = {};
  const auto add_segment = [&](const pl_sequence& sequence, Span tokens) {
    if (tokens.empty()) return;
    PL_CHECK(shape.segments < 2 * limits_.sequences && shape.rows + tokens.size() <= limits_.tokens);
    Segment& segment = shared_.segments[shape.segments];
    segment.row = shape.rows;
    segment.count = tokens.size();
    segment.position = sequence.position + tokens.begin;
    segment.first_new_position = sequence.position;
    segment.tokens = sequence.tokens + tokens.begin;
    std::copy(sequence.pages, sequence.pages + PL_KV_POOLS, segment.pages);
    std::fill_n(shared_.segment_of_row + shape.rows, segment.count, shape.segments);
    shape.rows += segment.count;
    shape.segments++;
  };

  for (int i = 0; i < batch.count; i++) {
    const pl_sequence& sequence = batch.sequences[i];
    shared_.sequences[i] = {&sequence, 0, shape.rows};
    add_segment(sequence, {sequence.count - sequence.outputs, sequence.count});
  }
  shape.output_rows = shape.rows;
  shape.output_segments = shape.segments;
  for (int i = 0; i < batch.count; i++) {
    const pl_sequence& sequence = batch.sequences[i];
    shared_.sequences[i].first_row = shape.rows;
    add_segment(sequence, {0, sequence.count - sequence.outputs});
  }
  shape.sequences = batch.count;

  if (batch.draft_head) {
    shape.first_layer = model_.trunk_layers + batch.draft_head - 1;
    shape.pruned_layer = shape.first_layer;
  } else {
    shape.pruned_layer = has_draft_heads(model_) ? -1 : model_.trunk_layers - 1;  // they read every hidden state
  }
  return shape;
}

bool Decoder::step(const pl_batch& batch, const int32_t* cancel) {
  const StepShape shape = arrange(batch);
  layer_limit_ = model_.trunk_layers;
  const auto job = [&](Worker& worker) {
    Step step(model_, cache_, states_, shared_, workers_.data(), worker, shape, batch.timed);
    if (batch.rehearsal) return rehearse(step, kinds_, batch.rehearsal - 1);
    batch.draft_head ? draft(step, batch) : compute(step, batch, cancel);
    if (batch.timed) step.wait_for_team();  // the pool's own barrier would leave the last phase's wait uncounted
  };
  if (batch.rehearsal) {
    pool_.rehearse(batch.team, job);
  } else {
    pool_.run(batch.team, job);
  }
  first_stamp_ += model_.layer_count;
  return layer_limit_ == model_.trunk_layers;
}

// Cancelling. All workers must stop before the same layer, or the others would wait at a barrier for ever. They cannot
// each read the flag, which may change between two readings. So only worker 0 reads it, as it begins a layer, and sets
// the limit to the *next* layer. Others who begin this same layer go on whichever limit they see. And nobody begins the
// next layer without passing a barrier of this one together with worker 0, after which all see the new limit.
bool Decoder::may_begin_layer(const Step& step, int index, const int32_t* cancel) {
  if (index >= layer_limit_.load(std::memory_order_relaxed)) return false;
  if (step.worker.id == 0) {
    layers_begun_.fetch_add(1, std::memory_order_relaxed);
    if (__atomic_load_n(cancel, __ATOMIC_RELAXED)) layer_limit_.store(index + 1, std::memory_order_relaxed);
  }
  return true;
}

void Decoder::compute(Step& step, const pl_batch& batch, const int32_t* cancel) {
  embed(step);
  for (int index = 0; index < model_.trunk_layers; index++) {
    if (!may_begin_layer(step, index, cancel)) return;
    kinds_.of(model_.layers[index]).run(step, index, first_stamp_ + index);
    if (step.live_rows == 0) return;
    feed_forward_block(step, model_.layers[index]);
  }
  const Rows out = {batch.logits, size_t(batch.logits_stride)};
  if (batch.hidden) {
    write_hidden_states(step, out);
  } else {
    write_logits(step, trunk_ending(model_), out);
  }
}

void Decoder::draft(Step& step, const pl_batch& batch) {
  const int index = step.shape.first_layer;
  const pl_layer& layer = model_.layers[index];
  const pl_draft_head& head = model_.draft_heads[batch.draft_head - 1];
  join_inputs(step, head);
  kinds_.of(layer).run(step, index, first_stamp_ + index);
  if (step.live_rows == 0) return;
  feed_forward_block(step, layer);
  const Ending ending = {{layer.feed_forward.post_norm, model_.output_connection, head.output_norm}, head.output};
  write_logits(step, ending, {batch.logits, size_t(batch.logits_stride)});
}

}  // namespace pl::PL_ISA
