// What the IQ2 and IQ3 types share: an index names 4 or 8 weights of a grid, and each weight has a flag, which is
// its sign.
//
// Eight weights become one word of nibbles, weights 0-3 in the low ones. A nibble is the grid's level number with the
// flag as its top bit, so a single table of 16 values finishes the job.
#pragma once

#include "codebooks.h"
#include "formats/define.h"
#include "simd/short_table.h"

namespace pl::PL_ISA {

PL_INLINE VU choose_bits(uint32_t mask, VU set, VU clear) { return (set & mask) | (clear & ~mask); }

// Besides scales(superblock), F provides kGrid and kValues, and
// - indices(superblock, sub, pair): two 16-bit indices a lane, of the sub-block's entries 0 and 2, 1 and 3, 4 and 6, 5
// and 7;
// - flags(superblock, sub): a word in which bit g of each nibble is for the g-th eight weights.
template <int Group, int Max, int EntryWeights>
struct GridShape : Block256<Group, Max> {
  static constexpr int kPairs = kSubBlock / EntryWeights / 2;  // in a sub-block

  template <class F>
  static PL_INLINE void unpack(const uint8_t* superblock, int, typename Block256<Group, Max>::Unpacked& out) {
    VU entries[8 * kPairs];
    PL_EACH(sub, 8) PL_EACH(pair, kPairs) entries[sub * kPairs + pair] = F::indices(superblock, sub, pair);
    out.all = F::scales(superblock);
    look_up_shorts(F::kGrid, entries);
    PL_EACH(sub, 8) {
      const VU flags = F::flags(superblock, sub), *found = entries + sub * kPairs;
      const auto finish = [&](int g, VU levels) PL_INLINE_LAMBDA {
        const VU codes = choose_bits(0x88888888, flags << (3 - g), levels);
        PL_EACH(half, 2) out.q[sub][2 * g + half] = look_up(F::kValues.bytes, nibbles(codes, half));
      };
      // codebooks.py tells where an entry has each level.
      PL_EACH(i, 2) {
        if constexpr (EntryWeights == 8) {
          finish(i, choose_bits(0xffff, found[i], found[i] << 14));
          finish(i + 2, choose_bits(0xffff, found[i] >> 16, found[i] >> 2));
        } else {
          const VU even = found[2 * i], odd = found[2 * i + 1];
          const VU front = choose_bits(0x0f0f0f0f, even, odd << 4), back = choose_bits(0x0f0f0f0f, even >> 4, odd);
          finish(2 * i, choose_bits(0xffff, front, back << 16));
          finish(2 * i + 1, choose_bits(0xffff, front >> 16, back));
        }
      }
    }
  }
};

template <int Bytes>
struct GridLayout : Layout<256, Bytes> {
  using Base = Layout<256, Bytes>;
  static constexpr int kDirectTokens = 0;

  static PL_INLINE VF d(const uint8_t* superblock) { return load_halves(Base::odd_field(superblock)); }

  // Field `index` of an array of `width`-bit fields that starts at word `first`.
  static PL_INLINE VU field(const uint8_t* superblock, int first, int index, int width) {
    return VU(bits(Base::word(superblock, first + index * width / 32), index * width % 32, width));
  }

  // The low bytes of a pair of indices, where each word from `first` on has four.
  static PL_INLINE VU low_bytes(const uint8_t* superblock, int first, int pair) {
    return Base::word(superblock, first + pair / 2) >> pair % 2 * 8 & 0x00ff00ff;
  }

  // Their further `width` bits, where word `index` has those of entry e at bit first + e * width.
  static PL_INLINE VU high_bits(const uint8_t* superblock, int index, int first, int width, int pair) {
    const int at = first + (pair / 2 * 4 + pair % 2) * width;
    const uint32_t mask = ((1 << width) - 1) << 8;
    const VU word = Base::word(superblock, index);
    return (move_bit(word, at, 8) & mask) | (move_bit(word, at + 2 * width, 24) & mask << 16);
  }

  template <class Change>
  static PL_INLINE void rewrite(uint8_t* block, int index, Change change) {
    store(block + index * kVectorBytes, change(Base::word(block, index)));
  }
};

// The values of a grid with signs, in multiples of `unit` and from -offset up. Four levels ignore a nibble's third bit.
template <int Levels>
constexpr ValueTable<> signed_levels(const int (&levels)[Levels], int offset, int unit) {
  return ValueTable<>([&](int i) { return (offset + (i < 8 ? 1 : -1) * levels[i % Levels]) / unit; });
}

PL_INLINE VI odd_number(VU scale) { return VI(2 * scale + 1); }

// From bit i for weight i, to the form that `flags` gives.
PL_INLINE VU spread_signs(VU signs) {
  const auto swap = [&](int distance, uint32_t mask) {
    const VU change = (signs ^ signs >> distance) & mask;
    signs ^= change | change << distance;
  };
  swap(14, 0x0000cccc), swap(7, 0x00aa00aa);
  return signs;
}

// Some types store seven signs of each eight, the last making the number of minus signs even, and use the top nibble
// of the word for something else. In a panel, nibble n holds the running parity of nibbles 0 to n instead: neighbours
// then differ by a sign, and the eighth sign needs no counting.
PL_INLINE VU to_parities(VU word) {
  VU signs = {};
  PL_EACH(g, 4) signs |= word << g & 0x7f << 8 * g;
  signs = spread_signs(signs);
  PL_EACH(i, 3) signs ^= signs << (4 << i);
  return (signs & 0x0fffffff) | (word & 0xf0000000);
}

PL_INLINE VU from_parities(VU word) { return (word & 0x0fffffff) ^ word << 4; }

}  // namespace pl::PL_ISA
