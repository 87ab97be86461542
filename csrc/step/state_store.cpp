#include "step/state_store.h"

namespace pl::PL_ISA {

StateStore::StateStore(const pl_model& model, const pl_limits& limits, const AttentionKinds& kinds)
    : buffers_(limits.states), nodes_(model.nodes) {
  for (int layer = 0; layer < model.layer_count; layer++) {
    shares_.push_back(kinds.of(model.layers[layer]).state_share(model.layers[layer]));
    for (int node = 0; node < model.nodes; node++) {
      nodes_[node].offsets.push_back(nodes_[node].bytes);
      nodes_[node].bytes += heads_on(layer, node).size() * shares_[layer].head_bytes;
    }
  }
}

bool StateStore::allocate(pl_pool& workers) {
  for (int node = 0; node < int(nodes_.size()); node++) {
    nodes_[node].region = workers.allocate(node, buffers_ * nodes_[node].bytes, Binding::kPreferred);
    if (!nodes_[node].region.data()) return false;
  }
  return true;
}

size_t StateStore::buffer_bytes() const {
  size_t bytes = 0;
  for (const Node& node : nodes_) bytes += node.bytes;
  return bytes;
}

void StateStore::discard(int buffer) {
  for (Node& node : nodes_) node.region.discard(node.region.data() + buffer * node.bytes, node.bytes);
}

// The rest of a log may be left over from another client's text, so it is not copied.
void StateStore::transfer(int buffer, int logged, uint8_t* saved, bool restore) {
  for (int layer = 0; layer < int(shares_.size()); layer++) {
    const StateShare& share = shares_[layer];
    const size_t bytes = share.head_bytes - (PL_STATE_LOG - logged) * share.entry_bytes;
    for (int node = 0; node < int(nodes_.size()); node++) {
      const Span heads = heads_on(layer, node);
      for (int index = heads.begin; index < heads.end; index++, saved += share.head_bytes) {
        float* const state = head(buffer, layer, node, index);
        restore ? memcpy(state, saved, bytes) : memcpy(saved, state, bytes);
      }
    }
  }
}

}  // namespace pl::PL_ISA
