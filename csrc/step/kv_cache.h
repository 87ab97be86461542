// The memory of the KV pages. Which page holds what is decided in Python.
//
// A page has a part for every layer of its pool and every KV head. If the heads of all layers divide among the nodes,
// each node keeps its own heads of every page; otherwise page p lies whole on node p % nodes.
#pragma once

#include "kernels/kv_page.h"
#include "runtime/pool.h"

namespace pl::PL_ISA {

class KvCache {
 public:
  struct Layer {
    KvLayout layout;
    int pool, heads;
    size_t offset;  // within a node's part of a page
  };

  KvCache(const pl_model& model, const pl_limits& limits);
  bool allocate(pl_pool& pool);
  void measure(pl_sizes& sizes) const;

  bool by_head() const { return head_groups_ == nodes_; }
  const Layer& layer(int index) const { return layers_[index]; }

  uint8_t* head(const Layer& layer, int page, int head) const {
    const int per_node = layer.heads / head_groups_;
    return part(layer.pool, page, head / per_node) + layer.offset + head % per_node * layer.layout.bytes();
  }

  void copy_page(int pool, int from, int to);
  void discard_page(int pool, int page);
  void transfer(int pool, int page, int first, int count, uint8_t* saved, bool restore);

 private:
  uint8_t* part(int pool, int page, int head_group) const {
    if (by_head()) return regions_[pool][head_group].data() + page * part_bytes_[pool];
    return regions_[pool][page % nodes_].data() + page / nodes_ * part_bytes_[pool];
  }

  int nodes_, head_groups_;
  int pages_[PL_KV_POOLS];
  size_t part_bytes_[PL_KV_POOLS] = {};
  std::vector<Layer> layers_;
  std::vector<Region> regions_[PL_KV_POOLS];
};

}  // namespace pl::PL_ISA
