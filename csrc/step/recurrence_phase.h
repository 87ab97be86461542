// One worker's part of the recurrence proper, between a recurrent layer's projections.
//
// A work item is one strip of one sequence's state, through all its tokens. A node's workers take the strips of that
// node's key heads, so a state never leaves its node. Each worker convolves the queries and keys that its strips need
// for itself. That repeats some work in a large team, but saves a barrier.
#pragma once

#include "step/recurrence.h"
#include "step/step.h"

namespace pl::PL_ISA {

// Finds the heads in the results of the projections, whose order differs between files (pl_recurrence).
struct ProjectedHeads {
  const pl_recurrence& layer;
  const Recurrence::Shared& shared;
  const int size = layer.head_size;
  const int values = layer.value_heads / layer.key_heads;

  // The number of a key head's value head.
  int value_head(int key_head, int index) const {
    return layer.tiled ? index * layer.key_heads + key_head : key_head * values + index;
  }

  // The convolution's channels, which are also the columns of `qkv` if the gate has its own matrix.
  int q_channel(int key_head) const { return key_head * size; }
  int k_channel(int key_head) const { return (layer.key_heads + key_head) * size; }
  int v_channel(int head) const { return (2 * layer.key_heads + head) * size; }

  const float* q(int row, int key_head) const {
    return layer.gate ? shared.qkv[row] + q_channel(key_head) : grouped(row, key_head, 0);
  }
  const float* k(int row, int key_head) const {
    return layer.gate ? shared.qkv[row] + k_channel(key_head) : grouped(row, key_head, 1);
  }
  const float* v(int row, int head) const {
    return layer.gate ? shared.qkv[row] + v_channel(head) : grouped(row, head / values, 2 + head % values);
  }
  const float* z(int row, int head) const {
    return layer.gate ? shared.gate[row] + head * size : v(row, head) + values * size;
  }
  float b(int row, int head) const { return shared.beta[row][layer.alpha ? head : head + head / values * values]; }
  float a(int row, int head) const {
    return layer.alpha ? shared.alpha[row][head] : shared.beta[row][head + (head / values + 1) * values];
  }

 private:
  const float* grouped(int row, int key_head, int index) const {
    return shared.qkv[row] + (key_head * (2 + 2 * values) + index) * size;
  }
};

// Follows the barrier that ends the projections. It leaves the live rows' results in `shared`, and ends its phase.
void run_recurrence(Step& step, int layer_index, const Recurrence::Shared& shared, const Recurrence::Own& own);

}  // namespace pl::PL_ISA
