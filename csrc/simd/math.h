// Elementary functions on vectors. Each lane's result depends on that lane alone.
#pragma once

#include "simd/simd.h"

namespace pl::PL_ISA {

constexpr float kLog2E = 1.44269504088896341f;
constexpr float kInfinity = __builtin_inff();

// Adding this to a small number leaves its nearest integer in the low bits.
constexpr float kRounder = 0x1.8p23f;

constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
constexpr int round_up(int a, int b) { return ceil_div(a, b) * b; }

// 2^x for x <= 127, within 3e-7 of the true value, and exactly 0 from -127 down.
PL_INLINE VF exp2(VF x) {
  x = max(splat(-127), x);
  const VF rounded = x + (kRounder + 127);
  const VF f = x - (rounded - (kRounder + 127));
  VF p = fma(f, splat(1.3264727e-3f), splat(9.6715129e-3f));
  p = fma(p, f, splat(5.5507336e-2f));
  p = fma(p, f, splat(2.4022242e-1f));
  p = fma(p, f, splat(6.9314698e-1f));
  return fma(p, f, splat(1)) * VF(VU(rounded) << 23);
}

PL_INLINE VF sigmoid(VF x) { return 1.0f / (1.0f + exp2(min(splat(126), x * -kLog2E))); }

// The bits of |v|. They order like the numbers do, with NaN above all, so an integer maximum never hides a fault.
PL_INLINE VI magnitude_bits(VF v) { return VI(v) & 0x7fffffff; }
PL_INLINE float from_bits(int32_t bits) { return load<float>(&bits); }

PL_INLINE VI lane_numbers() {
  VI numbers;
  for (int i = 0; i < kLanes; i++) numbers[i] = i;
  return numbers;
}

}  // namespace pl::PL_ISA
