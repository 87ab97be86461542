// What a model's MTP heads need beside their layers. A head joins the token at a position with the trunk's hidden state
// of the position before, and predicts the token after it.
//
// The hidden states lie in the KV pages, as halves with a mean square of 1. So a head can compute its own KV at any
// later time, from a cache hit too, and costs nothing while it is not used.
#pragma once

#include "step/step.h"

namespace pl::PL_ISA {

// Stores a live row's hidden state at its position, from the finished residual stream. `final_norm` is that of the
// trunk or head that computed it.
void store_hidden_state(const Step& step, int row, const float* final_norm);

// In the place of the embedding: leaves a head's input in block_output, and zeros in the residual stream.
void join_inputs(Step& step, const pl_draft_head& head);

}  // namespace pl::PL_ISA
