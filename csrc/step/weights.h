// Finding, loading and looking up the panels of a matrix.
#pragma once

#include "api.h"
#include "kernels/matmul.h"

namespace pl::PL_ISA {

// A matrix is cut into panels of kLanes output rows. Node n holds the same range of panels of every expert, expert
// after expert. A file-backed (`mapped`) matrix has no panels in memory: a worker repacks each one just before its use.
struct Weights {
  const pl_matrix* matrix = nullptr;
  const Format* format = nullptr;
  size_t panel_bytes = 0;
  size_t heads_at = 0;  // in a panel

  Weights() = default;
  explicit Weights(const pl_matrix* m)
      : matrix(m),
        format(find_format(m->type)),
        panel_bytes(format->panel_bytes(m->columns)),
        heads_at(format->panel_offset(m->columns)) {}

  int first_panel(int node) const { return matrix->first_panel[node]; }
  int panels(int node) const { return first_panel(node + 1) - first_panel(node); }
  int rows_in(int panel) const { return min(kLanes, matrix->rows - panel * kLanes); }
  uint8_t* panel(int node, int expert, int index) const {
    return matrix->data[node] + (size_t(expert) * panels(node) + index - first_panel(node)) * panel_bytes;
  }
  // Where a panel's rows start, from the start of the matrix in its file.
  int64_t file_offset(int expert, int index) const {
    return expert * matrix->file_stride + int64_t(index) * kLanes * format->row_bytes(matrix->columns);
  }
  void repack_mapped(int expert, int index, uint8_t* to) const {
    format->repack(matrix->mapped + file_offset(expert, index), rows_in(index), matrix->columns, to);
  }
};

int load_matrix(pl_pool* pool, const pl_matrix* matrix, int file, int64_t offset, int check, int32_t* bad_expert);

// Dequantizes one row, as the embedding lookup does.
void read_row(const pl_matrix* matrix, int row, float* out);

}  // namespace pl::PL_ISA
