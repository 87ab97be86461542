// AVX-512 F, BW, DQ, VL and VNNI. portable.h documents the operations.
#pragma once

#include <immintrin.h>

namespace pl::avx512 {

constexpr int kTile = 6;
constexpr int kValueTile = 12;

PL_INLINE VF fma(VF a, VF b, VF c) { return _mm512_fmadd_ps(a, b, c); }
PL_INLINE float reduce_add(VF v) { return _mm512_reduce_add_ps(v); }
PL_INLINE float reduce_max(VF v) { return _mm512_reduce_max_ps(v); }
PL_INLINE int32_t reduce_max(VI v) { return _mm512_reduce_max_epi32(__m512i(v)); }

PL_INLINE VF low_halves(VU v) { return _mm512_cvtph_ps(_mm512_cvtepi32_epi16(__m512i(v))); }
PL_INLINE VU load_u16(const void* p) { return VU(_mm512_cvtepu16_epi32(load<__m256i>(p))); }
PL_INLINE VF load_halves(const void* p) { return _mm512_cvtph_ps(load<__m256i>(p)); }
PL_INLINE void store_halves(void* p, VF v) { store(p, _mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT)); }

PL_INLINE VB round_to_bytes(VF a, VF b, VF c, VF d) {
  const __m512i ab = _mm512_packs_epi32(_mm512_cvtps_epi32(a), _mm512_cvtps_epi32(b));
  const __m512i cd = _mm512_packs_epi32(_mm512_cvtps_epi32(c), _mm512_cvtps_epi32(d));
  const VI order = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
  return VB(_mm512_permutexvar_epi32(__m512i(order), _mm512_packs_epi16(ab, cd)));
}

PL_INLINE VI load_byte_pairs(const void* p) { return VI(_mm512_cvtepi8_epi16(load<__m256i>(p))); }

// gcc 12 surrounds the VNNI intrinsics with register copies; the bare instructions avoid them.
PL_INLINE VI dot2(VI sum, VI a, VI b) {
  asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}

template <int Max>
constexpr int kRun = 8;

constexpr int kSignedOffset = 128;
PL_INLINE VU from_signed(VU w) { return w ^ 0x80808080; }

template <int Max>
PL_INLINE VI mac(VI part, VU w, VI x) {
  asm("vpdpbusd %2, %1, %0" : "+v"(part) : "v"(w), "v"(x));
  return part;
}

PL_INLINE VI start(VI sum) { return sum; }
PL_INLINE VI finish(VI, VI part) { return part; }

// With 4-bit weights `part` fits its lane's low half (see kMaxSignedSum), and one instruction scales and adds it.
template <int Max>
PL_INLINE VI lane_scale(VI scale) {
  return Max <= 15 ? scale & 0xffff : scale;
}

template <int Max>
PL_INLINE VI finish_scaled(VI sum, VI part, VI scale) {
  return Max <= 15 ? dot2(sum, part, scale) : sum + part * scale;
}

}  // namespace pl::avx512
