// ik_llama.cpp's _R4 types, in which four rows form a unit: their four heads, if any, and then blocks of four times the
// size, each with the same columns of all four rows.
#pragma once

#include "formats/fields.h"

namespace pl::PL_ISA {

// The rows take turns with the first From bytes of their blocks, then byte by byte up to To, and then word by word.
template <class F, int From, int To>
struct FourRows : F {
  static constexpr int kUnitRows = 4;

  static PL_INLINE const uint8_t* row_block(const uint8_t* unit_block, int row, uint8_t* spare) {
    constexpr int kWhole = (F::kBytes - To) / 4, kRest = (F::kBytes - To) % 4;
    memcpy(spare, unit_block + From * row, From);
    PL_EACH(i, To - From) spare[From + i] = unit_block[4 * (From + i) + row];
    PL_EACH(i, kWhole) memcpy(spare + To + 4 * i, unit_block + 4 * (To + 4 * i + row), 4);
    memcpy(spare + F::kBytes - kRest, unit_block + 4 * (F::kBytes - kRest) + kRest * row, kRest);
    return spare;
  }
};

// A sub-block's words are a string of its eight quads: in order, or with EvenFirst as quads 0, 2, 4, 6, 1, 3, 5, 7.
template <bool EvenFirst>
struct QuadAfterQuad {
  static PL_INLINE unsigned first_bit(int width, unsigned sub, int quad) {
    const int place = EvenFirst ? quad / 2 + quad % 2 * 4 : quad;
    return 32 * (width * sub + place * width / 8) + place * width % 8;
  }
};

// The interleaved form of a TableType. A row's block has the plain type's arrays in the same places, but their fields
// in another order. Widths are those of the arrays of 16 fields that follow d.
template <class F, int... Widths>
struct Interleaved : FourRows<F, F::kHeadBytes ? 0 : 2, F::kLowAt> {
  static void rearrange(uint8_t* block) {
    F::template regroup_indices<QuadAfterQuad<F::kBits >= 4>>(block);
    [[maybe_unused]] int at = 2;
    ((straighten(block, at, Widths), at += 2 * Widths), ...);
  }

  // From a period as long as the array, to the period 1.
  static PL_INLINE void straighten(uint8_t* block, int at, int width) {
    VU pairs[8];
    PL_EACH(pair, 8) pairs[pair] = VU(F::fields(block, {at, width, 2 * width}, pair));
    PL_EACH(pair, 8) {
      const int bit = 8 * (at - F::kOdd) + 2 * pair * width;
      const uint32_t mask = (1 << 2 * width) - 1;
      const VU together = (pairs[pair] | pairs[pair] >> (16 - width)) & mask;
      store(block + bit / 32 * kVectorBytes, (F::word(block, bit / 32) & ~(mask << bit % 32)) | together << bit % 32);
    }
  }
};

}  // namespace pl::PL_ISA
