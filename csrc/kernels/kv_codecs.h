// The types that keys and values can be stored as. Each is a struct here, and an entry of the table at the end.
//
// A *row* is blocks of 32 numbers, as in a GGUF tensor. A quantized block is an fp16 scale and a signed *level* for
// each number. The kernels multiply bytes, so a *narrow* level is read into the top bits of one, and that byte's scale
// is the block's times byte_unit().
//
// Keys have a few dimensions that are far larger than the others, and would leave those only a level or two of a narrow
// type. So such a type stores each block *mixed*: multiplied by the 32 x 32 Hadamard matrix, scaled to be its own
// inverse. Queries are mixed too, which leaves the scores as they were, and mixing the weighted sum of values undoes
// it.
#pragma once

#include <cstdlib>
#include <type_traits>

#include "kernels/matmul.h"
#include "simd/shorts.h"

namespace pl::PL_ISA {

constexpr int kScaleBytes = sizeof(uint16_t);

// What the code that is the same for all types knows of one.
struct KvCodec {
  int type;  // GGUF's number
  int bits;  // of a float, or of a level

  constexpr bool quantized() const { return bits <= 8; }
  constexpr bool narrow() const { return bits < 8; }
  constexpr int level_bytes() const { return bits * kSubBlock / 8; }  // of a block
  constexpr int block_bytes() const { return level_bytes() + (quantized() ? kScaleBytes : 0); }
  constexpr size_t row_bytes(int size) const { return size_t(size / kSubBlock) * block_bytes(); }
  constexpr float byte_unit() const { return float(1 << bits) / 256; }
};

// In place.
void mix_blocks(float* x, int size);

// Writes `size` floats, a multiple of kSubBlock, as a row, and gives the row's end.
uint8_t* encode_row(KvCodec codec, const float* x, int size, uint8_t* row);

namespace kv {

// The floats of 16 bits. An infinity is stored as kLargest, or it would turn a hidden position's zero weight into NaN.

struct F16 {
  static constexpr KvCodec kCodec = {1, 16};
  static constexpr float kLargest = 65504;

  static PL_INLINE VF load_floats(const void* p) { return load_halves(p); }
  static PL_INLINE VF from_low_shorts(VU v) { return low_halves(v); }
  static PL_INLINE void store_floats(void* p, VF v) { store_halves(p, v); }
};

struct BF16 {
  static constexpr KvCodec kCodec = {30, 16};
  static constexpr float kLargest = 0x1.fep127f;

  static PL_INLINE VF load_floats(const void* p) { return from_low_shorts(load_u16(p)); }
  static PL_INLINE VF from_low_shorts(VU v) { return VF(v << 16); }
  // Rounds to the nearest, ties to even.
  static PL_INLINE void store_floats(void* p, VF v) {
    typedef uint16_t Shorts __attribute__((vector_size(2 * kLanes)));
    const VU rounded = (VU(v) + 0x7fff + (VU(v) >> 16 & 1)) >> 16;
    store(p, __builtin_convertvector(v == v ? rounded : 0x7fc0 + VU{}, Shorts));
  }
};

// A quantized type's bytes(levels, first) gives kLanes of a block's levels as signed bytes, from number `first` on.

struct Q8_0 {
  static constexpr KvCodec kCodec = {8, 8};

  static PL_INLINE VI bytes(const uint8_t* levels, unsigned first) { return VI(load_u8(levels + first) << 24) >> 24; }
};

// Levels of 4 to 6 bits, stored with half their range added. A block has the bits above the lowest four first, as
// `Upper` arranges them, and then 16 bytes whose low nibbles belong to numbers 0-15 and whose high nibbles to 16-31.
template <int Type, int Bits, class Upper>
struct Narrow {
  static constexpr KvCodec kCodec = {Type, Bits};
  static constexpr int kUpperWords = Bits - 4;

  static void pack(const uint8_t* stored, uint8_t* levels) {
    Upper::pack(stored, levels);
    for (int i = 0; i < 16; i++) levels[4 * kUpperWords + i] = (stored[i] & 15) | stored[i + 16] << 4;
  }

  // For a panel, with a vector for each word of a block: numbers 4 * quad to 4 * quad + 3 as bytes with 128 added.
  static PL_INLINE VU quad(const uint8_t* words, int quad) {
    const VU nibbles = load<VU>(words + (kUpperWords + quad % 4) * kVectorBytes) >> quad / 4 * 4 & 0x0f0f0f0f;
    return nibbles << (8 - Bits) | Upper::quad(words, quad);
  }

