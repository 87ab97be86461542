// Operations on one token's row.
#pragma once

#include "api.h"
#include "plan/span.h"
#include "simd/math.h"

namespace pl::PL_ISA {

// Rows and weights must be readable, and zero, from `size` up to a multiple of kLanes. `out` may be `x`.
void rms_norm(const float* x, const float* weights, int size, float epsilon, float* out);

// Its parts, for when several workers share a row.
float sum_of_squares(const float* x, int size);
float inverse_rms(float squares, int size, float epsilon);
float inverse_rms(const float* x, int size, float epsilon);
void scale_and_weigh(const float* x, float scale, const float* weights, int size, float* out);

// Subtracts the mean, divides by the deviation, weighs, and adds the bias.
void layer_norm(const float* x, const float* weights, const float* bias, int size, float epsilon, float* out);

float dot(const float* x, const float* y, int size);

// Pads the copy with zeros to whole blocks of 32.
void copy_padded(const float* x, int size, float* out);

void add_scaled(float* x, const float* y, float scale, int size);

// table = `pairs` cosines, then `pairs` sines.
void rope_table(const pl_rope& rope, int position, float* table);
void apply_rope(const pl_rope& rope, const float* table, float* head);
void undo_adjacent_rope(const pl_rope& rope, const float* table, Span pairs, float* head);

}  // namespace pl::PL_ISA
