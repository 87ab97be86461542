// IQ1_S and IQ1_M: weight = d * (2 * scale + 1) * (level ± 1/8), with levels -1, 0 and 1 in a grid of eight weights.
// A set flag means minus. Words 0-7 are the low bytes of 11-bit indices. The two _R4 types have the same grid.
#include "formats/grid.h"
#include "formats/interleaved.h"

namespace pl::PL_ISA {
namespace {

template <class Base, int Group>
struct Iq1 : Base {
  using Shape = GridShape<Group, 15, 8>;
  static constexpr auto& kGrid = codebooks::kIQ1_S_Grid;
  // In quarters, from -9/8 up.
  static constexpr ValueTable<> kValues{[](int i) { return 4 * (codebooks::kIQ1_S_Levels[i % 4] + 1) + (i < 8); }};

  template <class ScaleOf>
  static PL_INLINE typename Shape::Scales quarters(VF d, ScaleOf scale_of) {
    return Shape::Scales::centered(d * 0.25f, 4.5f, scale_of);
  }
};

PL_INLINE VI odd_scale(VU from_bit_0) { return odd_number(from_bit_0 & 7); }

// The flags of a sub-block, from bit 31 or from the top bits of four nibbles.
PL_INLINE VU one_flag(VU word) { return VU(VI(word) >> 31); }
PL_INLINE VU four_flags(VU word) {
  // The product brings bits 3, 7, 11 and 15 together at bits 12 to 15.
  return ((word & 0x8888) * 0x249 >> 12 & 15) * 0x11111111;
}

// From word 8 on, 16 bits a sub-block: the three high bits of four indices, three bits of scale, and the flag.
struct IQ1_S : Iq1<GridLayout<50>, 32> {
  static PL_INLINE Shape::Scales scales(const uint8_t* superblock) {
    return quarters(d(superblock), [&](int group) { return odd_scale(field(superblock, 8, 4 * group + 3, 4)); });
  }
  static PL_INLINE VU indices(const uint8_t* superblock, int sub, int pair) {
    return low_bytes(superblock, sub, pair) | high_bits(superblock, 8 + sub / 2, sub % 2 * 16, 3, 3, pair);
  }
  static PL_INLINE VU flags(const uint8_t* superblock, int sub) {
    return one_flag(word(superblock, 8 + sub / 2) << (sub % 2 ? 0 : 16));
  }
};

// From word 8 on, a nibble for each index: its high bits and its flag. Words 12-13 are four 16-bit fields, each with
// four 3-bit scales and, on top, a nibble of d.
struct IQ1_M : Iq1<GridLayout<56>, 16> {
  static PL_INLINE Shape::Scales scales(const uint8_t* superblock) {
    VU d = {};
    PL_EACH(i, 4) d |= field(superblock, 12, 4 * i + 3, 4) << 4 * i;
    return quarters(low_halves(d),
                    [&](int group) { return odd_scale(field(superblock, 12, group / 4, 16) >> group % 4 * 3); });
  }
  static PL_INLINE VU indices(const uint8_t* superblock, int sub, int pair) {
    return low_bytes(superblock, sub, pair) | high_bits(superblock, 8 + sub / 2, sub % 2 * 16, 4, 3, pair);
  }
  static PL_INLINE VU flags(const uint8_t* superblock, int sub) { return four_flags(field(superblock, 8, sub, 16)); }
};

// The _R4 types have a head in place of d, and blocks of 32: a word of low bytes, and the 16 bits that the type above
// has for a sub-block. Stride is the distance there from one index's high bits to the next's.
template <int Bytes, int Group, int Stride>
struct SmallBlocks : Iq1<Layout<32, Bytes, 4, 2>, Group> {
  using Base = Layout<32, Bytes, 4, 2>;
  static constexpr int kDirectTokens = 0;

  static PL_INLINE VU rest(const uint8_t* superblock, int sub) { return load_u16(Base::odd_field(superblock, sub)); }
  static PL_INLINE VU indices(const uint8_t* superblock, int sub, int pair) {
    return low_index_bytes(Base::word(superblock, 0, sub), pair) |
           high_index_bits(rest(superblock, sub), 0, Stride, 3, pair);
  }
};

struct IQ1_S_R4 : SmallBlocks<6, 32, 3> {
  static PL_INLINE Shape::Scales scales(const uint8_t* superblock) {
    return quarters(splat(1), [&](int group) { return odd_scale(rest(superblock, group) >> 12); });
  }
  static PL_INLINE VU flags(const uint8_t* superblock, int sub) { return one_flag(rest(superblock, sub) << 16); }
};

// The last byte is two scales, from 0 to 15.
struct IQ1_M_R4 : SmallBlocks<7, 16, 4> {
  static PL_INLINE Shape::Scales scales(const uint8_t* superblock) {
    const auto both = [&](int sub) { return load_u8(odd_field(superblock, sub) + 2 * kLanes); };
    return quarters(splat(1), [&](int group) { return bits(both(group / 2), group % 2 * 4, 4); });
  }
  static PL_INLINE VU flags(const uint8_t* superblock, int sub) { return four_flags(rest(superblock, sub)); }
};

}  // namespace

extern const Format kIQ1_S = define_format<IQ1_S>(19), kIQ1_M = define_format<IQ1_M>(29),
                    kIQ1_S_R4 = define_format<IQ1_S_R4, FourRows<IQ1_S_R4, 0, 4>>(219),
                    kIQ1_M_R4 = define_format<IQ1_M_R4, FourRows<IQ1_M_R4, 0, 7>>(229);

}  // namespace pl::PL_ISA
