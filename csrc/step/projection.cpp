#include "step/projection.h"

#include "runtime/guard.h"

namespace pl::PL_ISA {
namespace {

// A queue of whole tiles leaves workers up to one tile apart, so it needs at least this many for each of them.
constexpr int kQueuedTiles = 8;

// Which of a kAccumulate job's tokens add to these rows of the step.
Span tokens_within(const Job& job, Span rows) {
  if (!job.routed_rows) return rows.shifted(-job.first).within({0, job.tokens});
  const auto tokens_before = [&](int row) {
    return int(std::lower_bound(job.routed_rows, job.routed_rows + job.tokens, row) - job.routed_rows);
  };
  return {tokens_before(rows.begin), tokens_before(rows.end)};
}

}  // namespace

Job Projection::job(Job::Epilogue epilogue, const pl_matrix* matrix, const Inputs& inputs, Rows out, float parameter) {
  Job job;
  job.epilogue = epilogue;
  job.parameter = parameter;
  job.weights = Weights(matrix);
  job.inputs = &inputs;
  job.out = out;
  return job;
}

void Projection::add(const Job& job) {
  PL_CHECK(size_t(count_) < step_.mine.max_jobs && job.tokens <= kMaxTokenGroup);
  jobs_[count_++] = job;
}

void Projection::add_groups(Job job, int rows) {
  const float* const factors = job.factors;
  job.group_size = job.inputs->group_size;
  for (job.first = 0; job.first < rows; job.first += job.group_size) {
    job.tokens = min(job.group_size, rows - job.first);
    if (factors) job.factors = factors + job.first;
    add(job);
  }
}

int64_t Projection::tile_cost(Span jobs) const {
  int64_t cost = 0;
  for (const Job* job = jobs_ + jobs.begin; job < jobs_ + jobs.end; job++) {
    const int64_t up = superblock_cost(step_.model, job->up, job->tokens);
    cost += (superblock_cost(step_.model, job->weights, job->tokens) + up) * job->superblocks();
  }
  return cost;
}

// At worst a worker starts early in the widest job's rows, and spills each later superblock apart. It spills one sum
// for each later job of the tile, and up to three more for an `up` and for the start of its last tile.
bool Projection::fits_spill() const {
  size_t widest = 0;
  size_t sums = 3 * kMaxTokenGroup;
  for (const Job* job = jobs_; job < jobs_ + count_; job++) {
    widest = max(widest, size_t(job->tokens) * job->superblocks());
    if (summed()) sums += job->tokens;
  }
  return (widest + sums) * 2 * step_.model.panel_rows <= step_.mine.spill.max_products;
}

// Calls visit(tile), until it gives false, for this worker's tiles in a stretch. Later calls with the same cursor must
// be for later stretches.
template <class Visit>
void Projection::each_tile(Stretch stretch, Cursor& cursor, Visit visit) const {
  if (stretch.begin == stretch.end) return;
  while (cursor.job < count_) {
    const Span jobs = jobs_of_tile(cursor.job);
    const Weights& weights = jobs_[cursor.job].weights;
    const int64_t cost = tile_cost(jobs);
    const int tiles = tiles_of(jobs_[cursor.job]);
    const int64_t end = cursor.origin + tiles * cost;
    if (end > stretch.begin) {
      // Unshared tiles go by their middle. Otherwise a worker has a part in every tile that its stretch touches.
      const Span touched = {int(max<int64_t>(0, stretch.begin - cursor.origin) / cost),
                            int((min(end, stretch.end) - cursor.origin + cost - 1) / cost)};
      const Span mine = sharing_ == Sharing::kNone ? stretch.items(cursor.origin, cost, tiles) : touched;
      const int node = step_.worker.node;
      for (int index = mine.begin; index < mine.end; index++) {
        const int panel = weights.first_panel(node) + 2 * index;
        Tile tile;
        tile.jobs = jobs;
        tile.panels = {panel, min(panel + 2, weights.first_panel(node + 1))};
        tile.line = {cursor.origin + index * cost, cursor.origin + (index + 1) * cost};
        if (!visit(tile)) return;
      }
      if (end >= stretch.end) return;
    }
    cursor.job = jobs.end;
    cursor.origin = end;
  }
}

// The rows of the step for which this worker computes a tile of the down projection.
Span Projection::rows_of(const Tile& tile, Stretch stretch) const {
  if (sharing_ != Sharing::kByTokens) return {0, step_.live_rows};
  const int64_t cost = tile.line.end - tile.line.begin;
  const auto row_at = [&](int64_t point) {
    return int(std::clamp<int64_t>(point - tile.line.begin, 0, cost) * step_.live_rows / cost);
  };
  return {row_at(stretch.begin), row_at(stretch.end)};
}

// Calls visit(task), until it gives false, for this worker's part of a tile. Gives false if it was stopped.
template <class Visit>
bool Projection::each_task(const Tile& tile, Stretch stretch, Visit visit) const {
  const bool first_owner = stretch.begin <= tile.line.begin;
  const bool shared = sharing_ == Sharing::kBySuperblocks && !(first_owner && stretch.end >= tile.line.end);
  const Span rows = rows_of(tile, stretch);
  int64_t origin = tile.line.begin;
  for (const Job* job = jobs_ + tile.jobs.begin; job < jobs_ + tile.jobs.end; job++) {
    Task task;
    task.job = job;
    task.panels = tile.panels;
    task.tokens = sharing_ == Sharing::kByTokens ? tokens_within(*job, rows) : Span{0, job->tokens};
    for (const bool up : {false, true}) {
      if (up && job->epilogue != Job::kGated) break;
      task.up = up;
      task.superblocks = {0, job->superblocks()};
      if (shared) {
        const int64_t cost = superblock_cost(step_.model, task.weights(), job->tokens);
        task.superblocks = stretch.items(origin, cost, job->superblocks());
        origin += cost * job->superblocks();
        // The first jobs of a sum can go straight to the outputs: everything that is spilled comes after them.
        task.spilled = !(first_owner && summed() && task.superblocks.size() == job->superblocks());
      }
      if (!task.superblocks.empty() && !task.tokens.empty() && !visit(task)) return false;
    }
  }
  return true;
}

void Projection::plan() {
  Worker& worker = step_.worker;
  int64_t total = 0;
  int64_t largest_tile = 1;
  for (int job = 0; job < count_; job = jobs_of_tile(job).end) {
    const int64_t cost = tile_cost(jobs_of_tile(job));
    total += cost * tiles_of(jobs_[job]);
    largest_tile = max(largest_tile, cost);
  }

  if (step_.wants_queue() && total >= largest_tile * kQueuedTiles * worker.node_size) {
    deal_ = Deal::queued(total, largest_tile, worker);
  } else {
    deal_ = Deal::fixed(total, worker);
    sharing_ = fits_spill() ? Sharing::kBySuperblocks : summed() ? Sharing::kByTokens : Sharing::kNone;
  }

  PrefetchList& prefetch = worker.waiter.prefetch;
  prefetch.clear();
  if (!worker.waiter.spin) return;
  const auto list_weights = [&](const Task& task) {
    const Panels panels = task_weights(task, worker.node);
    return prefetch.add(panels.data, panels.bytes) &&
           (panels.count == 1 || prefetch.add(panels.data + panels.stride, panels.bytes));
  };
  const Stretch first = deal_.first_stretch(worker);
  Cursor cursor;
  each_tile(first, cursor, [&](const Tile& tile) { return each_task(tile, first, list_weights); });
}

void Projection::run() {
  step_.worker.waiter.prefetch.clear();
  TaskRunner runner(step_, phase_);
  const auto submit = [&](const Task& task) {
    runner.submit(task);
    return true;
  };

  Spill::Header& header = *step_.mine.spill.header;
  Tile shared_tiles[2];
  int shared_count = 0;
  Cursor cursor;
  deal_.each_stretch(step_.worker, [&](Stretch stretch) {
    each_tile(stretch, cursor, [&](const Tile& tile) {
      if (summed()) zero_outputs(tile, stretch);
      const int first_record = runner.spilled_tasks();
      each_task(tile, stretch, submit);
      const bool began_earlier = tile.line.begin < stretch.begin;
      if (sharing_ == Sharing::kBySuperblocks && (began_earlier || tile.line.end > stretch.end)) {
        Span& records = began_earlier ? header.records_of_earlier_tile : header.records_of_later_tile;
        records = {first_record, runner.spilled_tasks()};
        PL_CHECK(shared_count < 2);
        shared_tiles[shared_count++] = tile;
      }
      return true;
    });
  });
  runner.flush();
  for (int i = 0; i < shared_count && !step_.worker.rehearsal; i++) finish_shared(shared_tiles[i], runner);
  step_.end_phase(phase_);
}

void Projection::zero_outputs(const Tile& tile, Stretch stretch) const {
  const bool later_owner = sharing_ == Sharing::kBySuperblocks && tile.line.begin < stretch.begin;
  if (later_owner || step_.worker.rehearsal) return;
  const Span rows = rows_of(tile, stretch);
  for (int row = rows.begin; row < rows.end; row++) {
    float* const out = jobs_[0].out[row];
    for (int panel = tile.panels.begin; panel < tile.panels.end; panel++) store(out + panel * kLanes, VF{});
  }
}

// Reports this worker's part of a shared tile as done. If it was the last, this worker adds up all the parts.
void Projection::finish_shared(const Tile& tile, TaskRunner& runner) const {
  const auto spill_of = [&](int rank) -> const Spill& {
    return step_.all_scratch[step_.worker.node_members[rank]].spill;
  };
  const Span owners = {deal_.owner(tile.line.begin), deal_.owner(tile.line.end - 1) + 1};
  std::atomic<int>& arrived = spill_of(owners.begin).header->arrived;
  if (arrived.fetch_add(1, std::memory_order_acq_rel) + 1 < owners.size()) return;
  arrived.store(0, std::memory_order_relaxed);

  for (int rank = owners.begin; rank < owners.end; rank++) {
    const Spill& spill = spill_of(rank);
    const Span records =
        rank == owners.begin ? spill.header->records_of_later_tile : spill.header->records_of_earlier_tile;
    for (int i = records.begin; i < records.end; i++) {
      // The other worker may already be listing the next phase's jobs, so the record's job is looked up in this one's.
      Spill::Record record = spill.records[i];
      record.task.job = jobs_ + (record.task.job - step_.all_scratch[step_.worker.node_members[rank]].jobs);
      runner.add_spilled(record);
    }
  }
}

void project_block_output(Step& step, const pl_matrix* matrix, Rows in) {
  const Inputs inputs = step.plan_inputs(step.live_rows, {matrix});
  Projection output(step, PL_PHASE_OUTPUT);
  output.add_plain(matrix, inputs, step.shared.block_output, step.live_rows);
  output.plan();
  step.wait_for_team();
  step.quantize_rows(in, step.live_rows, inputs);
  step.end_row_work();
  output.run();
}

}  // namespace pl::PL_ISA
