// The input side of a matmul. A token's row is cut into superblocks of 256 inputs, in the form that the weights call
// for.
#pragma once

#include "simd/math.h"

namespace pl::PL_ISA {

constexpr int kSuperblock = 256;  // inputs in a superblock
constexpr int kSubBlock = 32;     // inputs in one of its eight sub-blocks

// Whether byte products are summed in 16 bits at first, as on x86 without VNNI.
constexpr bool kSumsInShorts = kRun<kSigned> < 8;

enum InputKind { kFloatInput, kBlock32Input, kBlock256Input, kPairBoundInput, kInputKinds };
constexpr InputKind kAllInputKinds[kInputKinds] = {kFloatInput, kBlock32Input, kBlock256Input, kPairBoundInput};

struct FloatInput {
  float x[kSuperblock];
};

// For weights in blocks of 32: one scale a sub-block.
struct Block32Input {
  int8_t q[kSuperblock];
  float scale[8];
  int32_t negated_sum[8];  // in the form of a `part` (simd/portable.h): with kSumsInShorts, as two 16-bit sums
};

// For weights that have one float scale for 256 or more: one scale in all, so that a superblock is summed in integers.
struct alignas(64) Block256Input {
  int8_t q[kSuperblock];
  int16_t sum16[16];
  int16_t sum32[8];
  float scale;
};

// kPairBoundInput is a Block256Input whose scale also keeps the sum of inputs 2 i and 2 i + 1 within this bound. With
// kSumsInShorts, their products with two unsigned weights are then no larger than one product alone could be, so even
// weights of 8 bits cannot saturate. The price is a step that is a third larger for Gaussian values.
constexpr int kMaxPairSum = 129;

constexpr size_t kInputBytes[kInputKinds] = {sizeof(FloatInput), sizeof(Block32Input), sizeof(Block256Input),
                                             sizeof(Block256Input)};

// A group of tokens that are multiplied together. Superblock c of token t is number c * stride + t, so a matmul reads
// its input in address order.
struct Activations {
  uint8_t* data;
  InputKind kind;
  int stride;

  uint8_t* at(int superblock, int token) const {
    return data + (size_t(superblock) * stride + token) * kInputBytes[kind];
  }
  Activations from(int superblock, int token) const { return {at(superblock, token), kind, stride}; }
};

// Writes `row` as token 0 of `out`. The width is whatever the weights allow: a multiple of their block size.
void quantize_row(const float* row, int width, Activations out);

}  // namespace pl::PL_ISA
