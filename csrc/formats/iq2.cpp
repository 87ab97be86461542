// IQ2_XXS, IQ2_XS and IQ2_S: weight = d / 8 * (2 * scale + 1) * sign * level, with grids of eight weights.
#include "formats/grid.h"

namespace pl::PL_ISA {
namespace {

constexpr int kTop = codebooks::kIQ2_XXS_Levels[2];

template <int Bytes, int Group>
struct Iq2 : GridLayout<Bytes> {
  using Shape = GridShape<Group, 2 * kTop, 8>;
  static constexpr ValueTable kValues = signed_levels(codebooks::kIQ2_XXS_Levels, kTop, 1);

  // Scale `group` is nibble first + group * stride of the block's words.
  static PL_INLINE typename Shape::Scales scales_at(const uint8_t* superblock, int first, int stride) {
    const auto scale = [&](int group) { return odd_number(Iq2::field(superblock, 0, first + group * stride, 4)); };
    return Shape::Scales::centered(Iq2::d(superblock) * 0.125f, kTop, scale);
  }
};

// Two words a sub-block: four indices; then 28 signs and the scale.
struct IQ2_XXS : Iq2<66, 32> {
  static constexpr auto& kGrid = codebooks::kIQ2_XXS_Grid;

  static PL_INLINE Shape::Scales scales(const uint8_t* superblock) { return scales_at(superblock, 15, 16); }
  static PL_INLINE VU indices(const uint8_t* superblock, int sub, int pair) {
    return low_bytes(superblock, 2 * sub, pair);
  }
  static PL_INLINE VU flags(const uint8_t* superblock, int sub) { return from_parities(word(superblock, 2 * sub + 1)); }
  static void rearrange(uint8_t* block) { PL_EACH(sub, 8) rewrite(block, 2 * sub + 1, to_parities); }
};

// In the file, 16 bits for each eight weights: a 9-bit index and 7 signs. Words 16 and 17 are the scales.
// In a panel, a sub-block is laid out as in IQ2_XXS, with the ninth bits where that has its scale.
struct IQ2_XS : Iq2<74, 16> {
  static constexpr auto& kGrid = codebooks::kIQ2_XS_Grid;

  static PL_INLINE Shape::Scales scales(const uint8_t* superblock) { return scales_at(superblock, 16 * 8, 1); }
  static PL_INLINE VU indices(const uint8_t* superblock, int sub, int pair) {
    return low_bytes(superblock, 2 * sub, pair) | high_bits(superblock, 2 * sub + 1, 28, 1, pair);
  }
  static PL_INLINE VU flags(const uint8_t* superblock, int sub) { return from_parities(word(superblock, 2 * sub + 1)); }

  static void rearrange(uint8_t* block) {
    for (int sub = 0; sub < 8; sub++) {
      VU low = {}, rest = {};
      PL_EACH(entry, 4) {
        const VU code = field(block, 2 * sub, entry, 16);
        low |= (code & 0xff) << 8 * entry;
        rest |= code >> 9 << 7 * entry | (code >> 8 & 1) << (28 + entry);
      }
      store(block + 2 * sub * kVectorBytes, low);
      store(block + (2 * sub + 1) * kVectorBytes, to_parities(rest));
    }
  }
};

// Words 0-7 are the low bytes of 10-bit indices, 8-15 the signs, 16-17 the indices' high bits, 18-19 the scales.
struct IQ2_S : Iq2<82, 16> {
  static constexpr auto& kGrid = codebooks::kIQ2_S_Grid;

  static PL_INLINE Shape::Scales scales(const uint8_t* superblock) { return scales_at(superblock, 18 * 8, 1); }
  static PL_INLINE VU indices(const uint8_t* superblock, int sub, int pair) {
    return low_bytes(superblock, sub, pair) | high_bits(superblock, 16 + sub / 4, sub % 4 * 8, 2, pair);
  }
  static PL_INLINE VU flags(const uint8_t* superblock, int sub) { return word(superblock, 8 + sub); }
  static void rearrange(uint8_t* block) { PL_EACH(sub, 8) rewrite(block, 8 + sub, spread_signs); }
};

}  // namespace

extern const Format kIQ2_XXS = define_format<IQ2_XXS>(16), kIQ2_XS = define_format<IQ2_XS>(17),
                    kIQ2_S = define_format<IQ2_S>(22);

}  // namespace pl::PL_ISA
