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
PL_INLINE VF load_halves(const void* p) { return _mm256_cvtph_ps(load<__m128i>(p)); }
PL_INLINE void store_halves(void* p, VF v) { store(p, _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT)); }

PL_INLINE VB round_to_bytes(VF a, VF b, VF c, VF d) {
  const __m256i ab = _mm256_packs_epi32(_mm256_cvtps_epi32(a), _mm256_cvtps_epi32(b));
  const __m256i cd = _mm256_packs_epi32(_mm256_cvtps_epi32(c), _mm256_cvtps_epi32(d));
  return VB(_mm256_permutevar8x32_epi32(_mm256_packs_epi16(ab, cd), __m256i(VI{0, 4, 1, 5, 2, 6, 3, 7})));
}

PL_INLINE VI load_byte_pairs(const void* p) { return VI(_mm256_cvtepi8_epi16(load<__m128i>(p))); }

// Integer additions may be reordered, and gcc then keeps every product alive until it runs out of registers.
PL_INLINE VI settle(VI v) {
  asm("" : "+x"(v));
  return v;
}

PL_INLINE VI dot2(VI sum, VI a, VI b) { return settle(sum + VI(_mm256_madd_epi16(__m256i(a), __m256i(b)))); }

// `part` is two 16-bit sums a lane, so a run ends before they can overflow.
template <int Max>
constexpr int kRun = Max <= 15   ? 8
                     : Max <= 31 ? 4
                     : Max <= 63 ? 2
                                 : 1;

// Two products of full bytes would saturate, so signed weights stay signed and lend their sign to the input.
constexpr int kSignedOffset = 0;
PL_INLINE VU from_signed(VU w) { return w; }

template <int Max>
PL_INLINE VI mac(VI part, VU w, VI x) {
  static_assert(Max <= 128 || Max == kSigned);
  const __m256i weights = __m256i(w), inputs = __m256i(x);
  const __m256i pairs = Max == kSigned
                            ? _mm256_maddubs_epi16(_mm256_abs_epi8(weights), _mm256_sign_epi8(inputs, weights))
                            : _mm256_maddubs_epi16(weights, inputs);
  return settle(VI(_mm256_add_epi16(__m256i(part), pairs)));
}

PL_INLINE VI start(VI) { return VI{}; }
PL_INLINE VI finish(VI sum, VI part) { return dot2(sum, part, 0x00010001 + VI{}); }

template <int Max>
PL_INLINE VI lane_scale(VI scale) {
  return VI((VU(scale) & 0xffff) | VU(scale) << 16);
}

template <int Max>
PL_INLINE VI finish_scaled(VI sum, VI part, VI scale) {
  return dot2(sum, part, scale);
}

}  // namespace pl::avx2
