// How a step numbers its tokens.
#pragma once

#include "api.h"

namespace pl {

// Consecutive tokens of one sequence, in consecutive rows of the step. A sequence has up to two segments: the tokens
// that need logits, and those before them.
struct Segment {
  int row, count;
  int position;            // of the first token
  int first_new_position;  // of its sequence in this step; the cache has all earlier ones already
  const int32_t* tokens;
  const int32_t* pages[PL_KV_POOLS];
};

// Where a whole sequence lies, for layers that must take its tokens in order.
struct SequenceRows {
  const pl_sequence* sequence;
  int first_row, first_output_row;

  int row_of(int token) const {
    const int before_outputs = sequence->count - sequence->outputs;
    return token < before_outputs ? first_row + token : first_output_row + token - before_outputs;
  }
};

// The segments that need logits come first, so that the last layer can stop after their rows.
struct StepShape {
  int rows, segments;
  int output_rows, output_segments;
  int sequences;
  int first_layer;
  int pruned_layer;  // the layer in which rows that get no logits end, once they have their KV; -1: none
};

}  // namespace pl
