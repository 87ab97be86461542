// Q6_K: 256 weights in sixteen groups with signed 8-bit scales; weight = d * scale * (quant - 32).
#include "formats/define.h"

namespace pl::PL_ISA {
namespace {

// Words 0-31 are low nibbles, 32-47 the two high bits, 48-51 the scales; d comes last.
struct Q6_K : Layout<256, 210, 208> {
  using Shape = Block256<16, 63>;
  static constexpr int kUnroll = 4, kDirectTokens = kLanes == 8 ? 2 : kTile;  // AVX2 has no registers for more

  static PL_INLINE Shape::Scales scales(const uint8_t* superblock) {
    const auto scale = [&](int group) { return signed_byte(word(superblock, 48 + group / 4), group % 4); };
    return Shape::Scales::centered(load_halves(odd_field(superblock)), 32, scale);
  }

  static PL_INLINE VU quants(const uint8_t* superblock, size_t sub, int quad) {
    const size_t half = sub >> 2, quarter = sub & 3;
    const VU low = nibbles(word(superblock, half * 16 + (quarter & 1) * 8 + quad), quarter >> 1);
    const VU high = word(superblock, 32 + half * 8 + quad);
    return low | (move_bit(high, 2 * quarter, 4) & 0x30303030);
  }
};

}  // namespace

extern const Format kQ6_K = define_format<Q6_K>(14);

}  // namespace pl::PL_ISA
