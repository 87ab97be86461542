// Look-ups in a table of a few hundred 16-bit entries.
#pragma once

#include "simd/simd.h"

namespace pl::PL_ISA {

#if PL_ISA_LEVEL >= 2
// One permutation chooses among 64 entries, and each further bit of the index between two halves of the table.
template <int Size>
PL_INLINE __m512i permute_shorts(const uint16_t* table, __m512i indices) {
  if constexpr (Size == 64) {
    return _mm512_permutex2var_epi16(load<__m512i>(table), indices, load<__m512i>(table + 32));
  } else {
    return _mm512_mask_blend_epi16(_mm512_test_epi16_mask(indices, _mm512_set1_epi16(Size / 2)),
                                   permute_shorts<Size / 2>(table, indices),
                                   permute_shorts<Size / 2>(table + Size / 2, indices));
  }
}
#endif

// Replaces every 16-bit index by its entry. It takes many vectors at once, since a vector cannot be read back quickly
// just after its lanes were written one by one.
template <int Size, int Count>
PL_INLINE void look_up_shorts(const uint16_t (&table)[Size], VU (&vectors)[Count]) {
#if PL_ISA_LEVEL >= 2
  if constexpr (Size <= 1024) {
    _Pragma("GCC unroll 32") for (VU& v : vectors) v = VU(permute_shorts<Size>(table, __m512i(v)));
    return;
  }
#endif
  // Plain loads beat the gather instructions on every CPU whose microcode guards against Downfall.
  uint16_t* const shorts = reinterpret_cast<uint16_t*>(vectors);
  PL_UNROLL
  for (int i = 0; i < Count * 2 * kLanes; i++) {
    uint32_t entry = table[shorts[i]];
    asm("" : "+r"(entry));
    shorts[i] = uint16_t(entry);
  }
}

}  // namespace pl::PL_ISA
