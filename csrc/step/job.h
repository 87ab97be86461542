// The operands of a matmul, and the units into which a phase of matmuls is cut.
#pragma once

#include <atomic>

#include "plan/span.h"
#include "runtime/barrier.h"
#include "step/weights.h"

namespace pl::PL_ISA {

// A matrix of floats with one row for each token.
struct Rows {
  float* data = nullptr;
  size_t stride = 0;
  float* operator[](size_t row) const { return data + row * stride; }
  Rows from_column(int column) const { return {data + column, stride}; }
};

// The quantized inputs of matmuls: `width` values for each token, once in each kind that some matrix reads. Consecutive
// tokens form token groups, each laid out as one Activations, and each multiplied in one pass over the weights.
struct Inputs {
  uint8_t* data[kInputKinds] = {};  // null for a kind that is not needed
  int width = 0;
  int group_size = 0;  // tokens; the experts' groups differ in size, and do not use this

  // The token group that starts at token `first`.
  Activations group(InputKind kind, int first, int size) const {
    return {data[kind] + size_t(first) * ceil_div(width, kSuperblock) * kInputBytes[kind], kind, size};
  }
  // The same layout again, in the memory after that of so many tokens.
  Inputs after(int tokens) const {
    Inputs next = *this;
    for (const InputKind kind : kAllInputKinds) {
      if (data[kind]) next.data[kind] = group(kind, tokens, 0).data;
    }
    return next;
  }
  Activations token(InputKind kind, int index) const {
    const int in_group = index % group_size;
    return group(kind, index - in_group, group_size).from(0, in_group);
  }
};

// One matrix, or one expert of it, against one token group.
struct Job {
  // What is done with the products.
  enum Epilogue {
    kStore,       // out = product * parameter
    kGated,       // out = gated_unit() of the products with `weights` and `up`; the parameter is the clamp
    kAccumulate,  // out += product * the token's factor
  };

  Epilogue epilogue = kStore;
  float parameter = 1;
  Weights weights;
  Weights up;                // only for kGated
  int activation = PL_SILU;  // likewise
  int expert = 0;

  const Inputs* inputs = nullptr;
  int first = 0;       // the group's first token in `inputs`, and its first row in `out`
  int tokens = 0;      // at most kMaxTokenGroup
  int group_size = 0;  // that the inputs were laid out for; the last group may have fewer tokens

  // For a routed expert, the step's rows that chose it, ascending. kGated gathers those from `inputs`, and
  // kAccumulate scatters to those rows of `out`.
  const int32_t* routed_rows = nullptr;
  const float* factors = nullptr;  // the router's weight for each token; null: 1
  Rows out;

  int superblocks() const { return ceil_div(weights.matrix->columns, kSuperblock); }
};

// A part of a job that one call of the matmul computes: one or two panels, over a range of columns and tokens.
struct Task {
  const Job* job = nullptr;
  bool up = false;  // with the job's `up` in place of its `weights`
  Span panels = {};
  Span superblocks = {};
  Span tokens = {};
  bool spilled = false;  // its products are left for another worker to add up

  const Weights& weights() const { return up ? job->up : job->weights; }
  bool ends_job() const { return superblocks.end == job->superblocks() && (up || job->epilogue != Job::kGated); }
  // A task that starts in mid-row spills each superblock apart, since what they are to be added to is not yet known.
  int spilled_parts() const { return superblocks.begin == 0 ? 1 : superblocks.size(); }
};

// The products that a worker computed for tiles that it shares with others (projection.h). Only its owner writes here,
// and the worker that completes a tile reads it, after counting the owner's arrival.
struct Spill {
  struct Record {
    Task task;
    const float* products;  // [part][token][kPair]
  };

  Record* records;
  size_t max_records;
  float* products;
  size_t max_products;

  // A worker shares at most two tiles: one that began before its stretch, and one that goes on after it.
  struct alignas(kApart) Header {
    Span records_of_earlier_tile;
    Span records_of_later_tile;
    std::atomic<int> arrived;  // workers that have done their part of the later tile; zero between phases
  };
  Header* header;
};

}  // namespace pl::PL_ISA