  // kLanes levels of each of two blocks, from number `first` on, in the top bits of each lane's two signed shorts.
  static PL_INLINE VI shorts(const uint8_t* a, const uint8_t* b, unsigned first) {
    constexpr uint32_t kNibbles = 0x000f000f << (16 - Bits);
    const unsigned at = 4 * kUpperWords + first % 16;
    const VU nibbles = (load_u8(a + at) | load_u8(b + at) << 16) << (16 - Bits - first / 16 * 4) & kNibbles;
    return VI((nibbles | Upper::shorts(a, b, first)) ^ 0x80008000);
  }

  static PL_INLINE VI bytes(const uint8_t* levels, unsigned first) { return shorts(levels, levels, first) >> 24; }
};

struct NoUpperBits {
  static void pack(const uint8_t*, uint8_t*) {}
  static PL_INLINE VU quad(const uint8_t*, int) { return VU{}; }
  static PL_INLINE VU shorts(const uint8_t*, const uint8_t*, unsigned) { return VU{}; }
};

// Bit i of a word belongs to number i.
struct OneUpperBit {
  static void pack(const uint8_t* stored, uint8_t* upper) {
    uint32_t word = 0;
    for (int i = 0; i < kSubBlock; i++) word |= uint32_t(stored[i] >> 4) << i;
    store(upper, word);
  }
  // The product moves bit i of the four to the top of byte i.
  static PL_INLINE VU quad(const uint8_t* words, int quad) {
    return (load<VU>(words) >> 4 * quad & 15) * 0x10204080 & 0x80808080;
  }
  static PL_INLINE VU shorts(const uint8_t* a, const uint8_t* b, unsigned first) {
    const uint32_t both = load<uint16_t>(a + first / 16 * 2) | uint32_t(load<uint16_t>(b + first / 16 * 2)) << 16;
    return (both + VU{}) << (15 - first % 16 - VU(lane_numbers())) & 0x80008000;
  }
};

// Number i has two bits of byte i % 8, from bit shift(i) on.
struct TwoUpperBits {
  template <class Number>
  static PL_INLINE Number shift(Number i) {
    return i / 8 % 2 * 4 + i / 16 * 2;
  }
  static void pack(const uint8_t* stored, uint8_t* upper) {
    uint64_t word = 0;
    PL_EACH(part, 4) word |= (load<uint64_t>(stored + 8 * part) >> 4 & 0x0303030303030303) << shift(8 * part);
    store(upper, word);
  }
  static PL_INLINE VU quad(const uint8_t* words, int quad) {
    return load<VU>(words + quad % 2 * kVectorBytes) << (6 - shift(4 * quad)) & 0xc0c0c0c0;
  }
  static PL_INLINE VU shorts(const uint8_t* a, const uint8_t* b, unsigned first) {
    const auto by_lane = [&](const uint8_t* upper) {
      if (kLanes <= 8) return load_u8(upper + first % 8);
      typedef uint64_t Twice __attribute__((vector_size(16)));
      const Twice twice = load<uint64_t>(upper) + Twice{};
      return load_u8(&twice);
    };
    return (by_lane(a) | by_lane(b) << 16) << (14 - shift(first + VU(lane_numbers()))) & 0xc000c000;
  }
};

using Q4_0 = Narrow<2, 4, NoUpperBits>;
using Q5_0 = Narrow<6, 5, OneUpperBit>;
using Q6_0 = Narrow<133, 6, TwoUpperBits>;

template <class... Codecs>
struct Table {
  // Calls visitor(an object of the type's struct).
  template <class Visitor>
  static PL_INLINE void visit(int type, Visitor visitor) {
    const bool found = ((type == Codecs::kCodec.type && (visitor(Codecs()), true)) || ...);
    if (!found) std::abort();  // KV_TYPES in pyllama/native/limits.py names one that is missing here
  }

  static KvCodec find(int type) {
    KvCodec found;
    visit(type, [&](auto codec) { found = codec.kCodec; });
    return found;
  }
};

}  // namespace kv

using KvCodecs = kv::Table<kv::F16, kv::Q8_0, kv::BF16, kv::Q6_0, kv::Q5_0, kv::Q4_0>;

}  // namespace pl::PL_ISA
