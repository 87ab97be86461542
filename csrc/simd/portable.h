// Any CPU: 128-bit compiler vectors. This header also documents the operations that every instruction set provides.
#pragma once

namespace pl::portable {

constexpr int kTile = 2;       // tokens that a micro-kernel multiplies at once, against two panels
constexpr int kValueTile = 4;  // query rows that attention multiplies at once, against two vectors of values

PL_INLINE VF fma(VF a, VF b, VF c) { return a * b + c; }
PL_INLINE float reduce_add(VF v) { return (v[0] + v[2]) + (v[1] + v[3]); }
PL_INLINE float reduce_max(VF v) { return max(max(v[0], v[2]), max(v[1], v[3])); }
PL_INLINE int32_t reduce_max(VI v) { return max(max(v[0], v[2]), max(v[1], v[3])); }

// The fp16 number in the low half of each lane.
PL_INLINE VF low_halves(VU v) {
  const VI magnitude = VI(v & 0x7fff);
  const VI normal = (magnitude << 13) + (magnitude >= 0x7c00 ? 224 << 23 : 112 << 23);
  const VI bits = magnitude < 0x400 ? VI(to_float(magnitude) * 0x1p-24f) : normal;
  return VF(VU(bits) | (v >> 15 << 31));
}

PL_INLINE VU load_u16(const void* p) {
  typedef uint16_t Narrow __attribute__((vector_size(2 * kLanes)));
  return __builtin_convertvector(load<Narrow>(p), VU);
}

PL_INLINE VU load_u8(const void* p) {
  typedef uint8_t Narrow __attribute__((vector_size(kLanes)));
  return __builtin_convertvector(load<Narrow>(p), VU);
}

PL_INLINE VF load_halves(const void* p) { return low_halves(load_u16(p)); }

// Rounds to the nearest fp16, ties to even.
PL_INLINE void store_halves(void* p, VF v) {
  typedef uint16_t Narrow __attribute__((vector_size(2 * kLanes)));
  const VU magnitude = VU(v) & 0x7fffffff;
  const VU subnormal = VU(VF(magnitude) + 0.5f) & 0x7ff;
  const VU normal = (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  VU bits = magnitude < (113u << 23) ? subnormal : min(normal, 0x7c00 + VU{});
  bits = magnitude > 0x7f800000 ? 0x7e00 + VU{} : bits;
  store(p, __builtin_convertvector(bits | (VU(v) >> 31 << 15), Narrow));
}

// Rounds four vectors within [-127, 127] to bytes, in order.
PL_INLINE VB round_to_bytes(VF a, VF b, VF c, VF d) {
  const VF parts[] = {a, b, c, d};
  VB bytes;
  for (int i = 0; i < 4 * kLanes; i++) bytes[i] = int8_t(VI(parts[i / kLanes] + 0x1.8p23f)[i % kLanes]);
  return bytes;
}

// 2 * kLanes signed bytes, widened to 16 bits each.
PL_INLINE VI load_byte_pairs(const void* p) {
  typedef int8_t Narrow __attribute__((vector_size(2 * kLanes)));
  typedef int16_t Wide __attribute__((vector_size(kVectorBytes)));
  return VI(__builtin_convertvector(load<Narrow>(p), Wide));
}

// Replaces each byte by that entry of the table, which for the other sets has 16. Not inlined: it goes byte by byte.
inline __attribute__((noinline)) VU look_up(const uint8_t* table, VU nibbles) {
  VB bytes = VB(nibbles);
  for (int i = 0; i < kVectorBytes; i++) bytes[i] = table[bytes[i]];
  return VU(bytes);
}

PL_INLINE VI low_i16(VI v) { return VI(VU(v) << 16) >> 16; }

// sum + the dot product of each lane's two 16-bit numbers.
PL_INLINE VI dot2(VI sum, VI a, VI b) { return sum + low_i16(a) * low_i16(b) + (a >> 16) * (b >> 16); }

// A lane's dot product of weight bytes (0 to Max) and signed input bytes is built in runs of at most kRun<Max> quads:
//
//   part = start(sum);  part = mac<Max>(part, w, x) ...;  sum = finish(sum, part)
//   part = 0;           part = mac<Max>(part, w, x) ...;  sum = finish_scaled<Max>(sum, part, lane_scale<Max>(s))
//
// What `part` holds is the instruction set's business.
template <int Max>
constexpr int kRun = 8;

// Signed weights are stored as from_signed(w), which mac<kSigned> reads as w + kSignedOffset.
constexpr int kSignedOffset = 128;
PL_INLINE VU from_signed(VU w) { return w ^ 0x80808080; }

template <int Max>
PL_INLINE VI mac(VI part, VU w, VI x) {
  typedef int16_t Short __attribute__((vector_size(kVectorBytes)));
  const VI even = VI(Short(w & 0x00ff00ff) * (Short(VS(x) << 8) >> 8));
  const VI odd = VI(Short(VS(w) >> 8) * (Short(x) >> 8));
  return part + low_i16(even) + (even >> 16) + low_i16(odd) + (odd >> 16);
}

PL_INLINE VI start(VI sum) { return sum; }
PL_INLINE VI finish(VI, VI part) { return part; }

template <int Max>
PL_INLINE VI lane_scale(VI scale) {
  return scale;
}

template <int Max>
PL_INLINE VI finish_scaled(VI sum, VI part, VI scale) {
  return sum + part * scale;
}

}  // namespace pl::portable
