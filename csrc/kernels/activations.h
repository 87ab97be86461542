// The input side of a matmul. A token's row is cut into chunks of 256 inputs, in the form that the weights call for.
#pragma once

#include "simd/math.h"

namespace pl::PL_ISA {

constexpr int kChunk = 256;  // inputs in a chunk
constexpr int kSub = 32;     // inputs in one of its eight sub-blocks

enum InputKind { kFloatInput, kNarrowInput, kWideInput, kInputKinds };

struct FloatChunk {
  float x[kChunk];
};

// For weights in blocks of 32: one scale a sub-block.
struct NarrowChunk {
  int8_t q[kChunk];
  float scale[8];
  int32_t negated_sum[8];
};

// For weights in blocks of 256: one scale in all, so that a whole block is summed in integers.
struct alignas(64) WideChunk {
  int8_t q[kChunk];
  int16_t sum16[16];
  int16_t sum32[8];
  float scale;
};

constexpr size_t kChunkBytes[kInputKinds] = {sizeof(FloatChunk), sizeof(NarrowChunk), sizeof(WideChunk)};

// A group of tokens that are multiplied together. Chunk c of token t is number c * stride + t, so a matmul reads
// its input in address order.
struct Activations {
  uint8_t* data;
  InputKind kind;
  int stride;

  uint8_t* at(int chunk, int token) const { return data + (size_t(chunk) * stride + token) * kChunkBytes[kind]; }
  Activations from(int chunk, int token) const { return {at(chunk, token), kind, stride}; }
};

// Writes `row` as token 0 of `out`. The width is whatever the weights allow: a multiple of their block size.
void quantize_row(const float* row, int width, Activations out);

}  // namespace pl::PL_ISA
