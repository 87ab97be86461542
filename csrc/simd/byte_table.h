// Look-ups in tables of up to 64 bytes.
#pragma once

#include "simd/simd.h"

namespace pl::PL_ISA {

// What indices have above their low nibbles: in each byte of `word`, the bits from `first` on.
struct HighBits {
  VU word;
  int first;
};

template <int Size>
PL_INLINE VU whole_indices(VU nibbles, HighBits high) {
  const VU moved = high.first < 4 ? high.word << (4 - high.first) : high.word >> (high.first - 4);
  return nibbles | (moved & (Size - 16) * 0x01010101);
}

// Gives, for each byte, the entry of the table that its index names.
template <int Size>
PL_INLINE VU look_up_bytes(const uint8_t* table, VU nibbles, HighBits high) {
  static_assert(Size == 16 || Size == 32 || Size == 64);
  if constexpr (Size == 16) {
    return look_up(table, nibbles);
  } else {
#if PL_ISA_LEVEL > 0
    // One shuffle chooses among 16 entries. Each high bit picks half of the table, from where it lies.
    const VU lower = look_up_bytes<Size / 2>(table, nibbles, high);
    const VU upper = look_up_bytes<Size / 2>(table + Size / 2, nibbles, high);
    const int bit = high.first + (Size == 64);
#if PL_ISA_LEVEL >= 2
    const __mmask64 is_upper = _mm512_test_epi8_mask(__m512i(high.word), _mm512_set1_epi8(char(1 << bit)));
    return VU(_mm512_mask_blend_epi8(is_upper, __m512i(lower), __m512i(upper)));
#else
    return VU(_mm256_blendv_epi8(__m256i(lower), __m256i(upper), __m256i(high.word << (7 - bit))));
#endif
#elif PL_ISA_LEVEL == -1
    const uint8x16_t indices = uint8x16_t(whole_indices<Size>(nibbles, high));
    return VU(Size == 32 ? vqtbl2q_u8(vld1q_u8_x2(table), indices) : vqtbl4q_u8(vld1q_u8_x4(table), indices));
#else
    return look_up(table, whole_indices<Size>(nibbles, high));
#endif
  }
}

// 32 pairs of bytes, in both forms that an instruction set may want.
struct PairTable {
  uint8_t pairs[64] = {}, apart[2][32] = {};

  template <class Value>
  constexpr explicit PairTable(Value value_of) {
    for (int i = 0; i < 64; i++) pairs[i] = apart[i % 2][i / 2] = uint8_t(value_of(i / 2, i % 2));
  }
};

// The two pairs that bytes `first` and `first` + 2 of each lane name.
PL_INLINE VU look_up_pairs(const PairTable& table, VU nibbles, HighBits high, int first) {
#if PL_ISA_LEVEL >= 2
  return VU(
      _mm512_permutexvar_epi16(__m512i(whole_indices<32>(nibbles, high) >> 8 * first), load<__m512i>(table.pairs)));
#else
  const VS even = VS(look_up_bytes<32>(table.apart[0], nibbles, high));
  const VS odd = VS(look_up_bytes<32>(table.apart[1], nibbles, high));
  return VU(first == 0 ? (even & 0xff) | odd << 8 : even >> 8 | (odd & 0xff00));
#endif
}

}  // namespace pl::PL_ISA
