// Look-ups in tables of up to 64 bytes.
#pragma once

#include "simd/simd.h"

namespace pl::PL_ISA {

// Replaces each byte, which is below Size, by that entry of the table.
template <int Size>
PL_INLINE VU look_up_bytes(const uint8_t* table, VU indices) {
  static_assert(Size == 16 || Size == 32 || Size == 64);
#if PL_ISA_LEVEL > 0
  // One shuffle chooses among 16 entries and ignores the next bits of the index. Each of those picks half of the table.
  if constexpr (Size > 16) {
    const VU low = look_up_bytes<Size / 2>(table, indices), high = look_up_bytes<Size / 2>(table + Size / 2, indices);
#if PL_ISA_LEVEL >= 2
    const __mmask64 is_high = _mm512_test_epi8_mask(__m512i(indices), _mm512_set1_epi8(Size / 2));
    return VU(_mm512_mask_blend_epi8(is_high, __m512i(low), __m512i(high)));
#else
    return VU(_mm256_blendv_epi8(__m256i(low), __m256i(high), __m256i(indices << (Size == 32 ? 3 : 2))));
#endif
  }
#elif PL_ISA_LEVEL == -1
  if constexpr (Size == 32) return VU(vqtbl2q_u8(vld1q_u8_x2(table), uint8x16_t(indices)));
  if constexpr (Size == 64) return VU(vqtbl4q_u8(vld1q_u8_x4(table), uint8x16_t(indices)));
#endif
  return look_up(table, indices);
}

// 32 pairs of bytes, in both forms that an instruction set may want.
struct PairTable {
  uint8_t pairs[64] = {}, apart[2][32] = {};

  template <class Value>
  constexpr explicit PairTable(Value value_of) {
    for (int i = 0; i < 64; i++) pairs[i] = apart[i % 2][i / 2] = uint8_t(value_of(i / 2, i % 2));
  }
};

// The two pairs that bytes `first` and `first` + 2 of each lane name. All bytes are below 32.
PL_INLINE VU look_up_pairs(const PairTable& table, VU indices, int first) {
#if PL_ISA_LEVEL >= 2
  return VU(_mm512_permutexvar_epi16(__m512i(indices >> 8 * first), load<__m512i>(table.pairs)));
#else
  const VS low = VS(look_up_bytes<32>(table.apart[0], indices)), high = VS(look_up_bytes<32>(table.apart[1], indices));
  return VU(first == 0 ? (low & 0xff) | high << 8 : low >> 8 | (high & 0xff00));
#endif
}

}  // namespace pl::PL_ISA
