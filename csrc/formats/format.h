// What the rest of the engine knows about a weight type.
#pragma once

#include "kernels/microkernel.h"

namespace pl::PL_ISA {

using MicroKernel = void (*)(const KernelArgs&, const KernelLoop&);

// For weights that were unpacked to bytes.
struct UnpackedKernels {
  MicroKernel of[2][kTile];  // [panels - 1][tokens - 1]
};

constexpr size_t kMaxUnpackedBytes = 96 * kVectorBytes;

struct Format {
  int type;  // GGUF's number
  int block_weights, block_bytes;
  int head_bytes;  // of a float that scales a whole row. It leads the row in a file, and a panel has them at its end.
  int unit_rows;   // that a file interleaves, so that they can only be read together
  InputKind input;
  int direct_tokens;  // up to here, unpacking a superblock again for each tile costs less than storing it unpacked
  // Turns `rows` (at most kLanes) rows of the file into one panel. Missing rows and columns become zeros.
  void (*repack)(const uint8_t* file_rows, int rows, int columns, uint8_t* panel);
  void (*dequantize)(const uint8_t* superblock, const uint8_t* heads, int subs, VF* columns);
  MicroKernel direct[kTile];  // [tokens - 1], on two panels as they are stored
  // With many tokens a superblock is unpacked to bytes once. Floats have no such form.
  void (*unpack)(const uint8_t* superblock, const uint8_t* heads, int subs, uint8_t* unpacked);
  const UnpackedKernels* unpacked;

  size_t row_bytes(int columns) const { return head_bytes + size_t(columns / block_weights) * block_bytes; }
  size_t panel_bytes(int columns) const { return row_bytes(round_up(columns, kSubBlock)) * kLanes; }
  // Where a panel's blocks from this column on start. For the column after the last, that is where its heads do.
  size_t panel_offset(int column) const { return panel_bytes(column) - head_bytes * kLanes; }
};

// Null for a type that has no kernels.
const Format* find_format(int type);

}  // namespace pl::PL_ISA
