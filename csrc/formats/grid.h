// What the IQ1, IQ2 and IQ3 types share: an index names 4 or 8 weights of a grid, and each weight has a flag, which is
// mostly its sign.
//
// Eight weights become one word of nibbles, weights 0-3 in the low ones. A nibble is the grid's level number with the
// flag as its top bit, so a single table of 16 values finishes the job.
#pragma once

#include "codebooks.h"
#include "formats/define.h"

namespace pl::PL_ISA {

// Besides scales(chunk), F provides kGrid, kValues, index(chunk, sub, entry), and flags(chunk, sub): a word in which
// bit g of each nibble is for the g-th eight weights.
template <int Group, int Max, int EntryWeights>
struct GridShape : WideShape<Group, Max> {
  static constexpr int kEntries = kSub / EntryWeights;  // in a sub-block

  template <class F>
  static PL_INLINE void unpack(const uint8_t* chunk, int, typename WideShape<Group, Max>::Unpacked& out) {
    // In separate passes, since a vector cannot be read back quickly just after its lanes were written one by one.
    VU entries[8][kEntries];
    PL_EACH(sub, 8) PL_EACH(entry, kEntries) entries[sub][entry] = F::index(chunk, sub, entry);
    out.all = F::scales(chunk);
    look_up_grid(F::kGrid, reinterpret_cast<uint32_t*>(entries));
    PL_EACH(sub, 8) {
      const VU flags = F::flags(chunk, sub), *found = entries[sub];
      PL_EACH(g, 4) {
        const VU levels = EntryWeights == 8 ? found[g] : found[2 * g] | found[2 * g + 1] << 4;
        const VU codes = levels | (flags << (3 - g) & 0x88888888);
        PL_EACH(half, 2) out.q[sub][2 * g + half] = look_up(F::kValues.bytes, nibbles(codes, half));
      }
    }
  }

  // Plain loads beat the gather instructions on every CPU whose microcode guards against Downfall.
  static PL_INLINE void look_up_grid(const uint32_t* grid, uint32_t* entries) {
    PL_UNROLL
    for (int i = 0; i < 8 * kEntries * kLanes; i++) {
      uint32_t entry = grid[entries[i]];
      asm("" : "+r"(entry));
      entries[i] = entry;
    }
  }
};

template <int Bytes>
struct GridLayout : Layout<256, Bytes> {
  using Base = Layout<256, Bytes>;
  static constexpr int kDirectTokens = 0;

  static PL_INLINE VF d(const uint8_t* chunk) { return load_halves(Base::odd_field(chunk)); }

  // Field `index` of an array of `width`-bit fields that starts at word `first`.
  static PL_INLINE VU field(const uint8_t* chunk, int first, int index, int width) {
    return VU(bits(Base::word(chunk, first + index * width / 32), index * width % 32, width));
  }

  template <class Change>
  static PL_INLINE void rewrite(uint8_t* block, int index, Change change) {
    store(block + index * kVectorBytes, change(Base::word(block, index)));
  }
};

// The values of a grid with signs, in steps of `unit` and from -offset up.
constexpr ValueTable signed_levels(const int (&levels)[8], int offset, int unit) {
  return ValueTable([&](int i) { return (offset + (i < 8 ? levels[i] : -levels[i - 8])) / unit; });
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
