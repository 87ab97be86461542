// The memory of the KV pages. Which page holds which positions is decided in Python.
//
// There are two pools of pages: one for the layers that see the whole context, and one for sliding-window layers. A
// page holds PL_PAGE_TOKENS positions of every layer of its pool, by layer and then by KV head. What lies within a head
// is up to the kind of attention. On several nodes:
//
// - If the KV heads of every layer divide among the nodes, each page is cut into one shard for each node, which holds
//   that node's heads.
// - Otherwise a page is a single shard, and page p lies on node p % nodes.
//
// With draft heads, the pool of the first one has one more part after all layers, for the trunk's hidden states.
#pragma once

#include "runtime/pool.h"
#include "step/attention_kind.h"

namespace pl::PL_ISA {

class KvCache {
 public:
  // One layer's part of the pages of one pool.
  struct Part : KvShare {
    int pool;
    size_t offset;  // within a shard
  };

  KvCache(const pl_model& model, const pl_limits& limits, const AttentionKinds& kinds);
  bool allocate(pl_pool& workers);
  void measure(pl_sizes& sizes) const;

  bool by_head() const { return shards_ == nodes_; }
  const Part& part(int layer, int pool) const { return parts_[pool][layer]; }
  const Part& hidden_part() const { return parts_[hidden_pool_].back(); }

  // Where one KV head's keys and values start within a page.
  uint8_t* head(const Part& part, int page, int head) const {
    const int heads_per_shard = part.heads / shards_;
    uint8_t* const start = shard(part.pool, page, head / heads_per_shard);
    return start + part.offset + head % heads_per_shard * part.position_bytes * PL_PAGE_TOKENS;
  }

  void copy_page(int pool, int from, int to);
  void discard_page(int pool, int page);
  void transfer(int pool, int page, int first, int count, uint8_t* saved, bool restore);

 private:
  void add_hidden_part();
  size_t saved_layer_bytes(int pool) const;
  size_t saved_hidden_bytes(int pool) const;
  int node_of(int page, int shard) const { return by_head() ? shard : page % nodes_; }
  uint8_t* shard(int pool, int page, int shard) const {
    const size_t index_on_node = by_head() ? page : page / nodes_;
    return regions_[pool][node_of(page, shard)].data() + index_on_node * shard_bytes_[pool];
  }

  const pl_model& model_;
  const AttentionKinds& kinds_;
  int nodes_;
  int shards_;  // of a page
  int hidden_pool_ = -1;
  int pages_[PL_KV_POOLS];
  size_t shard_bytes_[PL_KV_POOLS] = {};
  std::vector<Part> parts_[PL_KV_POOLS];      // by layer
  std::vector<Region> regions_[PL_KV_POOLS];  // by node
};

}  // namespace pl::PL_ISA
