// Cached rows that all heads share, and their conversion to the 16-bit integers that attention multiplies.
//
// A row is stored as in a GGUF tensor, in any KV type, and stands alone: any list of rows can be gathered. All of it
// is a key, and its first part is also the value. The two parts are converted with a scale each, since in DeepSeek's
// models the rotated part can be a hundred times as large as the other.
#pragma once

#include "kernels/winograd.h"

namespace pl::PL_ISA {

// Rows that are staged together, and the least that a worker can take of a context. With more, the 2048 rows that an
// indexer chooses would leave most of a large team with nothing to do.
constexpr int kRowChunk = 64;

// The micro-kernels multiply so many keys, or queries' weights, by two vectors.
constexpr int kRowTile = kLanes == 16 ? 8 : 4;

constexpr int kRowParts = 2;

struct RowLayout {
  KvCodec codec;
  int value_size;  // either may be 0, and both are multiples of kSubBlock
  int rest_size;

  int size() const { return value_size + rest_size; }
  Span part(int index) const { return index == 0 ? Span{0, value_size} : Span{value_size, size()}; }
  size_t bytes() const { return codec.row_bytes(size()); }
};

// `values` has layout.size() floats.
inline void encode_row(const RowLayout& layout, const float* values, uint8_t* row) {
  encode_row(layout.codec, values, layout.size(), row);
}

struct RowList {
  const uint8_t* rows[kRowChunk];
  int count = 0;
};

// A list of rows as 16-bit integers, padded with zeros to whole tiles. A *strip* is kPair elements of a row.
class StagedRows {
 public:
  static size_t bytes(const RowLayout& layout);
  StagedRows(const RowLayout& layout, uint8_t* memory);

  void stage(const RowList& list);

  const RowLayout& layout() const { return layout_; }
  int count() const { return count_; }

  // A row's integers are multiplied by these.
  const float* scales(int part) const { return scales_ + part * kRowChunk; }
  // For the tile that starts at `row`: [strip][row of the tile] vectors, with elements i and i + kLanes in lane i.
  VI* keys(int row) const { return keys_ + row * (layout_.size() / kPair); }
  // For each two rows, the two halves of a strip, with both rows' element in each lane.
  TwoVectors* values(int strip) const { return values_ + strip * kStripStride; }
  // The cross terms (winograd.h) of each key's part, and of a strip of all the values.
  uint32_t* key_terms(int part) const { return key_terms_ + part * kRowChunk; }
  TwoVectors& value_terms(int strip) const { return values(strip)[kRowChunk / 2]; }

 private:
  // With its cross terms a strip has an odd length, so the strips fall into different cache sets.
  static constexpr int kStripStride = kRowChunk / 2 + 1;

  void sum_cross_terms();

  template <class Row>
  void stage_two(int index, const uint8_t* first, const uint8_t* second);

  const RowLayout layout_;
  float* const scales_;
  uint32_t* const key_terms_;
  VI* const keys_;
  TwoVectors* const values_;
  int count_ = 0;
};

// Fetches the next list of rows in small, even doses from within the kernels.
class RowPrefetcher {
 public:
  // fetch() will be called about `calls` times.
  RowPrefetcher(const RowList& list, size_t row_bytes, int calls)
      : row_(list.rows),
        end_(list.rows + list.count),
        row_lines_(int(row_bytes + kLine - 1) / kLine + (row_bytes % kLine != 0)),
        dose_(ceil_div(list.count * row_lines_, max(calls, 1))) {}

  PL_INLINE void fetch() {
    for (int i = 0; i < dose_ && row_ != end_; i++) {
      __builtin_prefetch(*row_ + line_ * kLine, 0, 2);
      if (++line_ < row_lines_) continue;
      line_ = 0;
      row_++;
    }
  }

 private:
  const uint8_t* const* row_;
  const uint8_t* const* const end_;
  const int row_lines_;
  const int dose_;
  int line_ = 0;
};

}  // namespace pl::PL_ISA
