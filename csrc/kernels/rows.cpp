#include "kernels/rows.h"

namespace pl::PL_ISA {

float dot(const float* x, const float* y, int size) {
  // Two sums take turns, to hide the latency of the multiply-add.
  VF even = {}, odd = {};
  for (int i = 0; i < size; i += kLanes) {
    const VF sum = fma(load<VF>(x + i), load<VF>(y + i), even);
    even = odd;
    odd = sum;
  }
  return reduce_add(even + odd);
}

float sum_of_squares(const float* x, int size) { return dot(x, x, size); }

float inverse_rms(float squares, int size, float epsilon) {
  return 1 / __builtin_sqrtf(squares / float(size) + epsilon);
}

float inverse_rms(const float* x, int size, float epsilon) {
  return inverse_rms(sum_of_squares(x, size), size, epsilon);
}

void scale_and_weigh(const float* x, float scale, const float* weights, int size, float* out) {
  for (int i = 0; i < size; i += kLanes) store(out + i, load<VF>(x + i) * scale * load<VF>(weights + i));
}

void rms_norm(const float* x, const float* weights, int size, float epsilon, float* out) {
  scale_and_weigh(x, inverse_rms(x, size, epsilon), weights, size, out);
}

void layer_norm(const float* x, const float* weights, const float* bias, int size, float epsilon, float* out) {
  VF sum = {};
  for (int i = 0; i < size; i += kLanes) sum += load<VF>(x + i);
  const float mean = reduce_add(sum) / float(size);
  for (int i = 0; i < size; i += kLanes) store(out + i, lane_numbers() + i < size ? load<VF>(x + i) - mean : 0);
  rms_norm(out, weights, size, epsilon, out);
  add_scaled(out, bias, 1, size);
}

void copy_padded(const float* x, int size, float* out) {
  memcpy(out, x, size * sizeof(float));
  memset(out + size, 0, (round_up(size, 32) - size) * sizeof(float));
}

void add_scaled(float* x, const float* y, float scale, int size) {
  for (int i = 0; i < size; i += kLanes) store(x + i, fma(load<VF>(y + i), splat(scale), load<VF>(x + i)));
}

void rope_table(const pl_rope& rope, int position, float* table) {
  constexpr double kTurn = 6.283185307179586;
  for (int i = 0; i < rope.pairs; i++) {
    // Whole turns are dropped in double precision: a float angle is off by 0.01 at position 200000.
    const double turns = position * rope.frequencies[i] / (rope.factors ? rope.factors[i] * kTurn : kTurn);
    const float angle = float((turns - __builtin_floor(turns + 0.5)) * kTurn);
    table[i] = __builtin_cosf(angle) * rope.magnitude;
    table[rope.pairs + i] = __builtin_sinf(angle) * rope.magnitude;
  }
}

void apply_rope(const pl_rope& rope, const float* __restrict table, float* __restrict head) {
  const int pairs = rope.pairs;
  const auto turn = [&](int i, float& x, float& y) {
    const float cos = table[i], sin = table[pairs + i], old = x;
    x = old * cos - y * sin, y = old * sin + y * cos;
  };
  if (rope.adjacent) {
    for (int i = 0; i < pairs; i++) turn(i, head[2 * i], head[2 * i + 1]);
  } else {
    for (int i = 0; i < pairs; i++) turn(i, head[i], head[pairs + i]);
  }
}

void undo_adjacent_rope(const pl_rope& rope, const float* __restrict table, Span pairs, float* __restrict head) {
  for (int i = pairs.begin; i < pairs.end; i++) {
    const float cos = table[i], sin = table[rope.pairs + i], x = head[2 * i], y = head[2 * i + 1];
    head[2 * i] = x * cos + y * sin;
    head[2 * i + 1] = y * cos - x * sin;
  }
}

}  // namespace pl::PL_ISA
