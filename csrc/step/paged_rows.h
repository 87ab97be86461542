// Rows that all heads share, in the KV pages.
#pragma once

#include "kernels/latent_rows.h"
#include "plan/segment.h"
#include "step/kv_cache.h"

namespace pl::PL_ISA {

// Such a row is a key first of all, and has the keys' type.
inline KvCodec row_codec(const pl_limits& limits) { return KvCodecs::find(limits.key_type); }

// One array of rows within a layer's part of a page. A row stands for `ratio` positions, a power of two, and lies in
// the page of the last of them.
struct RowArray {
  RowLayout layout = {};
  int ratio = 1;
  size_t offset = 0;

  int rows_in_page() const { return max(1, kPage / ratio); }
  size_t position_bytes() const { return ceil_div(int(layout.bytes()) * rows_in_page(), kPage); }
  size_t end() const { return offset + position_bytes() * kPage; }

  // Moves a position's share of the array to `saved`, or back, and gives the end of that.
  uint8_t* transfer(uint8_t* part, int slot, uint8_t* saved, bool restore) const {
    uint8_t* const share = part + offset + slot * position_bytes();
    memcpy(restore ? share : saved, restore ? saved : share, position_bytes());
    return saved + position_bytes();
  }
};

// Such an array over all pages of a sequence.
class PagedRows {
 public:
  PagedRows(const KvCache& cache, int layer_index, int pool, const RowArray& array)
      : cache_(cache), part_(cache.part(layer_index, pool)), array_(array), row_bytes_(array.layout.bytes()) {}

  const RowLayout& layout() const { return array_.layout; }

  uint8_t* row(const Segment& segment, int index) const {
    const int last_position = (index + 1) * array_.ratio - 1;
    uint8_t* const start = cache_.head(part_, segment.pages[part_.pool][last_position / kPage], 0);
    return start + array_.offset + (index & (array_.rows_in_page() - 1)) * row_bytes_;
  }

  // Zeroes the row that a position has a share of, in the position's own page.
  void clear_at(const Segment& segment, int position) const {
    uint8_t* const start = cache_.head(part_, segment.pages[part_.pool][position / kPage], 0);
    memset(start + array_.offset + position % kPage / array_.ratio * row_bytes_, 0, row_bytes_);
  }

  // Both append to a list.
  void list(const Segment& segment, Span rows, RowList& list) const {
    const int within_page = array_.rows_in_page() - 1;
    for (int index = rows.begin; index < rows.end; index++, list.count++) {
      const bool follows = index > rows.begin && (index & within_page) != 0;
      list.rows[list.count] = follows ? list.rows[list.count - 1] + row_bytes_ : row(segment, index);
    }
  }
  void gather(const Segment& segment, const int32_t* indices, Span which, RowList& list) const {
    for (int i = which.begin; i < which.end; i++) list.rows[list.count++] = row(segment, indices[i]);
  }

 private:
  const KvCache& cache_;
  const KvCache::Part& part_;
  const RowArray array_;
  const size_t row_bytes_;
};

}  // namespace pl::PL_ISA
