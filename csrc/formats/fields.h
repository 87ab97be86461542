// What ik_llama.cpp's types of 256 weights share: weight = d * scale * value, with the integers packed in arrays of
// bit fields. d is the row's head, or without one the fp16 number that starts the block.
#pragma once

#include "formats/define.h"
#include "simd/byte_table.h"
#include "simd/shorts.h"

namespace pl::PL_ISA {

// An array of fields at byte `at` of the file's block. They fill the lowest bits of `period` bytes in turn, then the
// next bits of the same bytes, and when those are full the next `period` bytes.
struct Fields {
  int at, width, period = 1;

  constexpr int first_bit(int n) const {
    return 8 * (at + n * width / (8 * period) * period + n % period) + n / period * width % 8;
  }
};

// Such an array has a field for each weight too, and is then called a plane. A panel keeps a plane with the period
// 4 * Width, which gives every sub-block Width words of its own, so that one short loop reads them all.
template <int Width>
PL_INLINE HighBits plane_field(const uint8_t* plane, size_t sub, int quad) {
  return {load<VU>(plane + (Width * sub + quad % Width) * kVectorBytes), quad / Width * Width};
}

template <int Width>
PL_INLINE VU plane_bits(const uint8_t* plane, size_t sub, int quad, int to_bit = 0) {
  const auto [word, first] = plane_field<Width>(plane, sub, quad);
  return move_bit(word, first, to_bit) & (((1 << Width) - 1) << to_bit) * 0x01010101u;
}

// Brings a plane into that order. Order::first_bit(width, sub, quad) tells where a quad's first field is before.
template <int Width, class Order, int Subs = 8>
__attribute__((noinline)) void regroup(uint8_t* plane) {
  VU before[Width * Subs];
  memcpy(before, plane, sizeof before);
  PL_NO_UNROLL
  for (unsigned sub = 0; sub < Subs; sub++) {
    VU words[Width] = {};
    PL_EACH(quad, 8) {
      const unsigned bit = Order::first_bit(Width, sub, quad);
      words[quad % Width] |= (before[bit / 32] >> bit % 8 & ((1 << Width) - 1) * 0x01010101u) << quad / Width * Width;
    }
    PL_EACH(i, Width) store(plane + (Width * sub + i) * kVectorBytes, words[i]);
  }
}

template <int Period>
struct WithPeriod {
  static PL_INLINE unsigned first_bit(int width, unsigned sub, int quad) {
    const unsigned round = sub * (kSubBlock / Period) + 4 * quad / Period;
    return 8 * (round * width / 8 * Period + 4 * quad % Period) + round * width % 8;
  }
};

// Scales are worked out for two groups at a time, with the even one's in the low half of a lane.
typedef int16_t GroupPair __attribute__((vector_size(kVectorBytes)));

PL_INLINE GroupPair pair_of(VU even, VU odd) { return GroupPair(pair_shorts(even, odd)); }

// From four groups' signed bytes.
PL_INLINE GroupPair signed_pair(VU word, int pair) {
  return GroupPair(pick_bytes(word, kZeroByte, 2 * pair, kZeroByte, 2 * pair + 1)) >> 8;
}

// What is added to a signed byte to make it a quant. Only Arm multiplies signed bytes at no extra cost.
constexpr int kByteOffset = kSumsInShorts ? 127 : kSignedOffset;

// With kSigned, quants are bytes within +-127 plus kByteOffset. Sums of 16 bits then need inputs with bounded pairs,
// for which the kernels of 7-bit quants will do. Those have three instructions a product, where signed bytes take four.
template <int Group, int Top, int Max = Top == kSigned && kSumsInShorts ? 127 : Top>
struct IntegerShape : Block256<Group, Max> {
  using Base = Block256<Group, Max>;
  static constexpr InputKind kInput = Max == Top ? kBlock256Input : kPairBoundInput;
  static_assert(2 * 127 * kMaxPairSum <= 32767);

  // weight = d * scale * (quant - offset), where functions give those two for a pair. The offsets are multiplied apart,
  // as minimums.
  template <class ScaleOf, class OffsetOf>
  static PL_INLINE typename Base::Scales with_offsets(VF d, ScaleOf scale_of, OffsetOf offset_of) {
    typename Base::Scales out;
    out.d = out.dmin = d;
    PL_EACH(pair, Base::kGroups / 2) {
      const GroupPair scales = scale_of(pair);
      out.scale[2 * pair] = lane_scale<Max>(kSumsInShorts ? VI(scales) : VI(VU(scales) << 16) >> 16);
      out.scale[2 * pair + 1] = lane_scale<Max>(VI(scales) >> 16);
      out.min_pairs[pair] = VI(scales * offset_of(pair));
    }
    return out;
  }

  // The integers are exact as floats, so each weight is rounded once.
  static __attribute__((noinline)) void dequantize(const typename Base::Unpacked& u, int, VF* columns) {
    for (int i = 0; i < kSuperblock; i++) {
      const VF quant = quant_value<Max>(u.q[i / kSubBlock][i / 4 % 8], i % 4);
      columns[i] = u.all.d * (u.all.scale_of(i / Group) * quant - u.all.min_of(i / Group));
    }
  }
};

template <int Bytes, int HeadBytes>
struct FieldLayout : Layout<256, Bytes, 0, HeadBytes> {
  using Base = Layout<256, Bytes, 0, HeadBytes>;
  static constexpr int kUnroll = 1, kDirectTokens = 2;

  // The transposed words from byte `at` of the file's block on.
  template <class Byte>
  static PL_INLINE Byte* from(Byte* block, int at) {
    return block + (at - Base::kOdd) * kLanes;
  }

  // The low half of each lane has the file's 16 bits from `bit` on, which is a multiple of 16.
  static PL_INLINE VU sixteen_bits(const uint8_t* block, int bit) {
    bit -= 8 * Base::kOdd;
    return bit < 0 ? load_u16(Base::odd_field(block)) : Base::word(block, bit / 32) >> bit % 32;
  }

  // Fields 2 * pair and 2 * pair + 1. All pairs in the same 16 bits share the first two steps.
  static PL_INLINE GroupPair fields(const uint8_t* block, Fields array, int pair) {
    const int even = array.first_bit(2 * pair), odd = array.first_bit(2 * pair + 1);
    const VU both = sixteen_bits(block, even / 16 * 16);
    const VU apart = VU(pair_of(both, both >> (odd - even)));
    return GroupPair(apart >> even % 16 & ((1 << array.width) - 1) * 0x00010001);
  }

  static PL_INLINE VF d(const uint8_t* block) {
    if (HeadBytes) return splat(1);
    return Base::kOdd ? load_halves(Base::odd_field(block)) : low_halves(Base::word(block, 0));
  }
};

}  // namespace pl::PL_ISA
