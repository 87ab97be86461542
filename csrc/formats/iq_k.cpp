// IQ2_K to IQ6_K, and their _R4 forms: d, the flags of sixteen groups, their scales, and the indices.
#include "formats/interleaved.h"
#include "formats/table.h"

namespace pl::PL_ISA {
namespace {

template <class Self, int Bytes, int Bits>
struct IqK : TableType<Self, Bytes, 0, 16, Bits> {
  static PL_INLINE GroupPair flag(const uint8_t* superblock, int pair) {
    return Self::fields(superblock, {2, 1}, pair);
  }
};

struct IQ2_K : IqK<IQ2_K, 76, 2> {
  static PL_INLINE GroupPair scale(const uint8_t* superblock, int pair) { return fields(superblock, {4, 4}, pair) - 8; }
};

// The scales are odd, with their signs apart. To negate an odd number is to flip all its bits but the lowest.
struct IQ3_K : IqK<IQ3_K, 110, 3> {
  static PL_INLINE GroupPair scale(const uint8_t* superblock, int pair) {
    return (2 * fields(superblock, {6, 4}, pair) ^ -fields(superblock, {4, 1}, pair)) | 1;
  }
};

template <int Bits>
struct SixBitScales : IqK<SixBitScales<Bits>, 16 + 32 * Bits, Bits> {
  static PL_INLINE GroupPair scale(const uint8_t* superblock, int pair) {
    return (SixBitScales::fields(superblock, {8, 4}, pair) | SixBitScales::fields(superblock, {4, 2}, pair) << 4) - 32;
  }
};
using IQ4_K = SixBitScales<4>;
using IQ5_K = SixBitScales<5>;

struct IQ6_K : IqK<IQ6_K, 212, 6> {
  static PL_INLINE GroupPair scale(const uint8_t* superblock, int pair) {
    return signed_pair(word(superblock, 1 + pair / 2), pair % 2);
  }
};

}  // namespace

extern const Format kIQ2_K = define_format<IQ2_K>(137), kIQ3_K = define_format<IQ3_K>(138),
                    kIQ4_K = define_format<IQ4_K>(139), kIQ5_K = define_format<IQ5_K>(140),
                    kIQ6_K = define_format<IQ6_K>(141);

extern const Format kIQ2_K_R4 = define_format<IQ2_K, Interleaved<IQ2_K, 1, 4>>(337),
                    kIQ3_K_R4 = define_format<IQ3_K, Interleaved<IQ3_K, 1, 1, 4>>(338),
                    kIQ4_K_R4 = define_format<IQ4_K, Interleaved<IQ4_K, 1, 2, 4>>(339),
                    kIQ5_K_R4 = define_format<IQ5_K, Interleaved<IQ5_K, 1, 2, 4>>(340);

}  // namespace pl::PL_ISA
