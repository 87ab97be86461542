#include "step/step.h"

#include <utility>

#include "kernels/rows.h"
#include "runtime/guard.h"
#include "step/streams.h"

namespace pl::PL_ISA {

void quantize_piece(const float* values, int row, Span columns, const Inputs& inputs) {
  for (const InputKind kind : kAllInputKinds) {
    if (!inputs.data[kind]) continue;
    quantize_row(values + columns.begin, columns.size(), inputs.token(kind, row).from(columns.begin / kSuperblock, 0));
  }
}

Step::Step(const pl_model& model, const KvCache& cache, const StateStore& states, const SharedScratch& shared,
           const WorkerScratch* all_scratch, Worker& worker, StepShape shape, bool timed)
    : model(model),
      cache(cache),
      states(states),
      shared(shared),
      all_scratch(all_scratch),
      mine(all_scratch[worker.id]),
      worker(worker),
      shape(shape),
      replicated(shape.rows <= kReplicatedTokens),
      rows(replicated ? all_scratch[worker.group_leader].rows : shared.rows),
      live_rows(shape.rows),
      live_segments(shape.segments),
      timed_(timed) {
  nanoseconds_since_mark();
}

void Step::fill_rope_tables(int row) const {
  for (int i = 0; i < model.rope_count; i++) {
    rope_table(model.ropes[i], position_of(row), rows.rope[row] + i * PL_MAX_HEAD_SIZE);
  }
}

void Step::rotate(int rope, int row, float* elements) const {
  apply_rope(model.ropes[rope], rope_table_of(rope, row), elements);
}

NodePlace Step::node_place() const {
  NodePlace place;
  place.node = worker.node;
  place.nodes = model.nodes;
  place.ranks = Span{0, worker.node_size}.shifted(worker.rank - worker.node_rank);
  place.team_size = worker.team_size;
  place.kv_by_head = cache.by_head();
  return place;
}

void Step::begin_layer(int layer_index, const Inputs& inputs) {
  const pl_layer& layer = model.layers[layer_index];
  const bool first = layer_index == 0;
  if (!first || model.streams) wait_for_team();
  const bool follows_layer = layer_index > shape.first_layer;
  const float* const post_norm = follows_layer ? model.layers[layer_index - 1].feed_forward.post_norm : nullptr;
  normalize({post_norm, layer.attention_connection, layer.attention_norm, first}, inputs);
}

int Step::query_rows(int layer_index) const {
  return layer_index == shape.pruned_layer ? shape.output_rows : shape.rows;
}

void Step::drop_unneeded_rows(int layer_index) {
  if (layer_index != shape.pruned_layer) return;
  live_rows = shape.output_rows;
  live_segments = shape.output_segments;
}

int64_t Step::nanoseconds_since_mark() {
  if (!timed_) return 0;
  const Clock::time_point before = std::exchange(mark_, Clock::now());
  return std::chrono::nanoseconds(mark_ - before).count();
}

void Step::count(int phase, int64_t bytes, int64_t operations, int64_t cost) const {
  pl_tally& tally = mine.tallies[phase];
  tally.bytes += bytes;
  tally.operations += operations;
  tally.cost += cost;
}

void Step::end_phase(int phase) {
  mine.tallies[phase].busy_ns += nanoseconds_since_mark();
  last_phase_ = phase;
}

void Step::wait_for_team() {
  pl_tally& tally = mine.tallies[last_phase_];
  tally.busy_ns += nanoseconds_since_mark();
  worker.wait_for_team();
  tally.wait_ns += nanoseconds_since_mark();
  tally.barriers++;
}

Span Step::my_part(int count) const {
  if (replicated) return even_part(count, worker.group_rank, worker.group_size);
  return even_part(count, worker.rank, worker.team_size);
}

bool Step::do_row_work(int floats) const {
  count(PL_PHASE_ROWS, 0, 0, int64_t(floats) * sizeof(float));
  return !worker.rehearsal;
}

void Step::end_row_work() {
  if (replicated) worker.wait_for_group();
  end_phase(PL_PHASE_ROWS);
  if (!replicated) wait_for_team();
}

Inputs Step::plan_inputs(int count, std::initializer_list<const pl_matrix*> readers) const {
  Inputs inputs;
  // Token groups of equal size, in whole tiles of the micro-kernel.
  const int groups = ceil_div(count, kMaxTokenGroup);
  inputs.group_size = groups <= 1 ? max(count, 1) : round_up(ceil_div(count, groups), kTile);
  for (const pl_matrix* matrix : readers) {
    if (!matrix) continue;
    const InputKind kind = find_format(matrix->type)->input;
    inputs.data[kind] = rows.inputs.data[kind];
    inputs.width = matrix->columns;
    PL_CHECK(inputs.group(kind, round_up(count, inputs.group_size), 0).data <=
             inputs.data[kind] + rows.inputs.bytes[kind]);
  }
  return inputs;
}

void Step::quantize_rows(Rows values, int count, const Inputs& inputs) const {
  each_row_piece(count, inputs.width, [&](int row, Span columns) {
    if (do_row_work(columns.size())) quantize_piece(values[row], row, columns, inputs);
  });
}

void Step::advance_residual(const Junction& junction, int row, Span columns) const {
  if (model.streams) return merge_streams(*this, junction.connection, row, columns);
  if (junction.first || !do_row_work(columns.size())) return;
  const float* const post_norm = junction.post_norm;
  const float* output = shared.block_output[row] + columns.begin;
  if (post_norm) {
    const float scale = inverse_rms(shared.block_output[row], model.width, model.epsilon);
    scale_and_weigh(output, scale, post_norm + columns.begin, columns.size(), mine.row);
    output = mine.row;
  }
  add_scaled(rows.residual[row] + columns.begin, output, model.residual_scale, columns.size());
}

void Step::normalize_piece(Rows values, int row, Span columns, const float* norm, const Inputs& inputs) const {
  if (!do_row_work(columns.size())) return;
  const float scale = inverse_rms(values[row], inputs.width, model.epsilon);
  scale_and_weigh(values[row] + columns.begin, scale, norm + columns.begin, columns.size(), mine.row + columns.begin);
  quantize_piece(mine.row, row, columns, inputs);
}

void Step::quantize_normalized(Rows values, const float* norm, const Inputs& inputs) const {
  each_row_piece(live_rows, inputs.width,
                 [&](int row, Span columns) { normalize_piece(values, row, columns, norm, inputs); });
}

void Step::normalize(const Junction& junction, const Inputs& inputs) {
  if (model.streams) update_streams(*this, junction.connection, junction.first);
  if (replicated) {
    // There may be fewer rows than workers, so rows are cut. Each worker then fetches only a slice of the block's
    // output from the rest of the machine, and the sum of squares, which needs the whole row, reads the group's own
    // cache.
    each_row_piece(live_rows, model.width, [&](int row, Span columns) { advance_residual(junction, row, columns); });
    worker.wait_for_group();
    quantize_normalized(rows.residual, junction.norm, inputs);
  } else {
    const Span my_rows = my_part(live_rows);
    for (int row = my_rows.begin; row < my_rows.end; row++) {
      advance_residual(junction, row, {0, model.width});
      normalize_piece(rows.residual, row, {0, model.width}, junction.norm, inputs);
    }
  }
  end_row_work();
}

}  // namespace pl::PL_ISA
