#include "step/kv_cache.h"

namespace pl::PL_ISA {

KvCache::KvCache(const pl_model& model, const pl_limits& limits, const AttentionKinds& kinds)
    : model_(model), kinds_(kinds), nodes_(model.nodes), shards_(model.nodes) {
  for (int pool = 0; pool < PL_KV_POOLS; pool++) {
    pages_[pool] = limits.pages[pool];
    for (int index = 0; index < model.layer_count; index++) {
      const KvShare share = kinds.of(model.layers[index]).kv_share(model.layers[index], pool);
      if (share.heads % nodes_) shards_ = 1;
      parts_[pool].push_back({share, pool, 0});
    }
  }
  if (model.layer_count > model.trunk_layers) add_hidden_part();
  for (int pool = 0; pool < PL_KV_POOLS; pool++) {
    for (Part& part : parts_[pool]) {
      part.offset = shard_bytes_[pool];
      shard_bytes_[pool] += part.heads / shards_ * part.position_bytes * PL_PAGE_TOKENS;
    }
  }
}

// It is cut as the first draft head's KV is, so it divides among the nodes if that does.
void KvCache::add_hidden_part() {
  hidden_pool_ = part(model_.trunk_layers, PL_WINDOW_POOL).heads ? PL_WINDOW_POOL : PL_FULL_POOL;
  const int pieces = part(model_.trunk_layers, hidden_pool_).heads;
  const size_t bytes = round_up(ceil_div(model_.width, pieces), kSubBlock) * sizeof(uint16_t);
  parts_[hidden_pool_].push_back({{pieces, bytes}, hidden_pool_, 0});
}

bool KvCache::allocate(pl_pool& workers) {
  for (int pool = 0; pool < PL_KV_POOLS; pool++) {
    const int shards_per_node = by_head() ? pages_[pool] : ceil_div(pages_[pool], nodes_);
    for (int node = 0; node < nodes_; node++) {
      // Pages are committed as conversations grow, maybe weeks after the plan saw room for them.
      regions_[pool].push_back(workers.allocate(node, shards_per_node * shard_bytes_[pool], Binding::kPreferred));
      if (!regions_[pool].back().data()) return false;
    }
  }
  return true;
}

void KvCache::measure(pl_sizes& sizes) const {
  sizes.kv_by_head = by_head();
  for (int pool = 0; pool < PL_KV_POOLS; pool++) {
    sizes.page[pool] = shard_bytes_[pool] * shards_;
    sizes.saved[pool] = saved_layer_bytes(pool);
    sizes.saved_hidden[pool] = saved_hidden_bytes(pool);
  }
}

size_t KvCache::saved_layer_bytes(int pool) const {
  size_t bytes = 0;
  for (int index = 0; index < model_.trunk_layers; index++)
    bytes += part(index, pool).heads * part(index, pool).position_bytes;
  return bytes;
}

size_t KvCache::saved_hidden_bytes(int pool) const {
  return pool == hidden_pool_ ? model_.width * sizeof(uint16_t) : 0;
}

void KvCache::copy_page(int pool, int from, int to) {
  for (int i = 0; i < shards_; i++) memmove(shard(pool, to, i), shard(pool, from, i), shard_bytes_[pool]);
}

void KvCache::discard_page(int pool, int page) {
  for (int i = 0; i < shards_; i++) regions_[pool][node_of(page, i)].discard(shard(pool, page, i), shard_bytes_[pool]);
}

// `saved` is ordered by position, layer and head, and a page by layer, head and position.
void KvCache::transfer(int pool, int page, int first, int count, uint8_t* saved, bool restore) {
  const size_t position_bytes = saved_layer_bytes(pool) + saved_hidden_bytes(pool);
  size_t offset_in_position = 0;
  const auto each_row = [&](const Part& part, auto visit) {
    for (int kv_head = 0; kv_head < part.heads && offset_in_position < position_bytes; kv_head++) {
      uint8_t* const in_page = head(part, page, kv_head);
      for (int i = 0; i < count; i++) visit(in_page, first + i, saved + i * position_bytes + offset_in_position);
      offset_in_position += part.position_bytes;
    }
  };
  for (int index = 0; index < model_.trunk_layers; index++) {
    const pl_layer& layer = model_.layers[index];
    each_row(part(index, pool), [&](uint8_t* in_page, int slot, uint8_t* row) {
      kinds_.of(layer).transfer(layer, pool, in_page, slot, row, restore);
    });
  }
  if (pool != hidden_pool_) return;
  each_row(hidden_part(), [&](uint8_t* in_page, int slot, uint8_t* row) {
    uint8_t* const piece = in_page + slot * hidden_part().position_bytes;
    const size_t bytes = min(hidden_part().position_bytes, position_bytes - offset_in_position);  // without padding
    memcpy(restore ? piece : row, restore ? row : piece, bytes);
  });
}

}  // namespace pl::PL_ISA
