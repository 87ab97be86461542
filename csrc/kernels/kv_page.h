// One KV head's share of a page: PL_PAGE_TOKENS keys, then their values, each in one of the types of kv_codecs.h.
// docs/architecture.md has a drawing. No byte belongs to two positions, since several workers write a page at once.
//
// Keys lie in panels, like weights, with a position in each lane:
//   floats     [panel][dimension][lane]
//   quantized  [panel]: a vector for each word of levels, then the scales as [block of 32 dimensions][lane]
//
// Values are read in strips of kPair dimensions, with a dimension in each lane. Attention multiplies two positions at
// once, p and p + kLanes for p in an even panel. Such a pair is an *entry*.
//   floats     [strip][position][kPair]
//   Q8_0       [strip][entry] vectors, then the scales as [block][position]. Lane i holds four bytes: dimensions i and
//              i + kLanes of the entry's first position, then the same of its second.
//   narrower   [block][position] levels as a row has them, then the scales as for Q8_0
#pragma once

#include "api.h"
#include "kernels/kv_codecs.h"

namespace pl::PL_ISA {

constexpr int kPage = PL_PAGE_TOKENS;
constexpr int kPageEntries = kPage / 2;
constexpr int kMaxHeadBlocks = PL_MAX_HEAD_SIZE / kSubBlock;
constexpr int kQ8BlockBytes = kv::Q8_0::kCodec.block_bytes();

// A Q8_0 key byte is stored with this added, for instructions that want one operand unsigned.
constexpr int kKeyOffset = kSumsInShorts ? 128 : kSignedOffset;

struct KvLayout {
  KvCodec keys, values;
  int key_blocks, value_blocks;  // both are padded with zeros to whole blocks of 32

  int key_size() const { return key_blocks * kSubBlock; }
  int value_size() const { return value_blocks * kSubBlock; }
  int strips() const { return value_size() / kPair; }
  size_t key_row_bytes() const { return keys.row_bytes(key_size()); }
  size_t row_bytes() const { return key_row_bytes() + values.row_bytes(value_size()); }
  size_t key_bytes() const { return key_row_bytes() * kPage; }
  size_t bytes() const { return row_bytes() * kPage; }
  size_t value_scales_at() const { return key_bytes() + size_t(value_blocks) * values.level_bytes() * kPage; }
};

// Narrow keys, and the queries that meet them, are also mixed across their blocks, in runs of the largest power of two
// that divides `blocks`. A key's large dimensions and a query's tend to share a block, which multiplies its error.
void mix_across_blocks(float* head, int blocks);

// Both have their padded size. The key may be overwritten.
void store_position(const KvLayout& layout, uint8_t* page, int slot, float* key, const float* value);

// Moves one position between a page and `row`, which is its key and then its value as rows of a GGUF tensor.
void read_position(const KvLayout& layout, const uint8_t* page, int slot, uint8_t* row);
void write_position(const KvLayout& layout, uint8_t* page, int slot, const uint8_t* row);

}  // namespace pl::PL_ISA
