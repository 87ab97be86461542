// AVX2 with FMA and F16C. portable.h documents the operations.
#pragma once

#include <immintrin.h>

namespace pl::avx2 {

constexpr int kTile = 4;
constexpr int kValueTile = 6;

PL_INLINE VF fma(VF a, VF b, VF c) { return _mm256_fmadd_ps(a, b, c); }

template <class V, class Op>
PL_INLINE auto reduce(V v, Op op) {
  v = op(v, V(_mm256_permute2f128_ps(__m256(v), __m256(v), 1)));
  v = op(v, V(_mm256_permute_ps(__m256(v), 0x4e)));
  return op(v, V(_mm256_permute_ps(__m256(v), 0xb1)))[0];
}
PL_INLINE float reduce_add(VF v) {
  return reduce(v, [](VF a, VF b) { return a + b; });
}
template <class V>
PL_INLINE auto reduce_max(V v) {
  return reduce(v, [](V a, V b) { return max(a, b); });
}

PL_INLINE VF low_halves(VU v) {
  const __m256i low = __m256i(v & 0xffff);
  return _mm256_cvtph_ps(_mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1)));
}
PL_INLINE VU load_u16(const void* p) { return VU(_mm256_cvtepu16_epi32(load<__m128i>(p))); }
PL_INLINE VU load_u8(const void* p) { return VU(_mm256_cvtepu8_epi32(_mm_loadu_si64(p))); }
PL_INLINE VF load_halves(const void* p) { return _mm256_cvtph_ps(load<__m128i>(p)); }
PL_INLINE void store_halves(void* p, VF v) { store(p, _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT)); }

PL_INLINE VB round_to_bytes(VF a, VF b, VF c, VF d) {
  const __m256i ab = _mm256_packs_epi32(_mm256_cvtps_epi32(a), _mm256_cvtps_epi32(b));
  const __m256i cd = _mm256_packs_epi32(_mm256_cvtps_epi32(c), _mm256_cvtps_epi32(d));
  return VB(_mm256_permutevar8x32_epi32(_mm256_packs_epi16(ab, cd), __m256i(VI{0, 4, 1, 5, 2, 6, 3, 7})));
}

PL_INLINE VI load_byte_pairs(const void* p) { return VI(_mm256_cvtepi8_epi16(load<__m128i>(p))); }

PL_INLINE VU look_up(const uint8_t* table, VU nibbles) {
  return VU(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(table)), __m256i(nibbles)));
}

PL_INLINE VI multiply_shorts(VI a, VI b) { return VI(_mm256_madd_epi16(__m256i(a), __m256i(b))); }
PL_INLINE VI multiply_bytes(VU w, VI x) { return VI(_mm256_maddubs_epi16(__m256i(w), __m256i(x))); }
PL_INLINE VI multiply_signed_bytes(VU w, VI x) {
  return multiply_bytes(VU(_mm256_abs_epi8(__m256i(w))), VI(_mm256_sign_epi8(__m256i(x), __m256i(w))));
}

}  // namespace pl::avx2

#include "simd/dot_pairs.h"
