// All the memory that a step works in. It is laid out once, so a step allocates nothing. Each kind of attention
// adds arrays of its own to both parts.
//
// Who may touch what:
// - WorkerScratch belongs to one worker. The exceptions are `rows`, which a group's leader lends to its group, and
//   `spill`, which has its own protocol.
// - In SharedScratch, each element has one writer in a phase, and is read by others only after the next barrier.
#pragma once

#include "plan/segment.h"
#include "step/attention_kind.h"

namespace pl::PL_ISA {

// Row work is what lies between matmuls: norms, quantizing, the choice of experts. A step of up to this many tokens is
// *replicated*: each L3 group does all row work for itself, and needs only its own barrier for it. That halves the
// global barriers, which would otherwise be a large part of so short a step.
constexpr int kReplicatedTokens = 16;

// Room for `tokens` tokens' inputs, in each kind.
struct InputBuffers {
  uint8_t* data[kInputKinds];
  size_t bytes[kInputKinds];
};

// What row work writes. The team shares one of these, or in a replicated step each L3 group has its own.
struct RowBuffers {
  Rows residual;        // with hyper-connections, only the current block's input
  Rows stream_weights;  // for their next update
  Rows rope;            // for each token, each rope's table, PL_MAX_HEAD_SIZE apart
  InputBuffers inputs;
  InputBuffers routed_inputs;  // of the experts' down matrices, for each (token, expert) pair
  int32_t* experts;            // [token][used]
  float* expert_weights;       // the same
  float* shared_weights;       // for each token, if the shared MLP has a gate
};

struct SharedScratch {
  Segment* segments;
  int32_t* segment_of_row;
  SequenceRows* sequences;
  RowBuffers rows;

  // The results of matmuls.
  Rows router_logits;
  Rows hidden;         // of the shared or dense MLP
  Rows routed_hidden;  // for each (token, expert) pair, sorted by expert
  Rows block_output;   // of the attention or feed-forward block; the next norm adds it to the residual stream

  // With hyper-connections (streams.h).
  Rows streams;
  Rows stream_products;
};

struct WorkerScratch {
  pl_tally* tallies;  // for each phase
  RowBuffers rows;
  float* row;  // two rows of any width, for work in passing
  float* spare_row;

  // Matmuls.
  Job* jobs;
  size_t max_jobs;
  float* products[2];    // of a job's `weights` and of its `up`: [token][kPair]
  uint8_t* gathered[2];  // one expert's inputs for the same two
  size_t gathered_bytes;
  uint8_t* repacked;  // two panels of a file-backed matrix
  size_t repacked_bytes;
  Spill spill;

  // The step's (token, expert) pairs, sorted by expert and then by token.
  int32_t* expert_ends;  // where each expert's pairs end
  int32_t* routed_rows;
  float* routed_factors;
};

// The arena's memory must be zeroed.
void lay_out(const pl_model& model, const pl_limits& limits, const AttentionKinds& kinds, Arena& arena,
             SharedScratch& scratch);
void lay_out(const pl_model& model, const pl_limits& limits, const AttentionKinds& kinds, Arena& arena,
             WorkerScratch& scratch);

}  // namespace pl::PL_ISA
