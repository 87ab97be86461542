// Products of one or two panels with a group of tokens.
#pragma once

#include "formats/format.h"

namespace pl::PL_ISA {

constexpr int kMaxTokenGroup = 132;  // tokens multiplied in one pass over the weights; a multiple of every kTile
constexpr int kPair = 2 * kLanes;    // rows in two panels

struct Panels {
  const uint8_t* data = nullptr;
  size_t stride = 0;  // from one panel to the next
  size_t bytes = 0;   // that are read of each
  int count = 0;      // 1 or 2
  size_t heads = 0;   // from `data` to the first panel's heads
};

// Where a matmul leaves its results: data[token * kPair + row] is the row times the token's input.
struct Products {
  float* data;
  bool by_superblock;  // each superblock's share is kept apart, one such array after the other, instead of being added
};

// Meanwhile `next` is fetched, at an even pace.
void multiply(const Format& format, Panels panels, int columns, Activations inputs, int tokens, Products products,
              Panels next);

void dequantize_row(const Format& format, const uint8_t* panel, int lane, int columns, float* out);

// Whether every weight of a panel is a finite number.
bool is_finite(const Format& format, const uint8_t* panel, int columns);

}  // namespace pl::PL_ISA
