// Look-ups in a table of 32-bit entries that is too large for shuffles.
#pragma once

#include <utility>

#include "simd/simd.h"

namespace pl::PL_ISA {

#if PL_ISA_LEVEL > 0
// Each entry is broadcast as it is loaded, and blended into its lane. On Zen 4 that takes half the time of a gather.
template <int... Lane>
PL_INLINE void look_up_eight(const uint32_t* table, const uint32_t* indices, __m256i (&found)[2],
                             std::integer_sequence<int, Lane...>) {
  const auto entry = [&](uint32_t index) PL_INLINE_LAMBDA { return _mm256_set1_epi32(table[index]); };
  found[0] = entry(indices[0] & 0xffff), found[1] = entry(indices[0] >> 16);
  ((found[0] = _mm256_blend_epi32(found[0], entry(indices[Lane + 1] & 0xffff), 2 << Lane),
    found[1] = _mm256_blend_epi32(found[1], entry(indices[Lane + 1] >> 16), 2 << Lane)),
   ...);
}
#endif

// The entries for the low and for the high 16 bits of each lane of a vector in memory.
PL_INLINE void look_up_words(const uint32_t* table, const VU* vector, VU& low, VU& high) {
  const uint32_t* indices = reinterpret_cast<const uint32_t*>(vector);
  asm("" : "+r"(indices));  // or the compiler would take the vector apart in its register, which is slower
#if PL_ISA_LEVEL > 0
  __m256i found[kLanes / 8][2];
  PL_UNROLL
  for (int i = 0; i < kLanes / 8; i++)
    look_up_eight(table, indices + 8 * i, found[i], std::make_integer_sequence<int, 7>());
#if PL_ISA_LEVEL >= 2
  low = VU(_mm512_inserti64x4(_mm512_castsi256_si512(found[0][0]), found[1][0], 1));
  high = VU(_mm512_inserti64x4(_mm512_castsi256_si512(found[0][1]), found[1][1], 1));
#else
  low = VU(found[0][0]), high = VU(found[0][1]);
#endif
#else
  PL_UNROLL
  for (int lane = 0; lane < kLanes; lane++)
    low[lane] = table[indices[lane] & 0xffff], high[lane] = table[indices[lane] >> 16];
#endif
}

}  // namespace pl::PL_ISA
