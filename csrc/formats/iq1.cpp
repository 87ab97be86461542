// IQ1_S, IQ1_M and their _R4 namesakes: weight = d * scale * (level ± 1/8), with levels -1, 0 and 1 in a grid of eight
// weights. Quants count in quarters, from -9/8 up.
#include "formats/grid.h"
#include "formats/interleaved.h"
#include "simd/word_table.h"

namespace pl::PL_ISA {
namespace {

// Besides scales(superblock), F provides a sub-block's four 11-bit indices: low_bytes(superblock, sub), and the 16 bits
// that start rest(superblock, sub). With groups of 32, those are three high bits of each index, the scale, and a minus
// bit for all. With groups of 16, they are a nibble for each index: its high bits and its own minus bit.
template <int Group>
struct TernaryShape : Block256<Group, 15> {
  using Base = Block256<Group, 15>;
  static constexpr int kStride = Group == 32 ? 3 : 4;

  template <class ScaleOf>
  static PL_INLINE typename Base::Scales quarters(VF d, ScaleOf scale_of) {
    return Base::Scales::centered(d * 0.25f, 4.5f, scale_of);
  }

  template <class F>
  static PL_INLINE void unpack(const uint8_t* superblock, int subs, typename Base::Unpacked& out) {
    // With smaller blocks a row may end inside a superblock. The inputs beyond that are zero.
    uint8_t padded[8 * F::kSubBlockBytes];
    if (F::kWeights < kSuperblock && subs < 8) {
      memset(padded, 0, sizeof padded);
      superblock = static_cast<uint8_t*>(memcpy(padded, superblock, subs * F::kSubBlockBytes));
    }
    VU indices[8][2];  // a lane of indices[sub][i] has those of entries i and i + 2
    PL_EACH(sub, 8) {
      const VU rest = F::rest(superblock, sub), high = VU(pair_shorts(rest, rest >> 2 * kStride));
      const VU low = F::low_bytes(superblock, sub);
      PL_EACH(i, 2) indices[sub][i] = (low >> 8 * i & 0x00ff00ff) | (high << (8 - i * kStride) & 0x07000700);
    }
    out.all = F::scales(superblock);
    PL_NO_UNROLL
    for (size_t sub = 0; sub < 8; sub++) {
      VU entries[4];
      PL_EACH(i, 2) look_up_words(codebooks::kIQ1_S_Grid, &indices[sub][i], entries[i], entries[i + 2]);
      const VU rest = F::rest(superblock, sub);
      PL_EACH(entry, 4) {
        const VU minus = VU(VI(rest << (Group == 32 ? 16 : 28 - 4 * entry)) >> 31);
        const VU quants = entries[entry] | (~minus & 0x11111111);
        PL_EACH(half, 2) out.q[sub][2 * entry + half] = nibbles(quants, half);
      }
    }
  }
};

PL_INLINE VI odd_scale(VU from_bit_0) { return odd_number(from_bit_0 & 7); }

// Words 0-7 are the low bytes, and 8-11 the rest.
template <int Bytes, int Group>
struct LargeBlocks : GridLayout<Bytes> {
  using Shape = TernaryShape<Group>;

  static PL_INLINE VU low_bytes(const uint8_t* superblock, size_t sub) { return LargeBlocks::word(superblock, sub); }
  static PL_INLINE VU rest(const uint8_t* superblock, size_t sub) {
    return LargeBlocks::word(superblock, 8 + sub / 2) >> sub % 2 * 16;
  }
};

struct IQ1_S : LargeBlocks<50, 32> {
  static PL_INLINE Shape::Scales scales(const uint8_t* superblock) {
    return Shape::quarters(d(superblock), [&](int group) { return odd_scale(rest(superblock, group) >> 12); });
  }
};

// Words 12-13 are four 16-bit fields, each with four 3-bit scales and, on top, a nibble of d.
struct IQ1_M : LargeBlocks<56, 16> {
  static PL_INLINE Shape::Scales scales(const uint8_t* superblock) {
    VU d = {};
    PL_EACH(i, 4) d |= field(superblock, 12, 4 * i + 3, 4) << 4 * i;
    const auto scale = [&](int group) { return odd_scale(field(superblock, 12, group / 4, 16) >> group % 4 * 3); };
    return Shape::quarters(low_halves(d), scale);
  }
};

// The _R4 types have a head in place of d, and a block for each sub-block: the low bytes, and the rest.
template <int Bytes, int Group>
struct SmallBlocks : Layout<32, Bytes, 4, 2> {
  using Shape = TernaryShape<Group>;
  static constexpr int kDirectTokens = 0;

  static PL_INLINE VU low_bytes(const uint8_t* superblock, size_t sub) { return SmallBlocks::word(superblock, 0, sub); }
  static PL_INLINE VU rest(const uint8_t* superblock, size_t sub) {
    return load_u16(SmallBlocks::odd_field(superblock, sub));
  }
};

struct IQ1_S_R4 : SmallBlocks<6, 32> {
  static PL_INLINE Shape::Scales scales(const uint8_t* superblock) {
    return Shape::quarters(splat(1), [&](int group) { return odd_scale(rest(superblock, group) >> 12); });
  }
};

// A last byte has two scales, from 0 to 15.
struct IQ1_M_R4 : SmallBlocks<7, 16> {
  static PL_INLINE Shape::Scales scales(const uint8_t* superblock) {
    const auto both = [&](int sub) { return load_u8(odd_field(superblock, sub) + 2 * kLanes); };
    return Shape::quarters(splat(1), [&](int group) { return bits(both(group / 2), group % 2 * 4, 4); });
  }
};

}  // namespace

extern const Format kIQ1_S = define_format<IQ1_S>(19), kIQ1_M = define_format<IQ1_M>(29),
                    kIQ1_S_R4 = define_format<IQ1_S_R4, FourRows<IQ1_S_R4, 0, 4>>(219),
                    kIQ1_M_R4 = define_format<IQ1_M_R4, FourRows<IQ1_M_R4, 0, 7>>(229);

}  // namespace pl::PL_ISA
