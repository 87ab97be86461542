#include "kernels/activations.h"

namespace pl::PL_ISA {
namespace {

template <int Count>
PL_INLINE float largest_magnitude(const float* x) {
  VI top = {};
  PL_UNROLL
  for (int i = 0; i < Count; i += kLanes) top = max(top, magnitude_bits(load<VF>(x + i)));
  return from_bits(reduce_max(top));
}

PL_INLINE float largest_pair_sum(const float* x) {
  typedef uint64_t Pairs __attribute__((vector_size(kVectorBytes)));
  VI top = {};
  for (int i = 0; i < kSuperblock; i += kLanes) {
    top = max(top, magnitude_bits(load<VF>(x + i) + VF(load<Pairs>(x + i) >> 32)));
  }
  return from_bits(reduce_max(top));
}

PL_INLINE float inverse(float scale) { return scale > 1e-30f ? 1 / scale : 0; }

// The sum of each four bytes, as a `part` and as a number.
PL_INLINE VI quad_parts(VB bytes) { return mac<1>(start(VI{}), 0x01010101 + VU{}, VI(bytes)); }
PL_INLINE VI quad_sums(VB bytes) { return finish(VI{}, quad_parts(bytes)); }

template <int Count>
PL_INLINE int32_t sum_of(const int32_t* values) {
  int32_t sum = 0;
  for (int i = 0; i < Count; i++) sum += values[i];
  return sum;
}

PL_INLINE int32_t negated_part(const int32_t* parts) {
  if (!kSumsInShorts) return -sum_of<8>(parts);
  uint16_t halves[2] = {};
  for (int i = 0; i < 8; i++) halves[0] -= uint16_t(parts[i]), halves[1] -= uint16_t(parts[i] >> 16);
  return load<int32_t>(halves);
}

void quantize_block32(const float* x, int count, Block32Input& out) {
  float factor[9];
  int32_t quads[kSuperblock / 4];
  const int subs = count / kSubBlock;
  for (int s = 0; s < subs; s++) {
    out.scale[s] = largest_magnitude<kSubBlock>(x + s * kSubBlock) * (1.0f / 127);
    factor[s] = inverse(out.scale[s]);
  }
  for (int i = 0; i < count; i += 4 * kLanes) {
    const auto scaled = [&](int at) { return at < count ? load<VF>(x + at) * factor[at / kSubBlock] : VF{}; };
    const VB bytes = round_to_bytes(scaled(i), scaled(i + kLanes), scaled(i + 2 * kLanes), scaled(i + 3 * kLanes));
    store(out.q + i, bytes);
    store(quads + i / 4, quad_parts(bytes));
  }
  for (int s = 0; s < subs; s++) out.negated_sum[s] = negated_part(quads + 8 * s);
}

// Returns whether every sub-block keeps within kMaxSignedSum.
bool quantize_block256(const float* x, float scale, Block256Input& out) {
  int32_t quads[kSuperblock / 4], magnitudes[kSuperblock / 4];
  const float factor = inverse(scale);
  for (int i = 0; i < kSuperblock; i += 4 * kLanes) {
    const auto scaled = [&](int vector) { return load<VF>(x + i + vector * kLanes) * factor; };
    const VB bytes = round_to_bytes(scaled(0), scaled(1), scaled(2), scaled(3));
    store(out.q + i, bytes);
    store(quads + i / 4, quad_sums(bytes));
    store(magnitudes + i / 4, quad_sums(bytes < 0 ? -bytes : bytes));
  }
  out.scale = scale;
  bool fits = true;
  for (int s = 0; s < 8; s++) {
    const int low = sum_of<4>(quads + 8 * s), high = sum_of<4>(quads + 8 * s + 4);
    out.sum16[2 * s] = low, out.sum16[2 * s + 1] = high, out.sum32[s] = low + high;
    fits &= sum_of<8>(magnitudes + 8 * s) + __builtin_abs(low + high) <= 2 * kMaxSignedSum;
  }
  return fits;
}

}  // namespace

void quantize_row(const float* row, int width, Activations out) {
  for (int superblock = 0; superblock * kSuperblock < width; superblock++) {
    const float* x = row + superblock * kSuperblock;
    const int count = min(kSuperblock, width - superblock * kSuperblock);
    uint8_t* to = out.at(superblock, 0);
    if (out.kind == kFloatInput) {
      memcpy(to, x, count * sizeof(float));
      memset(to + count * sizeof(float), 0, (round_up(count, kSubBlock) - count) * sizeof(float));
    } else if (out.kind == kBlock32Input) {
      quantize_block32(x, count, *reinterpret_cast<Block32Input*>(to));
    } else {
      float padded[kSuperblock];
      if (count < kSuperblock) {
        memcpy(padded, x, count * sizeof(float));
        memset(padded + count, 0, (kSuperblock - count) * sizeof(float));
        x = padded;
      }
      Block256Input& wide = *reinterpret_cast<Block256Input*>(to);
      const float top = largest_magnitude<kSuperblock>(x);
      if (out.kind == kPairBoundInput) {  // rounding can add 1 to a sum
        quantize_block256(x, max(largest_pair_sum(x) * (1.0f / (kMaxPairSum - 1)), top * (1.0f / 127)), wide);
        continue;
      }
      // The 4-bit kernels sum a sub-block's products in 16 bits, which limits its inputs' sum to kMaxSignedSum. Only a
      // sub-block of large values with one sign exceeds that. Such a superblock is quantized again, to a range of
      // +-68 instead of +-127, in which any 32 inputs fit.
      if (!quantize_block256(x, top * (1.0f / 127), wide))
        quantize_block256(x, top * (1.0f / (kMaxSignedSum / kSubBlock)), wide);
    }
  }
}

}  // namespace pl::PL_ISA
