// This instruction set's entry in the C interface.
#include "step/decoder.h"
#include "step/probe.h"

#define PL_QUOTE(name) #name
#define PL_NAME(name) PL_QUOTE(name)

namespace pl::PL_ISA {
namespace {

Decoder& unwrap(pl_decoder* decoder) { return *reinterpret_cast<Decoder*>(decoder); }

int64_t panel_bytes(int type, int columns) {
  const Format* format = find_format(type);
  return format && columns % format->block_weights == 0 ? format->panel_bytes(columns) : 0;
}

void measure(const pl_model* model, const pl_limits* limits, pl_sizes* sizes) {
  SharedScratch shared;
  WorkerScratch worker;
  sizes->shared_scratch = lay_out(*model, *limits, nullptr, shared);
  sizes->worker_scratch = lay_out(*model, *limits, nullptr, worker);
  KvCache(*model, *limits).measure(*sizes);
}

pl_decoder* create(pl_pool* pool, const pl_model* model, const pl_limits* limits) {
  auto decoder = std::make_unique<Decoder>(*pool, *model, *limits);
  return decoder->allocate() ? reinterpret_cast<pl_decoder*>(decoder.release()) : nullptr;
}

void multiply_rows(const pl_matrix* matrix, const float* x, int tokens, float* out, float* dequantized) {
  const Weights weights(matrix);
  const Format& format = *weights.format;
  const size_t rows = matrix->rows, columns = matrix->columns;
  std::vector<uint8_t> panels(2 * weights.panel_bytes);
  std::vector<WideChunk> storage(size_t(tokens) * ceil_div(matrix->columns, kChunk) * 4);
  std::vector<float> totals(size_t(tokens) * kPair);
  const Activations inputs = {reinterpret_cast<uint8_t*>(storage.data()), format.input, tokens};
  for (int t = 0; t < tokens; t++) quantize_row(x + t * columns, matrix->columns, inputs.from(0, t));
  for (int first = 0; first < matrix->rows; first += kPair) {
    const int count = min(kPair, matrix->rows - first);
    const Panels pair = {panels.data(), weights.panel_bytes, weights.panel_bytes, ceil_div(count, kLanes)};
    for (int p = 0; p < pair.count; p++) weights.repack_mapped(0, first / kLanes + p, &panels[p * pair.stride]);
    multiply(format, pair, matrix->columns, inputs, tokens, totals.data(), {});
    for (int row = 0; row < count; row++) {
      for (int t = 0; t < tokens; t++) out[t * rows + first + row] = totals[t * kPair + row];
      dequantize_row(format, &panels[row / kLanes * pair.stride], row % kLanes, matrix->columns,
                     dequantized + (first + row) * columns);
    }
  }
}

}  // namespace

extern const pl_isa kIsa = {
    PL_NAME(PL_ISA),
    kLanes,
    panel_bytes,
    load_matrix,
    measure,
    create,
    [](pl_decoder* decoder) { delete &unwrap(decoder); },
    [](pl_decoder* decoder, const pl_batch* batch, const int32_t* cancel) -> int {
      return unwrap(decoder).step(*batch, cancel);
    },
    [](pl_decoder* decoder, int pool, int from, int to) { unwrap(decoder).cache().copy_page(pool, from, to); },
    [](pl_decoder* decoder, int pool, int page) { unwrap(decoder).cache().discard_page(pool, page); },
    [](pl_decoder* decoder, int pool, int page, int first, int count, uint8_t* saved, int restore) {
      unwrap(decoder).cache().transfer(pool, page, first, count, saved, restore);
    },
    [](pl_decoder* decoder, int seat) { return unwrap(decoder).tallies(seat); },
    probe,
    multiply_rows,
};

}  // namespace pl::PL_ISA
