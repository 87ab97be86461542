// The recurrence of a gated delta net. A value head's state is a square matrix S, whose rows go with the key and whose
// columns go with the value. For each token:
//
//     delta = beta * (v - gamma * S'k)       S = gamma * S + k delta'       result = S'q
//
// No column depends on another, so S is stored and advanced in *strips* of 16 columns, each of which fits in L1. Tokens
// are taken one by one. The chunked form of GPU kernels would round differently wherever a step ends.
#pragma once

#include "simd/math.h"

namespace pl::PL_ISA {

constexpr int kStripColumns = 16;  // on every instruction set, so that a saved state suits them all

// What a strip needs of one token.
struct DeltaToken {
  const float *q, *k;  // a whole head of each
  float gamma, beta;
  float* result;  // kStripColumns of them; null: not wanted
  alignas(64) float v[kStripColumns];
};

// Advances a strip of `size` rows, a multiple of 4, by one token or more. `to` may be `from`. `next` is a strip that
// will be read soon.
void advance_strip(const float* from, float* to, int size, const DeltaToken* tokens, int count, const float* next);

// out = silu(the sum over taps of weights[tap] * inputs[tap]), for `size` channels. The taps of the weights are
// `stride` apart.
void convolve(const float* const* inputs, const float* weights, int stride, int taps, int size, float* out);

// Scales a vector to the given length.
void set_length(float* x, int size, float length, float epsilon);

}  // namespace pl::PL_ISA
