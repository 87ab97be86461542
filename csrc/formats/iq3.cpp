// IQ3_XXS and IQ3_S: grids of four weights, whose index bytes fill words 0-15. The quants count in twos.
#include "formats/grid.h"

namespace pl::PL_ISA {
namespace {

// Words 16-23 have 28 signs and the scale of a sub-block each. weight = d / 4 * (2 * scale + 1) * sign * level.
struct IQ3_XXS : GridLayout<98> {
  static constexpr int kTop = codebooks::kIQ3_XXS_Levels[7];
  using Shape = GridShape<32, kTop, 4>;
  static constexpr auto& kGrid = codebooks::kIQ3_XXS_Grid;
  static constexpr ValueTable kValues = signed_levels(codebooks::kIQ3_XXS_Levels, kTop, 2);

  static PL_INLINE Shape::Scales scales(const uint8_t* superblock) {
    const auto scale = [&](int group) { return odd_number(word(superblock, 16 + group) >> 28); };
    return Shape::Scales::centered(d(superblock) * 0.5f, kTop * 0.5f, scale);
  }
  static PL_INLINE VU indices(const uint8_t* superblock, int sub, int pair) {
    return low_bytes(superblock, 2 * sub, pair);
  }
  static PL_INLINE VU flags(const uint8_t* superblock, int sub) { return from_parities(word(superblock, 16 + sub)); }
  static void rearrange(uint8_t* block) { PL_EACH(sub, 8) rewrite(block, 16 + sub, to_parities); }
};

// Words 16-17 are the indices' ninth bits, 18-25 the signs, 26 the scales. weight = d * (2 * scale + 1) * sign * level.
struct IQ3_S : GridLayout<110> {
  static constexpr int kTop = codebooks::kIQ3_S_Levels[7];
  using Shape = GridShape<32, kTop, 4>;
  static constexpr auto& kGrid = codebooks::kIQ3_S_Grid;
  static constexpr ValueTable kValues = signed_levels(codebooks::kIQ3_S_Levels, kTop, 2);

  static PL_INLINE Shape::Scales scales(const uint8_t* superblock) {
    const auto scale = [&](int group) { return odd_number(field(superblock, 26, group, 4)); };
    return Shape::Scales::centered(d(superblock) * 2, kTop * 0.5f, scale);
  }
  static PL_INLINE VU indices(const uint8_t* superblock, int sub, int pair) {
    return low_bytes(superblock, 2 * sub, pair) | high_bits(superblock, 16 + sub / 4, sub % 4 * 8, 1, pair);
  }
  static PL_INLINE VU flags(const uint8_t* superblock, int sub) { return word(superblock, 18 + sub); }
  static void rearrange(uint8_t* block) { PL_EACH(sub, 8) rewrite(block, 18 + sub, spread_signs); }
};

}  // namespace

extern const Format kIQ3_XXS = define_format<IQ3_XXS>(18), kIQ3_S = define_format<IQ3_S>(21);

}  // namespace pl::PL_ISA
