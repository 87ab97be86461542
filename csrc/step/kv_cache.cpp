#include "step/kv_cache.h"

namespace pl::PL_ISA {

KvCache::KvCache(const pl_model& model, const pl_limits& limits)
    : nodes_(model.nodes), head_groups_(model.nodes), pages_{limits.pages[0], limits.pages[1]} {
  for (int l = 0; l < model.layer_count; l++) {
    if (model.layers[l].attention.kv_heads % nodes_) head_groups_ = 1;
  }
  for (int l = 0; l < model.layer_count; l++) {
    const pl_attention& attention = model.layers[l].attention;
    const KvLayout layout{find_format(limits.key_type), find_format(limits.value_type),
                          ceil_div(attention.head_size, kSub)};
    const int pool = attention.window > 0;
    layers_.push_back({layout, pool, attention.kv_heads, part_bytes_[pool]});
    part_bytes_[pool] += attention.kv_heads / head_groups_ * layout.bytes();
  }
}

bool KvCache::allocate(pl_pool& workers) {
  for (int pool = 0; pool < PL_KV_POOLS; pool++) {
    const int parts = by_head() ? pages_[pool] : ceil_div(pages_[pool], nodes_);
    for (int node = 0; node < nodes_; node++) {
      if (!regions_[pool].emplace_back(workers.allocate(node, parts * part_bytes_[pool])).data()) return false;
    }
  }
  return true;
}

void KvCache::measure(pl_sizes& sizes) const {
  sizes.kv_by_head = by_head();
  for (int pool = 0; pool < PL_KV_POOLS; pool++) sizes.page[pool] = part_bytes_[pool] * head_groups_;
}

void KvCache::copy_page(int pool, int from, int to) {
  for (int group = 0; group < head_groups_; group++) {
    memmove(part(pool, to, group), part(pool, from, group), part_bytes_[pool]);
  }
}

void KvCache::discard_page(int pool, int page) {
  for (int group = 0; group < head_groups_; group++) discard(part(pool, page, group), part_bytes_[pool]);
}

void KvCache::transfer(int pool, int page, int first, int count, uint8_t* saved, bool restore) {
  const size_t position_bytes = part_bytes_[pool] * head_groups_ / kPage;
  for (const Layer& layer : layers_) {
    for (int h = 0; layer.pool == pool && h < layer.heads; h++, saved += layer.layout.row_bytes()) {
      for (int i = 0; i < count; i++) {
        uint8_t *in_page = head(layer, page, h), *row = saved + i * position_bytes;
        restore ? write_position(layer.layout, in_page, first + i, row)
                : read_position(layer.layout, in_page, first + i, row);
      }
    }
  }
}

}  // namespace pl::PL_ISA
