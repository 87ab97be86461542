// The trellis types IQ1_KT to IQ4_KT: rows with a head, and blocks of eight groups. A seed starts a generator of random
// numbers, which gives a run of 8 values, or 4 in IQ4_KT.
#include "codebooks.h"
#include "formats/fields.h"

namespace pl::PL_ISA {
namespace {

constexpr uint32_t kFirstState = 4096;  // for the seed 0
constexpr int kMiddle = 126;            // a value is a sum of four 6-bit numbers, less this

// Each step multiplies the state by a constant. With its powers, no step has to wait for the one before.
constexpr uint32_t kFactor = 0xCBAC1FED, kSquare = kFactor * kFactor, kFourth = kSquare * kSquare;
constexpr uint32_t kPowers[] = {kFactor,          kSquare,          kFactor* kSquare,          kFourth,
                                kFactor* kFourth, kSquare* kFourth, kFactor* kSquare* kFourth, kFourth* kFourth};

// Byte i is the sum of the low six bits of each byte of the state, after first + i + 1 steps. Products with ones make
// the sums. Two of them share a `part`, a byte apart, which fits also where that has 16-bit halves.
PL_INLINE VU four_sums(VU state, int first) {
  const auto add_sum = [&](VI part, int step, int shift, int factor) PL_INLINE_LAMBDA {
    return mac<63>(part, state * (kPowers[step] << shift) & 0x3f3f3f3fu << shift, factor * 0x01010101 + VI{});
  };
  const auto two_sums = [&](int step) PL_INLINE_LAMBDA {
    // Where bytes are multiplied as unsigned, the two products move a sum up by a byte at no cost.
    const VI upper = kByteOffset ? add_sum(VI{}, step + 1, 2, 64) : add_sum(VI{}, step + 1, 0, 1) << 8;
    return VU(finish(VI{}, add_sum(upper, step, 0, 1)));
  };
  return two_sums(first) | two_sums(first + 2) << 16;
}

// Self provides scale(superblock, pair) and state(superblock, sub, run).
template <class Self, int Bytes, int RunQuads = 2>
struct Trellis : FieldLayout<Bytes, 4> {
  using Shape = IntegerShape<32, kSigned>;
  static constexpr int kDirectTokens = 1;
  static constexpr int kOffset = kByteOffset ? kMiddle : 0;  // where quants are unsigned, the sums will do
  // When it multiplies on x86, ik_llama.cpp enlarges two of the types, and their published perplexities include that.
  static constexpr float kGain = 1;

  static PL_INLINE Shape::Scales scales(const uint8_t* superblock) {
    const auto scale = [&](int pair) PL_INLINE_LAMBDA { return Self::scale(superblock, pair); };
    return Shape::with_offsets(splat(Self::kGain), scale, [](int) { return int16_t(Self::kOffset); });
  }
  static PL_INLINE VU sums(const uint8_t* superblock, size_t sub, int quad) {
    return four_sums(Self::state(superblock, sub, quad / RunQuads), quad % RunQuads * 4);
  }
  static PL_INLINE VU quants(const uint8_t* superblock, size_t sub, int quad) {
    return add_to_bytes(sums(superblock, sub, quad), kOffset - kMiddle);
  }
};

constexpr ValueTable<> kScales([](int i) { return codebooks::kIQ4_NL_Values[i]; });

// The scales that nibbles name, for two of four groups.
PL_INLINE GroupPair table_scales(VU word, int high, int pair) {
  return signed_pair(look_up(kScales.bytes, nibbles(word, high)), pair);
}

// A 16-bit number of byte `index` of each.
PL_INLINE VU join_bytes(VU low, VU high, int index) {
  return VU(pick_bytes(low, index, kZeroByte, kZeroByte, kZeroByte) |
            pick_bytes(high, kZeroByte, index, kZeroByte, kZeroByte));
}

// Words 0-1 have a byte a group: the scale, and above it bit 12 of four seeds. Words 2-9 are the seeds' low bytes, and
// 10-13 their next nibbles.
struct IQ1_KT : Trellis<IQ1_KT, 56> {
  static PL_INLINE GroupPair scale(const uint8_t* superblock, int pair) {
    return table_scales(word(superblock, pair / 2), 0, pair % 2);
  }
  static PL_INLINE VU state(const uint8_t* superblock, size_t sub, int run) {
    const VU tops = word(superblock, sub / 4) >> (sub % 4 * 8 + 4) & 15;
    const VU high = nibbles(word(superblock, 10 + sub % 4), sub / 4) | (tops * 0x02040810 & 0x10101010);
    return join_bytes(word(superblock, 2 + sub), high + (kFirstState >> 8) * 0x01010101, run);
  }
};

// Word 0 is the scales' nibbles, and words 1-16 are 16-bit seeds.
template <class Self, int Bytes>
struct WholeSeeds : Trellis<Self, Bytes> {
  static PL_INLINE VU state(const uint8_t* superblock, size_t sub, int run) {
    return VU(bits(Self::word(superblock, 1 + 2 * sub + run / 2), run % 2 * 16, 16)) + kFirstState;
  }
};

struct IQ2_KT : WholeSeeds<IQ2_KT, 68> {
  static constexpr float kGain = 1.05f;

  static PL_INLINE GroupPair scale(const uint8_t* superblock, int pair) {
    return table_scales(word(superblock, 0), pair / 2, pair % 2);
  }
};

// The generator gives only the values' sizes, and a plane of signs follows.
struct IQ3_KT : WholeSeeds<IQ3_KT, 100> {
  static constexpr float kGain = 1.01f;
  static constexpr int kOffset = kByteOffset, kSignsAt = 68;

  static PL_INLINE GroupPair scale(const uint8_t* superblock, int pair) { return fields(superblock, {0, 4, 4}, pair); }
  static PL_INLINE VU quants(const uint8_t* superblock, size_t sub, int quad) {
    const VB value = VB(add_to_bytes(sums(superblock, sub, quad), -kMiddle)), size = value < 0 ? -value : value;
    const VB minus = VB(load<VU>(from(superblock, kSignsAt) + sub * kVectorBytes) & 0x01010101 << quad);
    return add_to_bytes(VU(minus != 0 ? -size : size), kOffset);
  }
  static PL_INLINE void rearrange(uint8_t* block) { regroup<1, WithPeriod<32>>(from(block, kSignsAt)); }
};

// Words 0-7 have, for a group, bit 15 of all its seeds, its scale, and bits 12-14 of each seed. Words 8-23 are the
// seeds' low bytes, and 24-31 their next nibbles.
struct IQ4_KT : Trellis<IQ4_KT, 128, 1> {
  static PL_INLINE GroupPair scale(const uint8_t* superblock, int pair) {
    return (pair_of(word(superblock, 2 * pair), word(superblock, 2 * pair + 1)) >> 1 & 127) - 64;
  }
  static PL_INLINE VU state(const uint8_t* superblock, size_t sub, int run) {
    const VU shared = word(superblock, sub), high = nibbles(word(superblock, 24 + sub % 4 * 2 + run / 4), sub / 4);
    const VU low = join_bytes(word(superblock, 8 + 2 * sub + run / 4), high, run % 4);
    return (low | (move_bit(shared, 8 + 3 * run, 12) & 0x7000)) + (((shared & 1) << 15) + kFirstState);
  }
};

}  // namespace

extern const Format kIQ1_KT = define_format<IQ1_KT>(158), kIQ2_KT = define_format<IQ2_KT>(153),
                    kIQ3_KT = define_format<IQ3_KT>(154), kIQ4_KT = define_format<IQ4_KT>(155);

}  // namespace pl::PL_ISA
