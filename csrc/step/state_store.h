// The memory of the recurrent layers' states. Which buffer holds which sequence is decided in Python.
//
// A buffer holds one sequence's state in all recurrent layers, by layer and then by key head. Each node has its own
// range of every layer's key heads. What lies within a head is up to the kind of layer.
#pragma once

#include "runtime/pool.h"
#include "step/attention_kind.h"

namespace pl::PL_ISA {

class StateStore {
 public:
  StateStore(const pl_model& model, const pl_limits& limits, const AttentionKinds& kinds);
  bool allocate(pl_pool& workers);
  size_t buffer_bytes() const;  // over all nodes

  Span heads_on(int layer, int node) const { return even_part(shares_[layer].heads, node, int(nodes_.size())); }
  // `head` must be one of the node's.
  float* head(int buffer, int layer, int node, int head) const {
    const Node& part = nodes_[node];
    const size_t within_layer = (head - heads_on(layer, node).begin) * shares_[layer].head_bytes;
    return reinterpret_cast<float*>(part.region.data() + buffer * part.bytes + part.offsets[layer] + within_layer);
  }

  void discard(int buffer);
  void transfer(int buffer, int logged, uint8_t* saved, bool restore);

 private:
  struct Node {
    Region region;
    size_t bytes = 0;             // of its part of a buffer
    std::vector<size_t> offsets;  // of each layer within that
  };

  int buffers_;
  std::vector<StateShare> shares_;  // by layer
  std::vector<Node> nodes_;
};

}  // namespace pl::PL_ISA
