// What the rest of the step knows of a layer's attention. Each kind of attention has its own KV layout, scratch memory,
// plan and phases behind this interface. A decoder has one object for each kind that its model uses.
#pragma once

#include <memory>
#include <vector>

#include "step/arena.h"

namespace pl::PL_ISA {

class Step;

// What a layer keeps in each page of one pool: `heads` equal parts, which nodes may divide among them.
struct KvShare {
  int heads = 0;              // 0: the layer does not use the pool
  size_t position_bytes = 0;  // of one head, which takes PL_PAGE_TOKENS times as much of the page
};

// What a recurrent layer keeps in each state buffer: `heads` equal parts, each of which ends in its log.
struct StateShare {
  int heads = 0;
  size_t head_bytes = 0;
  size_t entry_bytes = 0;  // of the log
};

// What a layer's attention asks of the scratch memory that all matmuls share.
struct MatmulNeeds {
  std::vector<const pl_matrix*>
      readers;  // all that it gives to Step::plan_inputs(); nulls are skipped. A stack has an input for each matrix
  int jobs;     // the most in one Projection, for each token group
};

class AttentionKind {
 public:
  virtual ~AttentionKind() = default;

  virtual KvShare kv_share(const pl_layer& layer, int pool) const = 0;
  // Moves one position of one head from its part of a page to `saved`, or back. `saved` goes into slot files, so its
  // form must be the same on every instruction set.
  virtual void transfer(const pl_layer& layer, int pool, uint8_t* head, int slot, uint8_t* saved,
                        bool restore) const = 0;
  virtual StateShare state_share(const pl_layer&) const { return {}; }

  virtual MatmulNeeds matmul_needs(const pl_layer& layer) const = 0;
  // These take scratch memory for all layers of the kind, under the rules of scratch.h. The last call counts.
  virtual void lay_out_shared(Arena& arena) = 0;
  virtual void lay_out_worker(Arena& arena, int worker) = 0;

  // One worker's part of the attention block, which all workers call. It begins with Step::begin_layer(), stores the
  // KV of all rows, calls Step::drop_unneeded_rows(), and leaves the live rows' results in shared.block_output without
  // waiting. `stamp` tells this layer of this step from all earlier ones.
  virtual void run(Step& step, int layer_index, uint32_t stamp) const = 0;
};

class AttentionKinds {
 public:
  AttentionKinds(const pl_model& model, const pl_limits& limits, int workers);

  const AttentionKind& of(const pl_layer& layer) const { return *kinds_[layer.kind]; }
  void lay_out_shared(Arena& arena);
  void lay_out_worker(Arena& arena, int worker);

 private:
  std::unique_ptr<AttentionKind> kinds_[PL_ATTENTION_KINDS];  // null for those that the model does not use
};

// Calls visit(layer) for the model's layers of one kind.
template <class Visit>
void each_layer_of(const pl_model& model, int kind, Visit visit) {
  for (int index = 0; index < model.layer_count; index++) {
    if (model.layers[index].kind == kind) visit(model.layers[index]);
  }
}

}  // namespace pl::PL_ISA
