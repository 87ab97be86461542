// What the rest of the engine knows about a weight type.
#pragma once

#include "kernels/panel_step.h"

namespace pl::PL_ISA {

using StepFunction = void (*)(const StepArguments&);

constexpr size_t kMaxUnpackedBytes = 96 * kVectorBytes;

struct Format {
  int type;  // GGUF's number
  int block_weights, block_bytes;
  InputKind input;
  int direct_tokens;  // up to here, unpacking a chunk again for each tile costs less than storing it unpacked
  // Turns `rows` (at most kLanes) rows of the file into one panel. Missing rows and columns become zeros.
  void (*repack)(const uint8_t* file_rows, int rows, int columns, uint8_t* panel);
  void (*dequantize)(const uint8_t* chunk, int subs, VF* columns);
  StepFunction direct[kTile];  // [tokens - 1], on two panels as they are stored
  // With many tokens a chunk is unpacked to bytes once. Floats have no such form.
  void (*unpack)(const uint8_t* chunk, int subs, uint8_t* unpacked);
  StepFunction unpacked[2][kTile];  // [panels - 1][tokens - 1]

  size_t row_bytes(int columns) const { return size_t(columns / block_weights) * block_bytes; }
  size_t panel_bytes(int columns) const { return row_bytes(round_up(columns, kSub)) * kLanes; }
};

// Null for a type that has no kernels.
const Format* find_format(int type);

}  // namespace pl::PL_ISA
