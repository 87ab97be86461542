// IQ2_KS to IQ5_KS, two _R4 forms, IQ4_KSS and IQ2_KL: rows with a head, and blocks of eight groups.
#include "formats/interleaved.h"
#include "formats/table.h"

namespace pl::PL_ISA {
namespace {

struct IQ2_KS : TableType<IQ2_KS, 70, 2, 32, 2> {
  static PL_INLINE GroupPair flag(const uint8_t* superblock, int pair) { return fields(superblock, {0, 1}, pair); }
  static PL_INLINE GroupPair scale(const uint8_t* superblock, int pair) {
    return (fields(superblock, {2, 4}, pair) | fields(superblock, {1, 1}, pair) << 4) - 16;
  }
};

struct IQ3_KS : TableType<IQ3_KS, 102, 2, 32, 3> {
  static PL_INLINE GroupPair flag(const uint8_t* superblock, int pair) { return fields(superblock, {1, 1}, pair); }
  static PL_INLINE GroupPair scale(const uint8_t* superblock, int pair) {
    return (fields(superblock, {2, 4, 4}, pair) | fields(superblock, {0, 1}, pair) << 4) - 16;
  }
};

// A group has a byte, Self::code(superblock, pair), whose lowest bit is the flag.
template <class Self, int Bytes, int Bits>
struct ByteScales : TableType<Self, Bytes, 4, 32, Bits> {
  static PL_INLINE GroupPair code(const uint8_t* superblock, int pair) {
    return Self::fields(superblock, {0, 8}, pair);
  }
  static PL_INLINE GroupPair flag(const uint8_t* superblock, int pair) { return Self::code(superblock, pair) & 1; }
  static PL_INLINE GroupPair scale(const uint8_t* superblock, int pair) {
    return (Self::code(superblock, pair) & 254) - 127;
  }
};

struct IQ4_KS : ByteScales<IQ4_KS, 136, 4> {};
struct IQ5_KS : ByteScales<IQ5_KS, 168, 5> {};

// Each 16 bits of IQ4_KS's indices have an even number of ones here, and are stored as 15 bits whose neighbours'
// differences they are. The spare lowest bits of a group make up its byte.
struct IQ4_KSS : ByteScales<IQ4_KSS, 128, 4> {
  static PL_INLINE GroupPair code(const uint8_t* superblock, int pair) {
    VU spread[2] = {};
    PL_EACH(g, 2) PL_EACH(i, 4) spread[g] |= (word(superblock, 8 * pair + 4 * g + i) & 0x00010001) << 2 * i;
    return pair_of(spread[0] | spread[0] >> 15, spread[1] | spread[1] >> 15);
  }
  static PL_INLINE VU quants(const uint8_t* superblock, size_t sub, int quad) {
    const VS stored = VS(word(superblock, 4 * sub + quad % 4));
    return look_up(Table::kQuants.bytes, nibbles(VU((stored & 0xfffe) ^ stored >> 1), quad / 4));
  }
};

// A 5-bit index names two neighbouring weights, and there are no flags. So the planes are those of 128 weights.
struct IQ2_KL : FieldLayout<86, 2> {
  using Shape = IntegerShape<32, Values<3>::kMax>;
  static constexpr int kUnroll = 2, kOffset = Values<3>::kOffset, kLowAt = 6, kHighAt = 70;
  // Each octal digit is an index into IQ3_K's table.
  static constexpr int kPairs[] = {002, 005, 010, 013, 015, 017, 021, 022, 024, 025, 026, 030, 034, 035, 037, 042,
                                   043, 044, 045, 046, 051, 052, 053, 054, 055, 060, 062, 064, 066, 067, 072, 075};
  static constexpr PairTable kQuants{
      [](int i, int odd) { return kTable3[odd ? kPairs[i] % 8 : kPairs[i] / 8] + kOffset; }};

  static PL_INLINE Shape::Scales scales(const uint8_t* superblock) {
    const auto scale = [&](int pair) PL_INLINE_LAMBDA {
      return (fields(superblock, {2, 4, 4}, pair) | fields(superblock, {0, 2}, pair) << 4) - 32;
    };
    return Shape::with_offsets(d(superblock), scale, [](int) { return int16_t(kOffset); });
  }

  static PL_INLINE VU quants(const uint8_t* superblock, size_t sub, int quad) {
    const int four = sub % 2 * 4 + quad / 2;
    const VU low = plane_bits<4>(from(superblock, kLowAt), sub / 2, four);
    return look_up_pairs(kQuants, low, plane_field<1>(from(superblock, kHighAt), sub / 2, four), quad % 2);
  }

  // A quad's two indices go to bytes 0 and 2 of a word, or 1 and 3.
  static PL_INLINE void rearrange(uint8_t* block) {
    PL_EACH(i, 20) {
      uint8_t* const indices = from(block, kLowAt) + i * kVectorBytes;
      store(indices, pick_bytes(load<VU>(indices), 0, 2, 1, 3));
    }
    regroup<1, WithPeriod<16>, 4>(from(block, kHighAt));
  }
};

}  // namespace

extern const Format kIQ2_KS = define_format<IQ2_KS>(145), kIQ3_KS = define_format<IQ3_KS>(156),
                    kIQ4_KS = define_format<IQ4_KS>(144), kIQ5_KS = define_format<IQ5_KS>(152),
                    kIQ4_KSS = define_format<IQ4_KSS>(146), kIQ2_KL = define_format<IQ2_KL>(157);

extern const Format kIQ4_KS_R4 = define_format<IQ4_KS, Interleaved<IQ4_KS>>(344),
                    kIQ5_KS_R4 = define_format<IQ5_KS, Interleaved<IQ5_KS>>(352);

}  // namespace pl::PL_ISA
