#include "step/single_matmul.h"

#include <vector>

#include "step/weights.h"

namespace pl::PL_ISA {

void single_matmul(const pl_matrix* matrix, const float* inputs, int tokens, float* out, float* dequantized) {
  const Weights weights(matrix);
  const Format& format = *weights.format;
  const size_t rows = matrix->rows;
  const size_t columns = matrix->columns;

  struct alignas(64) AnyInput {
    FloatInput largest_kind;
  };
  std::vector<AnyInput> storage(size_t(tokens) * ceil_div(matrix->columns, kSuperblock));
  const Activations quantized = {reinterpret_cast<uint8_t*>(storage.data()), format.input, tokens};
  for (int token = 0; token < tokens; token++) {
    quantize_row(inputs + token * columns, matrix->columns, quantized.from(0, token));
  }

  std::vector<uint8_t> repacked(2 * weights.panel_bytes);
  std::vector<float> totals(size_t(tokens) * kPair);
  for (int first_row = 0; first_row < matrix->rows; first_row += kPair) {
    const int row_count = min(kPair, matrix->rows - first_row);
    Panels pair;
    pair.data = repacked.data();
    pair.stride = weights.panel_bytes;
    pair.bytes = weights.panel_bytes;
    pair.heads = weights.heads_at;
    pair.count = ceil_div(row_count, kLanes);
    for (int panel = 0; panel < pair.count; panel++) {
      weights.repack_mapped(0, first_row / kLanes + panel, &repacked[panel * pair.stride]);
    }
    multiply(format, pair, matrix->columns, quantized, tokens, {totals.data(), false}, {});
    for (int row = 0; row < row_count; row++) {
      for (int token = 0; token < tokens; token++) out[token * rows + first_row + row] = totals[token * kPair + row];
      float* const floats = dequantized + (first_row + row) * columns;
      dequantize_row(format, &repacked[row / kLanes * pair.stride], row % kLanes, matrix->columns, floats);
    }
  }
}

}  // namespace pl::PL_ISA
