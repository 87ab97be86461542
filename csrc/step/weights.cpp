#include "step/weights.h"

#include <unistd.h>

#include <cerrno>

#include "step/share.h"

namespace pl::PL_ISA {
namespace {

constexpr size_t kReadBytes = 384 << 10;  // stays in L2 between the read and the repacking

int read_fully(int file, uint8_t* to, size_t bytes, int64_t offset) {
  while (bytes) {
    const ssize_t got = pread(file, to, bytes, offset);
    if (got == 0) return PL_LOAD_SHORT;
    if (got < 0 && errno != EINTR) return errno;
    if (got > 0) to += got, offset += got, bytes -= got;
  }
  return 0;
}

// A worker takes one contiguous part of its node's panels, which the kernel's read-ahead can follow.
int load_part(Worker& worker, const Weights& weights, int file, int64_t offset, bool check, int& expert) {
  const pl_matrix& matrix = *weights.matrix;
  const int panels = weights.panels(worker.node), at_once = int(kReadBytes / weights.panel_bytes) + 1;
  const size_t row_bytes = weights.format->row_bytes(matrix.columns);
  const Span mine = even_part(matrix.experts * panels, worker.node_rank, worker.node_size);
  const std::unique_ptr<uint8_t[]> buffer(new (std::nothrow) uint8_t[(at_once + 1) * weights.panel_bytes]);
  if (!buffer) return ENOMEM;
  uint8_t* const spare = buffer.get() + at_once * weights.panel_bytes;
  for (int item = mine.begin, count; item < mine.end; item += count) {
    expert = item / panels;
    const int first = weights.first_panel(worker.node) + item % panels;
    count = min(min(at_once, mine.end - item), panels - item % panels);
    const size_t bytes = ((count - 1) * kLanes + weights.rows_in(first + count - 1)) * row_bytes;
    if (const int error = read_fully(file, buffer.get(), bytes, offset + weights.file_offset(expert, first)))
      return error;
    for (int i = 0; i < count; i++) {
      uint8_t* panel = matrix.mapped ? spare : weights.panel(worker.node, expert, first + i);
      weights.format->repack(buffer.get() + i * kLanes * row_bytes, weights.rows_in(first + i), matrix.columns, panel);
      if (check && !is_finite(*weights.format, panel, matrix.columns)) return PL_LOAD_NOT_FINITE;
    }
  }
  return 0;
}

}  // namespace

int load_matrix(pl_pool* pool, const pl_matrix* matrix, int file, int64_t offset, int check, int32_t* bad_expert) {
  const Weights weights(matrix);
  std::atomic<int> result{0};
  pool->run(pool->largest_team(), [&](Worker& worker) {
    int expert = 0, none = 0;
    const int error = load_part(worker, weights, file, offset, check, expert);
    if (error && result.compare_exchange_strong(none, error)) *bad_expert = expert;
  });
  return result;
}

void read_row(const pl_matrix* matrix, int row, float* out) {
  const Weights weights(matrix);
  int node = 0;
  while (row / kLanes >= weights.first_panel(node + 1)) node++;
  dequantize_row(*weights.format, weights.panel(node, 0, row / kLanes), row % kLanes, matrix->columns, out);
}

}  // namespace pl::PL_ISA
