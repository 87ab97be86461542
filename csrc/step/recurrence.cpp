// Its phases: the projections of the layer's input, the recurrence, and the output projection.
#include "step/recurrence.h"

#include "kernels/rows.h"
#include "step/projection.h"
#include "step/recurrence_phase.h"

namespace pl::PL_ISA {

Recurrence::Recurrence(const pl_model& model, const pl_limits& limits, int workers)
    : tokens_(limits.tokens), own_(workers) {
  each_layer_of(model, PL_RECURRENCE, [&](const pl_layer& whole_layer) {
    const pl_recurrence& layer = whole_layer.recurrence;
    shared_.qkv.cover(layer.qkv);
    shared_.gate.cover(layer.gate);
    shared_.beta.cover(layer.beta);
    shared_.alpha.cover(layer.alpha);
    shared_.results.width = max(shared_.results.width, layer.output->columns);
    head_size_ = max(head_size_, layer.head_size);
    entry_size_ = max(entry_size_, StateLayout(layer).entry_size());
  });
}

StateShare Recurrence::state_share(const pl_layer& layer) const {
  const StateLayout layout(layer.recurrence);
  return {layer.recurrence.key_heads, layout.total() * sizeof(float), layout.entry_size() * sizeof(float)};
}

MatmulNeeds Recurrence::matmul_needs(const pl_layer& whole_layer) const {
  const pl_recurrence& layer = whole_layer.recurrence;
  constexpr int kInputJobs = 4;  // of project_input()
  return {{layer.qkv, layer.gate, layer.beta, layer.alpha, layer.output}, kInputJobs};
}

void Recurrence::lay_out_shared(Arena& arena) {
  for (SizedRows* rows : {&shared_.qkv, &shared_.gate, &shared_.beta, &shared_.alpha, &shared_.results}) {
    arena.take(*rows, tokens_, rows->width);
  }
}

void Recurrence::lay_out_worker(Arena& arena, int worker) {
  Own& own = own_[worker];
  arena.take(own.heads, kBlockTokens * 2 * head_size_);
  arena.take(own.tokens, kBlockTokens);
  arena.take(own.strip, head_size_ * kStripColumns);
  arena.take(own.zeros, max(head_size_ * kStripColumns, entry_size_));
}

void Recurrence::project_input(Step& step, int layer_index) const {
  const pl_recurrence& layer = step.model.layers[layer_index].recurrence;
  const Inputs inputs = step.plan_inputs(step.shape.rows, {layer.qkv, layer.gate, layer.beta, layer.alpha});
  Projection projection(step, PL_PHASE_QKV);
  projection.add_plain(layer.qkv, inputs, shared_.qkv, step.shape.rows);
  projection.add_plain(layer.gate, inputs, shared_.gate, step.query_rows(layer_index));
  projection.add_plain(layer.beta, inputs, shared_.beta, step.shape.rows);
  projection.add_plain(layer.alpha, inputs, shared_.alpha, step.shape.rows);
  projection.plan();
  step.begin_layer(layer_index, inputs);
  projection.run();
}

// A head's norm needs all its strips, which several workers may have computed. So the norm and the gate are applied
// here, to the heads of each piece that is quantized.
void Recurrence::project_output(Step& step, const pl_recurrence& layer) const {
  const Inputs inputs = step.plan_inputs(step.live_rows, {layer.output});
  Projection output(step, PL_PHASE_OUTPUT);
  output.add_plain(layer.output, inputs, step.shared.block_output, step.live_rows);
  output.plan();
  step.wait_for_team();

  const int size = layer.head_size;
  const ProjectedHeads projected = {layer, shared_};
  step.each_row_piece(step.live_rows, inputs.width, [&](int row, Span columns) {
    if (!step.do_row_work(2 * columns.size())) return;
    for (int at = columns.begin; at < columns.end; at += size) {
      float* const head = step.mine.row + at;
      rms_norm(shared_.results[row] + at, layer.norm, size, step.model.epsilon, head);
      const float* const z = projected.z(row, at / size);
      for (int i = 0; i < size; i += kLanes) {
        const VF gate = load<VF>(z + i);
        store(head + i, load<VF>(head + i) * (gate * sigmoid(gate)));
      }
    }
    quantize_piece(step.mine.row, row, columns, inputs);
  });
  step.end_row_work();
  output.run();
}

void Recurrence::run(Step& step, int layer_index, uint32_t) const {
  project_input(step, layer_index);
  step.drop_unneeded_rows(layer_index);
  step.wait_for_team();
  run_recurrence(step, layer_index, shared_, own_[step.worker.id]);
  if (step.live_rows > 0) project_output(step, step.model.layers[layer_index].recurrence);
}

}  // namespace pl::PL_ISA
