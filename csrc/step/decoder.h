// A model with its KV cache and scratch memory, ready to compute steps.
#pragma once

#include "step/step.h"

namespace pl::PL_ISA {

class Decoder {
 public:
  Decoder(pl_pool& pool, const pl_model& model, const pl_limits& limits);
  bool allocate();

  // Gives false if the step was cancelled.
  bool step(const pl_batch& batch, const int32_t* cancel);

  KvCache& cache() { return cache_; }
  StateStore& states() { return states_; }
  int64_t progress() const { return layers_begun_.load(std::memory_order_relaxed); }
  pl_tally* tallies(int worker) { return workers_[worker].tallies; }

 private:
  StepShape arrange(const pl_batch& batch);
  bool may_begin_layer(const Step& step, int index, const int32_t* cancel);
  void compute(Step& step, const pl_batch& batch, const int32_t* cancel);
  void draft(Step& step, const pl_batch& batch);

  pl_pool& pool_;
  const pl_model& model_;
  const pl_limits limits_;
  AttentionKinds kinds_;
  KvCache cache_;
  StateStore states_;
  std::vector<Region> regions_;
  SharedScratch shared_;
  std::vector<WorkerScratch> workers_;
  uint32_t first_stamp_ = 1;  // of the current step's layers; the gates that take stamps start at 0

  alignas(kApart) std::atomic<int> layer_limit_{0};  // the current step stops before this layer
  alignas(kApart) std::atomic<int64_t> layers_begun_{0};
};

}  // namespace pl::PL_ISA
