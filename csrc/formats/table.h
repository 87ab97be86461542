// What the IQn_K and IQn_KS types share: a weight's n-bit index names a value in a table, and a group's flag adds a
// small shift to all its values.
#pragma once

#include "codebooks.h"
#include "formats/fields.h"

namespace pl::PL_ISA {

constexpr int kTable2[] = {-31, -13, 1, 17};
constexpr int kTable3[] = {-63, -40, -23, -10, 1, 13, 28, 47};
constexpr int kTable5[] = {-126, -114, -103, -92, -83, -74, -65, -57, -50, -43, -36, -30, -24, -18, -12, -6,
                           -1,   5,    11,   17,  23,  29,  36,  43,  51,  59,  68,  77,  87,  97,  109, 121};
constexpr int kTable6[] = {-127, -121, -115, -109, -104, -98, -93, -88, -84, -79, -74, -70, -66, -62, -58, -54,
                           -51,  -47,  -44,  -40,  -37,  -34, -31, -28, -25, -22, -19, -16, -13, -11, -8,  -5,
                           -2,   0,    3,    6,    9,    12,  14,  17,  20,  23,  27,  30,  33,  36,  40,  44,
                           47,   51,   55,   59,   63,   68,  72,  77,  82,  87,  92,  98,  103, 109, 115, 121};

// The values for indices of so many bits. As quants they are kOffset larger, and then at most kMax.
template <int Bits>
struct Values {
  static constexpr const int* kTables[] = {kTable2, kTable3, codebooks::kIQ4_NL_Values, kTable5, kTable6};
  static constexpr int kShifts[] = {5, 4, 4, 2, 1}, kShift = kShifts[Bits - 2];
  static constexpr int kOffset = Bits < 4 ? -kTables[Bits - 2][0] : kByteOffset;
  static constexpr int kMax = Bits == 2 ? 63 : Bits == 3 ? 127 : kSigned;
  static constexpr int kSize = Bits < 4 ? 16 : 1 << Bits;
  static constexpr ValueTable<kSize> kQuants{[](int i) { return kTables[Bits - 2][i % (1 << Bits)] + kOffset; }};
};

// The block ends with the indices: a plane of their low 2 or 4 bits, and then one of any further bits.
// Self provides scale(superblock, pair) and flag(superblock, pair).
template <class Self, int Bytes, int HeadBytes, int Group, int Bits>
struct TableType : FieldLayout<Bytes, HeadBytes> {
  using Base = FieldLayout<Bytes, HeadBytes>;
  using Table = Values<Bits>;
  using Shape = IntegerShape<Group, Table::kMax>;
  static constexpr int kBits = Bits, kLowBits = Bits < 4 ? 2 : 4, kHighBits = Bits - kLowBits;
  static constexpr int kLowAt = Bytes - 32 * Bits, kHighAt = Bytes - 32 * kHighBits;

  static PL_INLINE typename Shape::Scales scales(const uint8_t* superblock) {
    const auto scale = [&](int pair) PL_INLINE_LAMBDA { return Self::scale(superblock, pair); };
    const auto offset = [&](int pair) PL_INLINE_LAMBDA {
      return int16_t(Table::kOffset) - Self::flag(superblock, pair) * int16_t(Table::kShift);
    };
    return Shape::with_offsets(Base::d(superblock), scale, offset);
  }

  static PL_INLINE VU quants(const uint8_t* superblock, size_t sub, int quad) {
    VU low = plane_bits<kLowBits>(Base::from(superblock, kLowAt), sub, quad);
    if constexpr (Bits == 3) low |= plane_bits<1>(Base::from(superblock, kHighAt), sub, quad, kLowBits);
    if constexpr (Bits <= 4) {
      return look_up(Table::kQuants.bytes, low);
    } else {
      const HighBits high = plane_field<kHighBits>(Base::from(superblock, kHighAt), sub, quad);
      return look_up_bytes<Table::kSize>(Table::kQuants.bytes, low, high);
    }
  }

  template <class Order>
  static PL_INLINE void regroup_indices(uint8_t* block) {
    regroup<kLowBits, Order>(Base::from(block, kLowAt));
    if constexpr (kHighBits > 0) regroup<kHighBits, Order>(Base::from(block, kHighAt));
  }

  // The 4-bit types have the panel's period already.
  static PL_INLINE void rearrange(uint8_t* block) {
    if constexpr (Bits != 4) regroup_indices<WithPeriod<32>>(block);
  }
};

}  // namespace pl::PL_ISA
