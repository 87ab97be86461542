#include "kernels/kv_page.h"

namespace pl::PL_ISA {
namespace {

// Both call move(place in the page, place in the row, bytes, mask) for each piece of a position. Its bytes differ
// between the two by an exclusive or with the mask.
template <class Move>
PL_INLINE void each_key_piece(const KvLayout& layout, int slot, Move move) {
  const size_t panel = slot / kLanes * kLanes * layout.key_row_bytes();
  const size_t lane = slot % kLanes;
  const int blocks = layout.key_blocks;
  if (!layout.keys.quantized()) {
    for (int i = 0; i < blocks * kSubBlock; i++) move(panel + 2 * (i * kLanes + lane), 2 * i, 2, 0);
    return;
  }
  const int words = layout.keys.level_bytes() / 4;
  const uint32_t mask = layout.keys.narrow() ? 0 : kKeyOffset * 0x01010101u;
  for (int block = 0; block < blocks; block++) {
    const size_t in_page = panel + block * words * kVectorBytes + 4 * lane;
    const size_t in_row = block * layout.keys.block_bytes();
    move(panel + blocks * words * kVectorBytes + 2 * (block * kLanes + lane), in_row, 2, 0);
    for (int i = 0; i < words; i++) move(in_page + i * kVectorBytes, in_row + kScaleBytes + 4 * i, 4, mask);
  }
}

template <class Move>
PL_INLINE void each_value_piece(const KvLayout& layout, int slot, Move move) {
  const size_t in_page = layout.key_bytes();
  const size_t in_row = layout.key_row_bytes();
  const int strips = layout.strips();
  if (!layout.values.quantized()) {
    for (int strip = 0; strip < strips; strip++) {
      const size_t to = in_page + (strip * kPage + slot) * kVectorBytes;
      PL_EACH(i, kLanes) move(to + 4 * i, in_row + strip * kVectorBytes + 4 * i, 4, 0);
    }
    return;
  }
  const size_t scales = layout.value_scales_at();
  const int level_bytes = layout.values.level_bytes();
  for (int block = 0; block < layout.value_blocks; block++) {
    const size_t from = in_row + block * layout.values.block_bytes();
    move(scales + 2 * (block * kPage + slot), from, 2, 0);
    if (!layout.values.narrow()) continue;
    const size_t to = in_page + (block * kPage + slot) * level_bytes;
    for (int i = 0; i < level_bytes; i += 4) move(to + i, from + kScaleBytes + i, 4, 0);
  }
  if (layout.values.narrow()) return;
  const int entry = slot / kPair * kLanes + slot % kLanes;
  const int second_in_entry = slot / kLanes % 2;
  for (int strip = 0; strip < strips; strip++) {
    const size_t to = in_page + (strip * kPageEntries + entry) * kVectorBytes + 2 * second_in_entry;
    const size_t from = in_row + strip * kPair / kSubBlock * kQ8BlockBytes + 2 + strip * kPair % kSubBlock;
    PL_EACH(lane, kLanes) PL_EACH(half, 2) move(to + 4 * lane + half, from + half * kLanes + lane, 1, 0);
  }
}

template <class Move>
PL_INLINE void each_piece(const KvLayout& layout, int slot, Move move) {
  each_key_piece(layout, slot, move);
  each_value_piece(layout, slot, move);
}

PL_INLINE void copy_masked(uint8_t* to, const uint8_t* from, int bytes, uint32_t mask) {
  uint32_t word = 0;
  memcpy(&word, from, bytes);
  word ^= mask;
  memcpy(to, &word, bytes);
}

}  // namespace

void mix_across_blocks(float* head, int blocks) {
  const int run = blocks & -blocks, size = blocks * kSubBlock;
  for (int apart = kSubBlock; apart < run * kSubBlock; apart *= 2) {
    for (int i = 0; i < size; i += kLanes) {
      if (i & apart) continue;
      const VF a = load<VF>(head + i), b = load<VF>(head + i + apart);
      store(head + i, a + b);
      store(head + i + apart, a - b);
    }
  }
  const float factor = 1 / __builtin_sqrtf(run);
  for (int i = 0; i < size; i += kLanes) store(head + i, load<VF>(head + i) * factor);
}

void store_position(const KvLayout& layout, uint8_t* page, int slot, float* key, const float* value) {
  if (layout.keys.narrow()) mix_across_blocks(key, layout.key_blocks);
  uint8_t row[4 * PL_MAX_HEAD_SIZE];
  encode_row(layout.values, value, layout.value_size(), encode_row(layout.keys, key, layout.key_size(), row));
  write_position(layout, page, slot, row);
}

void read_position(const KvLayout& layout, const uint8_t* page, int slot, uint8_t* row) {
  each_piece(layout, slot, [=](size_t in_page, size_t in_row, int bytes, uint32_t mask) {
    copy_masked(row + in_row, page + in_page, bytes, mask);
  });
}

void write_position(const KvLayout& layout, uint8_t* page, int slot, const uint8_t* row) {
  each_piece(layout, slot, [=](size_t in_page, size_t in_row, int bytes, uint32_t mask) {
    copy_masked(page + in_page, row + in_row, bytes, mask);
  });
}

}  // namespace pl::PL_ISA
