// Q4_0, Q4_1, Q5_0, Q5_1, Q6_0 and Q8_0: 32 weights with an fp16 scale, and in the _1 types an fp16 minimum.
#include "formats/define.h"

namespace pl::PL_ISA {
namespace {

// The file's block is: scale, [minimum], [32 fifth bits], 16 bytes whose low nibbles are weights 0-15 and whose high
// nibbles are weights 16-31.
template <int Bits, bool HasMin>
struct Nibbles : Layout<32, (HasMin ? 4 : 2) + 4 * Bits> {
  using Base = Layout<32, (HasMin ? 4 : 2) + 4 * Bits>;
  using Shape = Block32<(1 << Bits) - 1, HasMin ? 0 : 1 << (Bits - 1), HasMin>;
  static constexpr int kFifth = HasMin, kLow = Base::kWords - 4, kDirectTokens = (Bits == 4 ? 3 : 1) * kTile;

  static PL_INLINE VF scale(const uint8_t* superblock, int sub) {
    return HasMin ? low_halves(Base::word(superblock, 0, sub)) : load_halves(Base::odd_field(superblock, sub));
  }
  static PL_INLINE VF minimum(const uint8_t* superblock, int sub) {
    return low_halves(Base::word(superblock, 0, sub) >> 16);
  }

  static PL_INLINE VU quants(const uint8_t* superblock, size_t sub, int quad) {
    const VU low = nibbles(Base::word(superblock, kLow + quad % 4, sub), quad / 4);
    if (Bits == 4) return low;
    const VU fifth = Base::word(superblock, kFifth, sub);
    return low | (move_bit(fifth, quad, 4) & 0x10101010);
  }

  // Moves the fifth bit of weight 4 * quad + i to bit `quad` of byte i.
  static PL_INLINE void rearrange(uint8_t* block) {
    if (Bits == 4) return;
    const VU bits = Base::word(block, kFifth);
    VU moved = {};
    PL_EACH(quad, 8) moved |= ((bits >> 4 * quad & 15) * 0x00204081 & 0x01010101) << quad;
    store(block + kFifth * kVectorBytes, moved);
  }
};

// The scale, two words of high bits, and nibbles as in Q4_0. weight = scale * (quant - 32).
// Sums of 16 bits cannot take so large an offset, and get it as a minimum. The other sets share Q8_0's kernels.
struct Q6_0 : Layout<32, 26> {
  using Shape = std::conditional_t<kSumsInShorts, Block32<63, 0, true>, Block32<kSigned, kSignedOffset, false>>;
  static constexpr int kDirectTokens = 2;

  static PL_INLINE VF scale(const uint8_t* superblock, int sub) { return load_halves(odd_field(superblock, sub)); }
  static PL_INLINE VF minimum(const uint8_t* superblock, int sub) { return scale(superblock, sub) * -32; }
  static PL_INLINE VU quants(const uint8_t* superblock, size_t sub, int quad) {
    const VU low = nibbles(word(superblock, 2 + quad % 4, sub), quad / 4);
    const VU high = move_bit(word(superblock, quad % 2, sub), quad / 2 % 2 * 4 + quad / 4 * 2, 4) & 0x30303030;
    return add_to_bytes(low | high, kSumsInShorts ? 0 : kSignedOffset - 32);
  }
};

struct Q8_0 : Layout<32, 34> {
  using Shape = Block32<kSigned, kSignedOffset, false>;
  static constexpr int kDirectTokens = 8 * kTile;  // unpacking only aligns it

  static PL_INLINE VF scale(const uint8_t* superblock, int sub) { return load_halves(odd_field(superblock, sub)); }
  static PL_INLINE VU quants(const uint8_t* superblock, size_t sub, int quad) { return word(superblock, quad, sub); }
  static PL_INLINE void rearrange(uint8_t* block) {
    PL_EACH(i, kWords) store(block + i * kVectorBytes, from_signed(word(block, i)));
  }
};

}  // namespace

extern const Format kQ4_0 = define_format<Nibbles<4, false>>(2), kQ4_1 = define_format<Nibbles<4, true>>(3),
                    kQ5_0 = define_format<Nibbles<5, false>>(6), kQ5_1 = define_format<Nibbles<5, true>>(7),
                    kQ8_0 = define_format<Q8_0>(8), kQ6_0 = define_format<Q6_0>(133);

}  // namespace pl::PL_ISA
