// Flash attention over one KV chunk of a KV head, for all the query rows that share it.
//
// Both products are made in integers, whose sums are exact in any order:
// - Scores. Quantized keys meet a query of bytes. Keys of floats are first *staged* as 16-bit integers, with one scale
//   for each key, and meet a query of 16-bit integers. That is about as exact as F16 itself, and faster than floats.
// - Values of any type are staged in the same way, with one scale for each position. That scale goes into the
//   position's softmax weight, and the weights are rounded to 16 bits.
//
// The few float sums run over positions in ascending order, each position always in the same lane, and positions that a
// row does not see add exact zeros. So a row's result depends neither on the rows beside it nor on the worker.
#pragma once

#include "kernels/kv_page.h"
#include "plan/span.h"

namespace pl::PL_ISA {

constexpr int kKvChunk = PL_CHUNK_TOKENS;  // the most positions in a KV chunk
constexpr int kChunkPages = kKvChunk / kPage;

// Rows that go through a chunk together, with their scores in the L1 cache. A multiple of every micro-kernel's height.
constexpr int kBatchRows = 12;

// A row's softmax so far. Its weighted sum of values, one float for each of their dimensions, follows in memory.
struct alignas(64) OnlineSoftmax {
  float top;    // the largest score, as an exponent of two
  float total;  // of 2^(score - top); 0 before the first key

  float* values() { return reinterpret_cast<float*>(this + 1); }
  const float* values() const { return reinterpret_cast<const float*>(this + 1); }
  static size_t bytes(int size) { return sizeof(OnlineSoftmax) + size * sizeof(float); }

  void write_values(float factor, Span dimensions, float* out) const {
    for (int i = dimensions.begin; i < dimensions.end; i += kLanes) store(out + i, load<VF>(values() + i) * factor);
  }

  // Adds the keys of another state, for some of the dimensions. Folding into an empty state gives an exact copy.
  void fold(const OnlineSoftmax& later, Span dimensions);

  // The total with a *sink*: one more score, in natural units, that has no value.
  float total_with_sink(float sink) const {
    constexpr float kDrownsAll = 100;  // an exponent that cannot overflow
    return total + exp2(splat(min(kDrownsAll, sink * kLog2E - top)))[0];
  }
};

// The states of consecutive rows.
struct States {
  uint8_t* data;
  size_t stride;

  OnlineSoftmax& operator[](size_t row) const { return *reinterpret_cast<OnlineSoftmax*>(data + row * stride); }
  States from(size_t row) const { return {data + row * stride, stride}; }
  void clear(int rows, Span dimensions) const;
};

// One head's query, in the form that the keys call for.
struct alignas(64) Query {
  union {
    int8_t bytes[PL_MAX_HEAD_SIZE];    // for quantized keys, with a scale for each block
    int16_t shorts[PL_MAX_HEAD_SIZE];  // for keys of floats, with scale[0]
  };
  float scale[kMaxHeadBlocks];
  int32_t start[kMaxHeadBlocks];  // for quantized keys: what a block's sum starts from
  uint32_t cross_term;            // for keys of floats (winograd.h)
};

// `head` has layout.key_size() floats, and may be overwritten. Scores come out multiplied by `factor`.
void quantize_query(const KvLayout& layout, float* head, float factor, Query& query);

struct KvChunk {
  Span positions;                          // whole pages
  const uint8_t* pages[kChunkPages];       // null where no row looks
  const uint8_t* next_pages[kChunkPages];  // to prefetch meanwhile, or null
};

struct QueryRows {
  const Query* queries;
  const Span* visible;  // positions; neither end ever descends from row to row
  States states;
  int count;
};

// Room for a chunk's keys and values as 16-bit integers.
inline size_t staged_kv_bytes(int key_size, int value_size) {
  return sizeof(int16_t) * kKvChunk * (key_size + value_size);
}

// Folds the chunk into each row's state.
void attend(const KvLayout& layout, const KvChunk& chunk, const QueryRows& rows, uint8_t* staged_kv);

}  // namespace pl::PL_ISA
