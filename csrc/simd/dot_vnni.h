// Integer dot products with VNNI. portable.h documents the operations.
#pragma once

namespace pl::PL_ISA {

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

}  // namespace pl::PL_ISA
