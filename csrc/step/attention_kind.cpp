#include "step/attention_kind.h"

#include "step/compressed_attention.h"
#include "step/latent_attention.h"
#include "step/ordinary_attention.h"
#include "step/recurrence.h"

namespace pl::PL_ISA {
namespace {

template <class Kind>
AttentionKind* make(const pl_model& model, const pl_limits& limits, int workers) {
  return new Kind(model, limits, workers);
}

// In the order of their numbers in api.h.
constexpr decltype(&make<OrdinaryAttention>) kMakers[PL_ATTENTION_KINDS] = {
    make<OrdinaryAttention>,
    make<LatentAttention>,
    make<CompressedAttention>,
    make<Recurrence>,
};

}  // namespace

AttentionKinds::AttentionKinds(const pl_model& model, const pl_limits& limits, int workers) {
  for (int index = 0; index < model.layer_count; index++) {
    const int kind = model.layers[index].kind;
    if (!kinds_[kind]) kinds_[kind].reset(kMakers[kind](model, limits, workers));
  }
}

void AttentionKinds::lay_out_shared(Arena& arena) {
  for (const auto& kind : kinds_) {
    if (kind) kind->lay_out_shared(arena);
  }
}

void AttentionKinds::lay_out_worker(Arena& arena, int worker) {
  for (const auto& kind : kinds_) {
    if (kind) kind->lay_out_worker(arena, worker);
  }
}

}  // namespace pl::PL_ISA
