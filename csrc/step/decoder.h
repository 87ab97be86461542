// A model with its KV cache and scratch memory, ready to compute steps.
#pragma once

#include "step/step.h"

namespace pl::PL_ISA {

class Decoder {
 public:
  Decoder(pl_pool& pool, const pl_model& model, const pl_limits& limits);
  bool allocate();
  bool step(const pl_batch& batch, const int32_t* cancel);

  KvCache& cache() { return cache_; }
  pl_tally* tallies(int seat) { return workers_[seat].tallies; }

 private:
  StepShape arrange(const pl_batch& batch);
  void compute(Step& step, const pl_batch& batch, const int32_t* cancel);

  pl_pool& pool_;
  const pl_model& model_;
  const pl_limits limits_;
  KvCache cache_;
  std::vector<Region> regions_;
  SharedScratch shared_;
  std::vector<WorkerScratch> workers_;
  std::atomic<int> last_layer_;  // the step is abandoned before any later one
};

}  // namespace pl::PL_ISA
