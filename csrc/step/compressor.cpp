#include "step/compressor.h"

#include "kernels/rows.h"
#include "kernels/summary.h"

namespace pl::PL_ISA {

CompressorArrays::CompressorArrays(const pl_compressor& compressor, const RowLayout& summary, int ratio,
                                   size_t window_offset, size_t full_offset)
    : entries{{}, 1, window_offset}, summaries{{}, 1, full_offset} {
  if (!compressor.values) return;
  entries.layout = {kv::F16::kCodec, 0, 2 * compressor.values->rows};
  summaries.layout = summary;
  summaries.ratio = ratio;
}

Compressor::Compressor(const Step& step, int layer_index, const pl_compressor& compressor, const CompressorRows& rows,
                       const CompressorArrays& arrays)
    : step_(step),
      layer_(step.model.layers[layer_index].compressed),
      compressor_(compressor),
      rows_(rows),
      entries_(step.cache, layer_index, PL_WINDOW_POOL, arrays.entries),
      summaries_(step.cache, layer_index, PL_FULL_POOL, arrays.summaries) {}

void Compressor::store(int row) const {
  if (!compressor_.values) return;
  const Segment& segment = step_.segment_of(row);
  const int position = step_.position_of(row);
  const RowLayout half = {kv::F16::kCodec, 0, compressor_.values->rows};
  uint8_t* const entry = entries_.row(segment, position);
  encode_row(half, rows_.values[row], entry);
  encode_row(half, rows_.scores[row], entry + half.bytes());
  // A slot file takes the place of an unfinished summary along, which must not hold some other conversation's.
  if (row + 1 == segment.row + segment.count || (position + 1) % kPage == 0) summaries_.clear_at(segment, position);
}

void Compressor::summarize(int last_row) const {
  if (!compressor_.values) return;
  const int size = summaries_.layout().size();
  const int width = compressor_.values->rows;
  const int ratio = layer_.ratio;
  // A compressor of twice the size overlaps: it pools the second halves of its block's entries, and the first halves of
  // the block before.
  const int blocks = width / size;
  if (!step_.do_row_work(blocks * ratio * size)) return;

  const Segment& segment = step_.segment_of(last_row);
  const int first = step_.position_of(last_row) + 1 - ratio;
  PooledEntry pooled[2 * PL_MAX_SUMMARY_RATIO];
  int count = 0;
  for (int position = max(0, first - (blocks - 1) * ratio); position < first + ratio; position++) {
    const int element = position < first ? 0 : width - size;
    const uint8_t* const values = entries_.row(segment, position) + element * sizeof(uint16_t);
    const float* const bias = compressor_.score_bias + position % ratio * compressor_.bias_stride + element;
    pooled[count++] = {values, values + width * sizeof(uint16_t), bias};
  }

  alignas(64) float summary[PL_MAX_LATENT_SIZE];
  pool_entries(pooled, count, size, summary);
  rms_norm(summary, compressor_.norm, size, step_.model.epsilon, summary);
  const pl_rope& rope = step_.model.ropes[layer_.rope];
  float table[PL_MAX_HEAD_SIZE];
  rope_table(rope, first, table);
  apply_rope(rope, table, summary + size - 2 * rope.pairs);
  encode_row(summaries_.layout(), summary, summaries_.row(segment, first / ratio));
}

}  // namespace pl::PL_ISA
