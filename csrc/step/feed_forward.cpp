// The feed-forward block of a layer. A token's result is the shared MLP's, plus its experts' in ascending order.
//
// Its phases: the router, together with the shared MLP's gate and up, which need no routing; the experts' gate and up;
// and all the down matrices. A dense layer has only a shared MLP, and no router phase.
#include "kernels/router.h"
#include "kernels/rows.h"
#include "runtime/guard.h"
#include "step/projection.h"

namespace pl::PL_ISA {
namespace {

Job gate_and_up(const pl_mlp& mlp, const Inputs& inputs, Rows out) {
  Job job = Projection::job(Job::kGated, mlp.gate, inputs, out, mlp.clamp);
  job.up = Weights(mlp.up);
  job.activation = mlp.activation;
  return job;
}

// One row of weights is too little for a matmul, so this reads the layer's input from the residual stream.
float shared_weight(const Step& step, const pl_feed_forward& layer, int row) {
  const pl_model& model = step.model;
  rms_norm(step.rows.residual[row], layer.norm, model.width, model.epsilon, step.mine.row);
  return sigmoid(splat(dot(step.mine.row, layer.shared_gate, model.width)))[0];
}

void choose_all_experts(Step& step, const pl_feed_forward& layer) {
  const int experts = layer.router->rows;
  const Span rows = step.my_part(step.live_rows);
  for (int row = rows.begin; row < rows.end; row++) {
    if (!step.do_row_work(experts * layer.used)) continue;
    if (layer.shared_gate) step.rows.shared_weights[row] = shared_weight(step, layer, row);
    memcpy(step.mine.row, step.shared.router_logits[row], round_up(experts, kLanes) * sizeof(float));
    const Segment& segment = step.segment_of(row);
    choose_experts(layer, segment.tokens[row - segment.row], step.mine.row, step.mine.spare_row,
                   step.rows.experts + row * layer.used, step.rows.expert_weights + row * layer.used);
  }
  step.end_row_work();
}

// A rehearsal has no logits, and routes at random: a token's experts are evenly spaced from one that a hash picks.
int rehearsed_expert(const pl_feed_forward& layer, int pair) {
  uint32_t hash = (pair / layer.used + 1) * 0x9e3779b9u;
  hash = (hash ^ hash >> 15) * 0x85ebca6bu;
  const int experts = layer.router->rows;
  return int(((hash >> 13) + pair % layer.used * (experts / layer.used)) % experts);
}

// A counting sort of the (token, expert) pairs. Each worker makes its own, which costs less than a barrier to share
// one.
void sort_by_expert(const Step& step, const pl_feed_forward& layer) {
  const int experts = layer.router->rows;
  const int pairs = step.live_rows * layer.used;
  const auto expert_of = [&](int pair) {
    return step.worker.rehearsal ? rehearsed_expert(layer, pair) : step.rows.experts[pair];
  };
  // `ends` first holds where each expert's pairs start. Placing a pair advances that, and so leaves it at their end.
  int32_t* const ends = step.mine.expert_ends;
  memset(ends, 0, (experts + 1) * sizeof *ends);
  for (int pair = 0; pair < pairs; pair++) ends[expert_of(pair) + 1]++;
  for (int expert = 0; expert < experts; expert++) ends[expert + 1] += ends[expert];
  for (int row = 0; row < step.live_rows; row++) {
    for (int pair = row * layer.used; pair < (row + 1) * layer.used; pair++) {
      const int place = ends[expert_of(pair)]++;
      step.mine.routed_rows[place] = row;
      step.mine.routed_factors[place] = step.rows.expert_weights[pair];
    }
  }
}

// Calls visit(expert, span of the sorted pairs) for each token group of each expert that was chosen.
template <class Visit>
void each_expert_group(const Step& step, const pl_feed_forward& layer, Visit visit) {
  int begin = 0;
  for (int expert = 0; expert < layer.router->rows; expert++) {
    const int count = step.mine.expert_ends[expert] - begin;
    const int groups = ceil_div(count, kMaxTokenGroup);
    for (int group = 0; group < groups; group++) visit(expert, even_part(count, group, groups).shifted(begin));
    begin += count;
  }
}

void add_expert_jobs(const Step& step, const pl_feed_forward& layer, Job job, Projection& projection) {
  each_expert_group(step, layer, [&](int expert, Span pairs) {
    job.expert = expert;
    job.first = pairs.begin;
    job.tokens = pairs.size();
    job.group_size = pairs.size();
    job.routed_rows = step.mine.routed_rows + pairs.begin;
    job.factors = step.mine.routed_factors + pairs.begin;
    projection.add(job);
  });
}

// The inputs of the experts' down matrices: a row for each sorted pair, in the experts' own token groups.
Inputs plan_routed_inputs(const Step& step, const pl_feed_forward& layer) {
  Inputs inputs;
  if (!layer.router) return inputs;
  const InputKind kind = find_format(layer.routed.down->type)->input;
  const InputBuffers& buffers = step.rows.routed_inputs;
  inputs.data[kind] = buffers.data[kind];
  inputs.width = layer.routed.down->columns;
  PL_CHECK(inputs.group(kind, step.live_rows * layer.used, 0).data <= buffers.data[kind] + buffers.bytes[kind]);
  return inputs;
}

void quantize_routed(const Step& step, const pl_feed_forward& layer, const Inputs& inputs) {
  const InputKind kind = find_format(layer.routed.down->type)->input;
  each_expert_group(step, layer, [&, mine = step.my_part(step.live_rows * layer.used)](int, Span pairs) {
    const Activations group = inputs.group(kind, pairs.begin, pairs.size());
    const Span my_pairs = pairs.within(mine);
    for (int pair = my_pairs.begin; pair < my_pairs.end; pair++) {
      if (!step.do_row_work(inputs.width)) continue;
      quantize_row(step.shared.routed_hidden[pair], inputs.width, group.from(0, pair - pairs.begin));
    }
  });
}

void project_up(Step& step, const pl_layer& whole_layer) {
  const pl_feed_forward& layer = whole_layer.feed_forward;
  const SharedScratch& shared = step.shared;
  const Inputs inputs = step.plan_inputs(
      step.live_rows, {layer.router, layer.shared.gate, layer.shared.up, layer.routed.gate, layer.routed.up});

  Projection unrouted(step, layer.router ? PL_PHASE_ROUTER : PL_PHASE_GATE_UP);
  if (layer.router) {
    unrouted.add_groups(Projection::job(Job::kStore, layer.router, inputs, shared.router_logits), step.live_rows);
  }
  if (layer.shared.gate) unrouted.add_groups(gate_and_up(layer.shared, inputs, shared.hidden), step.live_rows);
  unrouted.plan();
  step.wait_for_team();
  step.normalize({whole_layer.attention_post_norm, whole_layer.feed_forward_connection, layer.norm}, inputs);
  unrouted.run();
  if (!layer.router) return;

  step.wait_for_team();
  choose_all_experts(step, layer);
  sort_by_expert(step, layer);
  Projection routed(step, PL_PHASE_GATE_UP);
  add_expert_jobs(step, layer, gate_and_up(layer.routed, inputs, shared.routed_hidden), routed);
  routed.plan();
  routed.run();
}

void project_down(Step& step, const pl_feed_forward& layer) {
  const Rows out = step.shared.block_output;
  const Inputs shared_inputs = step.plan_inputs(step.live_rows, {layer.shared.down});
  const Inputs routed_inputs = plan_routed_inputs(step, layer);

  Projection down(step, PL_PHASE_DOWN);
  if (layer.shared.down) {
    Job job = Projection::job(Job::kAccumulate, layer.shared.down, shared_inputs, out);
    if (layer.shared_gate) job.factors = step.rows.shared_weights;
    down.add_groups(job, step.live_rows);
  }
  if (layer.router) {
    add_expert_jobs(step, layer, Projection::job(Job::kAccumulate, layer.routed.down, routed_inputs, out), down);
  }
  down.plan();
  step.wait_for_team();

  if (layer.shared.down) step.quantize_rows(step.shared.hidden, step.live_rows, shared_inputs);
  if (layer.router) quantize_routed(step, layer, routed_inputs);
  step.end_row_work();
  down.run();
}

}  // namespace

void feed_forward_block(Step& step, const pl_layer& layer) {
  project_up(step, layer);
  project_down(step, layer.feed_forward);
}

}  // namespace pl::PL_ISA
