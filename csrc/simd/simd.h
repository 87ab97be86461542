// The vector vocabulary of the kernels. The build compiles them once for each instruction set, with PL_ISA naming
// both the header below and the namespace, so no two sets ever share a symbol.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#define PL_INLINE inline __attribute__((always_inline))
#define PL_INLINE_LAMBDA __attribute__((always_inline))
#define PL_UNROLL _Pragma("GCC unroll 16")
#define PL_NO_UNROLL _Pragma("GCC unroll 1")

namespace pl::PL_ISA {

#if defined(__AVX512BW__) && PL_ISA_LEVEL >= 2
constexpr int kLanes = 16;
#elif defined(__AVX2__) && PL_ISA_LEVEL == 1
constexpr int kLanes = 8;
#elif PL_ISA_LEVEL == 0 || (defined(__ARM_FEATURE_DOTPROD) && PL_ISA_LEVEL == -1)
constexpr int kLanes = 4;
#else
#error "the compiler flags do not match PL_ISA_LEVEL"
#endif

constexpr int kVectorBytes = 4 * kLanes;
typedef float VF __attribute__((vector_size(kVectorBytes)));
typedef int32_t VI __attribute__((vector_size(kVectorBytes)));
typedef uint32_t VU __attribute__((vector_size(kVectorBytes)));
typedef uint16_t VS __attribute__((vector_size(kVectorBytes)));
typedef int8_t VB __attribute__((vector_size(kVectorBytes)));

// Stands for the largest weight in `mac<Max>` when the weights are signed bytes that went through `from_signed`.
constexpr int kSigned = 255;

// The activation quantizer keeps the positive and the negative sum of every 32 inputs within this bound, so that
// their product with 4-bit weights fits 16 bits.
constexpr int kMaxSignedSum = 32767 / 15;

template <class V>
PL_INLINE V load(const void* p) {
  V v;
  memcpy(&v, p, sizeof v);
  return v;
}

template <class V>
PL_INLINE void store(void* p, V v) {
  memcpy(p, &v, sizeof v);
}

PL_INLINE VF splat(float x) { return x - VF{}; }
PL_INLINE VI splat_word(const void* p) { return load<int32_t>(p) + VI{}; }
PL_INLINE VF to_float(VI v) { return __builtin_convertvector(v, VF); }

// Both give `b` when it is NaN, so a fault is never clamped away.
template <class V>
PL_INLINE V max(V a, V b) {
  return a > b ? a : b;
}
template <class V>
PL_INLINE V min(V a, V b) {
  return a < b ? a : b;
}

}  // namespace pl::PL_ISA

#include "simd/bytes.h"
#if PL_ISA_LEVEL >= 2
#include "simd/avx512.h"
#elif PL_ISA_LEVEL == 1
#include "simd/avx2.h"
#elif PL_ISA_LEVEL == -1
#include "simd/neon.h"
#else
#include "simd/portable.h"
#endif
