// Rounds floats to each KV type.
#include "kernels/kv_codecs.h"

namespace pl::PL_ISA {
namespace {

// A fast Walsh-Hadamard transform whose five rounds are alike: the sums of neighbours, followed by their differences.
PL_INLINE void mix_block(const float* x, float* mixed) {
  constexpr int kVectors = kSubBlock / kLanes;
  constexpr float kInverseRootOf32 = 0.17677669529663687f;
  VF v[kVectors], next[kVectors];
  PL_EACH(i, kVectors) v[i] = load<VF>(x + i * kLanes);
  PL_EACH(round, 5) {
    PL_EACH(i, kVectors / 2) {
      const VI a = VI(v[2 * i]), b = VI(v[2 * i + 1]);
      const VF even = VF(even_lanes(a, b)), odd = VF(odd_lanes(a, b));
      next[i] = even + odd;
      next[i + kVectors / 2] = even - odd;
    }
    PL_EACH(i, kVectors) v[i] = next[i];
  }
  PL_EACH(i, kVectors) store(mixed + i * kLanes, v[i] * kInverseRootOf32);
}

void store_scale(uint8_t* block, float scale) {
  uint16_t halves[kLanes];
  store_halves(halves, splat(scale));
  memcpy(block, halves, kScaleBytes);
}

template <class Float>
void encode(Float, const float* x, int size, uint8_t* row) {
  const VF limit = splat(Float::kLargest);
  for (int i = 0; i < size; i += kLanes) Float::store_floats(row + 2 * i, max(-limit, min(limit, load<VF>(x + i))));
}

void encode(kv::Q8_0, const float* x, int size, uint8_t* row) {
  for (int first = 0; first < size; first += kSuperblock) {
    const int count = min(kSuperblock, size - first);
    Block32Input input;
    quantize_row(x + first, count, {reinterpret_cast<uint8_t*>(&input), kBlock32Input, 1});
    for (int block = 0; block < count / kSubBlock; block++, row += kv::Q8_0::kCodec.block_bytes()) {
      store_scale(row, input.scale[block]);
      memcpy(row + kScaleBytes, input.q + block * kSubBlock, kSubBlock);
    }
  }
}

// The first of a block's numbers of the largest magnitude, or a NaN.
float extreme_of(const float* x) {
  VI top = {};
  for (int i = 0; i < kSubBlock; i += kLanes) top = max(top, magnitude_bits(load<VF>(x + i)));
  const int32_t largest = reduce_max(top);
  VI from_end = {};
  for (int i = 0; i < kSubBlock; i += kLanes) {
    from_end = max(from_end, (magnitude_bits(load<VF>(x + i)) == largest) & (kSubBlock - i - lane_numbers()));
  }
  return x[kSubBlock - reduce_max(from_end)];
}

// The levels reach one further below zero than above. So the extreme gets the lowest, and the scale has either sign.
template <int Type, int Bits, class Upper>
void encode(kv::Narrow<Type, Bits, Upper> narrow, const float* x, int size, uint8_t* row) {
  typedef uint8_t Bytes __attribute__((vector_size(kLanes)));
  constexpr float kMiddle = 1 << (Bits - 1), kLargestScale = kv::F16::kLargest;
  for (const float* const end = x + size; x < end; x += kSubBlock, row += narrow.kCodec.block_bytes()) {
    float mixed[kSubBlock];
    mix_block(x, mixed);
    const float scale = max(-kLargestScale, min(kLargestScale, extreme_of(mixed) / -kMiddle));
    const float inverse = __builtin_fabsf(scale) > 1e-30f ? 1 / scale : 0;
    uint8_t stored[kSubBlock];
    for (int i = 0; i < kSubBlock; i += kLanes) {
      const VF level = load<VF>(mixed + i) * inverse + (kMiddle + 0.5f);
      const VF bounded = min(max(level, VF{}), splat(2 * kMiddle - 1));  // NaN becomes 0; the scale keeps it
      store(stored + i, __builtin_convertvector(__builtin_convertvector(bounded, VI), Bytes));
    }
    store_scale(row, scale);
    narrow.pack(stored, row + kScaleBytes);
  }
}

}  // namespace

void mix_blocks(float* x, int size) {
  for (int i = 0; i < size; i += kSubBlock) mix_block(x + i, x + i);
}

uint8_t* encode_row(KvCodec codec, const float* x, int size, uint8_t* row) {
  KvCodecs::visit(codec.type, [&](auto type) { encode(type, x, size, row); });
  return row + codec.row_bytes(size);
}

}  // namespace pl::PL_ISA
