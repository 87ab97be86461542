// One worker's view of a step: one forward pass over a batch. Every worker of the team runs the same code from top to
// bottom, and takes its own part of each phase. All must pass the same barriers, so a branch around one may depend only
// on what every worker sees alike.
#pragma once

#include <chrono>
#include <initializer_list>

#include "plan/attention_plan.h"
#include "step/kv_cache.h"
#include "step/scratch.h"
#include "step/state_store.h"

namespace pl::PL_ISA {

// What lies before a block, or before the output head.
struct Junction {
  const float* post_norm;  // of the block before
  const pl_hyper_connection& connection;
  const float* norm;
  bool first = false;  // only the embedding comes before it
};

class Step {
 public:
  Step(const pl_model& model, const KvCache& cache, const StateStore& states, const SharedScratch& shared,
       const WorkerScratch* all_scratch, Worker& worker, StepShape shape, bool timed);

  const pl_model& model;
  const KvCache& cache;
  const StateStore& states;
  const SharedScratch& shared;
  const WorkerScratch* const all_scratch;  // by worker id
  const WorkerScratch& mine;
  Worker& worker;
  const StepShape shape;
  const bool replicated;  // see kReplicatedTokens
  const RowBuffers& rows;

  // The rows and segments whose results are still needed: in the last layer, only those that get logits.
  int live_rows, live_segments;

  // A queue evens out workers of different speeds. It is worth its atomic operations in the long phases of a prompt,
  // and in any phase if only a few workers share it.
  bool wants_queue() const { return !replicated || worker.team_size <= kFewWorkers; }

  const Segment& segment_of(int row) const { return shared.segments[shared.segment_of_row[row]]; }
  int position_of(int row) const { return segment_of(row).position + row - segment_of(row).row; }

  void fill_rope_tables(int row) const;
  // Applies one of the model's ropes, at a row's position.
  void rotate(int rope, int row, float* elements) const;
  const float* rope_table_of(int rope, int row) const { return rows.rope[row] + rope * PL_MAX_HEAD_SIZE; }

  NodePlace node_place() const;

  // ---- The start of a layer ----

  // Waits for the layer before, adds its result to the residual stream, and makes the attention's norm the `inputs`.
  void begin_layer(int layer_index, const Inputs& inputs);
  // Of the last layer, tokens that get no logits need only their KV, for the tokens after them. The first gives how
  // many rows need more, and the second makes those the live rows.
  int query_rows(int layer_index) const;
  void drop_unneeded_rows(int layer_index);

  // ---- Phases ----

  // Counts work in a phase. `cost` is its estimated time, in the time that reading one byte of weights takes.
  void count(int phase, int64_t bytes, int64_t operations, int64_t cost) const;
  // Charges the time since the last mark to a phase. Its results are visible to others only after wait_for_team().
  void end_phase(int phase);
  void wait_for_team();

  // ---- Row work: divided among the team or, in a replicated step, within each L3 group ----

  Span my_part(int count) const;
  // Counts row work on so many floats, and gives whether to do it: a rehearsal only counts.
  bool do_row_work(int floats) const;
  void end_row_work();  // waits for those who shared it

  // Lays out `count` rows of inputs for these matrices; nulls among them are skipped. The memory is always the same, so
  // a barrier must lie between the last use of one layout and the filling of the next.
  Inputs plan_inputs(int count, std::initializer_list<const pl_matrix*> readers) const;
  void quantize_rows(Rows values, int count, const Inputs& inputs) const;

  // The same for the live rows, after an RMS norm.
  void quantize_normalized(Rows values, const float* norm, const Inputs& inputs) const;

  // Calls visit(row, columns) for this worker's part of `count` rows, cut between superblocks.
  template <class Visit>
  void each_row_piece(int count, int width, Visit visit) const {
    const int per_row = ceil_div(width, kSuperblock);
    const Span mine = my_part(count * per_row);
    for (int row = mine.begin / per_row; row * per_row < mine.end; row++) {
      const Span superblocks = mine.shifted(-row * per_row).within({0, per_row});
      if (!superblocks.empty())
        visit(row, Span{superblocks.begin * kSuperblock, min(width, superblocks.end * kSuperblock)});
    }
  }

  // Adds the last block's output, after its post-norm if it has one, to some columns of the residual stream. With
  // hyper-connections it merges their streams instead, and follows update_streams().
  void advance_residual(const Junction& junction, int row, Span columns) const;
  // Does all that for the live rows, and makes their RMS norm the `inputs`. Ends the row work.
  void normalize(const Junction& junction, const Inputs& inputs);

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr int kFewWorkers = 8;

  int64_t nanoseconds_since_mark();
  void normalize_piece(Rows values, int row, Span columns, const float* norm, const Inputs& inputs) const;

  const bool timed_;
  Clock::time_point mark_;
  int last_phase_ = PL_PHASE_ROWS;
};

// Quantizes some superblocks of a token's inputs. `values` is the whole row.
void quantize_piece(const float* values, int row, Span columns, const Inputs& inputs);

// The second block of a layer; AttentionKind::run() is the first. Each starts by waiting for the phase before it, and
// leaves its result in shared.block_output without waiting.
void feed_forward_block(Step& step, const pl_layer& layer);

}  // namespace pl::PL_ISA
