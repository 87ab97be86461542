// Rounds a query to the integers that attention's first product takes.
#include <cmath>
#include <initializer_list>

#include "kernels/attention_microkernel.h"

namespace pl::PL_ISA {
namespace {

// The unit of a block's bytes. Normally its largest value becomes 127.
//
// Where products are first summed in 16 bits, a sum takes four bytes of the query (two neighbours from each of two
// quads) times key bytes of up to 255. It cannot overflow if those of the four that are positive add up to at most 128,
// and the negative ones too. 126 leaves room for their rounding. This costs a flat block about half a bit, and saves a
// third of the instructions that exact signed bytes need.
float block_unit(const float* x) {
  constexpr float kLargestByte = 127, kLargestSum = 126;
  VI top = {};
  for (int i = 0; i < kSubBlock; i += kLanes) top = max(top, magnitude_bits(load<VF>(x + i)));
  const float unit = from_bits(reduce_max(top)) * (1 / kLargestByte);
  if (!kSumsInShorts) return unit;

  // The larger of the two sums is half of (the sum of magnitudes + the magnitude of the sum).
  float twice_largest = 0;
  for (int run = 0; run < kSubBlock; run += 4 * kKeyRun) {
    for (const float* four : {x + run, x + run + 2}) {
      const float sum = (four[0] + four[1]) + (four[4] + four[5]);
      const float magnitudes = (std::fabs(four[0]) + std::fabs(four[1])) + (std::fabs(four[4]) + std::fabs(four[5]));
      twice_largest = max(twice_largest, magnitudes + std::fabs(sum));
    }
  }
  return max(twice_largest * (0.5f / kLargestSum), unit);
}

void quantize_to_bytes(const float* head, int blocks, float factor, Query& query) {
  for (int block = 0; block < blocks; block++) {
    const float* x = head + block * kSubBlock;
    const float unit = block_unit(x);
    const VF inverse = splat(unit > 1e-30f ? 1 / unit : 0);
    int32_t rounded[kSubBlock];
    for (int i = 0; i < kSubBlock; i += kLanes) store(rounded + i, round_to_short(load<VF>(x + i), inverse));
    int32_t sum = 0;
    for (int i = 0; i < kSubBlock; i++) sum += query.bytes[block * kSubBlock + i] = int8_t(rounded[i]);
    query.scale[block] = unit * factor;
    query.start[block] = kRounderBits - kKeyOffset * sum;
  }
}

void quantize_to_shorts(const float* head, int size, float factor, Query& query) {
  VI top = {};
  VF sum = {};
  for (int i = 0; i < size; i += kLanes) {
    const VI magnitude = magnitude_bits(load<VF>(head + i));
    top = max(top, magnitude);
    sum += VF(magnitude);
  }
  const ShortScale scale(from_bits(reduce_max(top)), reduce_add(sum));
  int32_t rounded[PL_MAX_HEAD_SIZE];
  for (int i = 0; i < size; i += kLanes) store(rounded + i, round_to_short(load<VF>(head + i), splat(scale.factor)));
  for (int i = 0; i < size; i++) query.shorts[i] = int16_t(rounded[i]);
  if (kUseWinograd) query.cross_term = row_cross_term(query.shorts, {0, size / 2});
  query.scale[0] = scale.inverse * factor;
}

}  // namespace

void quantize_query(const KvLayout& layout, float* head, float factor, Query& query) {
  if (layout.keys.narrow()) {
    mix_across_blocks(head, layout.key_blocks);
    mix_blocks(head, layout.key_size());
  }
  if (layout.keys.quantized()) {
    quantize_to_bytes(head, layout.key_blocks, factor * layout.keys.byte_unit(), query);
  } else {
    quantize_to_shorts(head, layout.key_size(), factor, query);
  }
}

}  // namespace pl::PL_ISA
