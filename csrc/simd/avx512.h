// AVX-512 F, BW, DQ and VL, with or without VNNI. portable.h documents the operations.
#pragma once

#include <immintrin.h>

namespace pl::PL_ISA {

constexpr int kTile = 6;
constexpr int kValueTile = 12;

PL_INLINE VF fma(VF a, VF b, VF c) { return _mm512_fmadd_ps(a, b, c); }
PL_INLINE float reduce_add(VF v) { return _mm512_reduce_add_ps(v); }
PL_INLINE float reduce_max(VF v) { return _mm512_reduce_max_ps(v); }
PL_INLINE int32_t reduce_max(VI v) { return _mm512_reduce_max_epi32(__m512i(v)); }

PL_INLINE VF low_halves(VU v) { return _mm512_cvtph_ps(_mm512_cvtepi32_epi16(__m512i(v))); }
PL_INLINE VU load_u16(const void* p) { return VU(_mm512_cvtepu16_epi32(load<__m256i>(p))); }
PL_INLINE VU load_u8(const void* p) { return VU(_mm512_cvtepu8_epi32(load<__m128i>(p))); }
PL_INLINE VF load_halves(const void* p) { return _mm512_cvtph_ps(load<__m256i>(p)); }
PL_INLINE void store_halves(void* p, VF v) { store(p, _mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT)); }

PL_INLINE VB round_to_bytes(VF a, VF b, VF c, VF d) {
  const __m512i ab = _mm512_packs_epi32(_mm512_cvtps_epi32(a), _mm512_cvtps_epi32(b));
  const __m512i cd = _mm512_packs_epi32(_mm512_cvtps_epi32(c), _mm512_cvtps_epi32(d));
  const VI order = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
  return VB(_mm512_permutexvar_epi32(__m512i(order), _mm512_packs_epi16(ab, cd)));
}

PL_INLINE VI load_byte_pairs(const void* p) { return VI(_mm512_cvtepi8_epi16(load<__m256i>(p))); }

PL_INLINE VU look_up(const uint8_t* table, VU nibbles) {
  return VU(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(load<__m128i>(table)), __m512i(nibbles)));
}

PL_INLINE VI multiply_shorts(VI a, VI b) { return VI(_mm512_madd_epi16(__m512i(a), __m512i(b))); }
PL_INLINE VI multiply_bytes(VU w, VI x) { return VI(_mm512_maddubs_epi16(__m512i(w), __m512i(x))); }
PL_INLINE VI multiply_signed_bytes(VU w, VI x) {
  const __m512i signed_x = _mm512_mask_sub_epi8(__m512i(x), _mm512_movepi8_mask(__m512i(w)), __m512i{}, __m512i(x));
  return multiply_bytes(VU(_mm512_abs_epi8(__m512i(w))), VI(signed_x));
}

}  // namespace pl::PL_ISA

#ifdef __AVX512VNNI__
#include "simd/dot_vnni.h"
#else
#include "simd/dot_pairs.h"
#endif
