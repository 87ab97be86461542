#include "kernels/kv_staging.h"

namespace pl::PL_ISA {
namespace {

PL_INLINE VF only_seen(VF v, int first_position, Span seen) {
  const VI position = lane_numbers() + first_position;
  return VF(VI(v) & (position >= seen.begin) & (position < seen.end));
}

void read_quantized(ValueScales& out, const KvLayout& layout, const KvChunk& chunk, Span seen, Span padded) {
  const float staged_unit = layout.values.byte_unit() * (128 / kStagedMax);
  const size_t scales_at = layout.value_scales_at();
  for (int at = padded.begin; at < padded.end; at += kPair) {
    const uint8_t* scales = chunk.pages[at / kPage] + scales_at + at % kPage * sizeof(uint16_t);
    const auto block_scale = [&](int block, int p) {
      return load_halves(scales + (block * kPage + p * kLanes) * sizeof(uint16_t));
    };
    VF factor[2];
    PL_EACH(p, 2) {
      VI top = {};
      for (int block = 0; block < layout.value_blocks; block++) top = max(top, magnitude_bits(block_scale(block, p)));
      const VF largest = only_seen(VF(top), at + p * kLanes, seen);
      store(out.scales + at + p * kLanes, largest * staged_unit);
      factor[p] = staging_factor(largest);
    }
    for (int block = 0; block < layout.value_blocks; block++) {
      store(out.fractions[block] + at / 2, pair_shorts(round_to_short(block_scale(block, 0), factor[0]),
                                                       round_to_short(block_scale(block, 1), factor[1])));
    }
  }
}

// Lane i of the result is the largest lane of vectors[i]. Each round halves the vectors and the lanes that are left.
template <int Count>
PL_INLINE VS largest_of_each(VS (&vectors)[Count]) {
  if constexpr (Count == 1) {
    return vectors[0];
  } else {
    VS halved[Count / 2];
    PL_EACH(i, Count / 2) {
      const VI a = VI(vectors[2 * i]), b = VI(vectors[2 * i + 1]);
      halved[i] = max(VS(even_lanes(a, b)), VS(odd_lanes(a, b)));
    }
    return largest_of_each(halved);
  }
}

template <class Float>
void read_halves(ValueScales& out, const KvLayout& layout, const KvChunk& chunk, Span seen, Span padded,
                 PagePrefetcher& prefetcher) {
  const size_t values_at = layout.key_bytes();
  for (int at = padded.begin; at < padded.end; at += kLanes) {
    const uint8_t* values = chunk.pages[at / kPage] + values_at + at % kPage * kVectorBytes;
    VS tops[kLanes] = {};
    for (int strip = 0; strip < layout.strips(); strip++, values += kPage * kVectorBytes) {
      if (strip % (kSubBlock / kPair) == 0) prefetcher.fetch();
      PL_EACH(i, kLanes) tops[i] = max(tops[i], half_magnitudes(values + i * kVectorBytes));
    }
    const VU two_tops = VU(largest_of_each(tops));
    const VF largest = only_seen(Float::from_low_shorts(max(two_tops >> 16, two_tops & 0xffff)), at, seen);
    store(out.scales + at, largest * (1 / kStagedMax));
    store(out.factors + at, staging_factor(largest));
  }
}

template <class Narrow>
struct NarrowValues : ValueStrip {
  PL_INLINE auto group(int first) const {
    constexpr int kBytes = Narrow::kCodec.level_bytes();
    const unsigned position = first_position(first);
    const unsigned block = unsigned(strip) * kPair / kSubBlock, dimension = unsigned(strip) * kPair % kSubBlock;
    const uint8_t* from = chunk.pages[position / kPage] + values_at + (block * kPage + position % kPage) * kBytes;
    return [from, dimension, fractions = scales.fractions[block] + first, to = staged + first](int i) {
      const auto half = [&](int p) {
        return Narrow::shorts(from + i * kBytes, from + (i + kLanes) * kBytes, dimension + p * kLanes);
      };
      const VI fraction = splat_word(fractions + i);
      return to[i].set(multiply_rounded(half(0), fraction), multiply_rounded(half(1), fraction));
    };
  }
};

template <class Narrow>
void widen_panel(const uint8_t* keys, int blocks, uint8_t* widened) {
  constexpr uint32_t kToKeyOffset = (128 ^ kKeyOffset) * 0x01010101u;
  for (int block = 0; block < blocks; block++) {
    VU quads[8];
    PL_EACH(quad, 8) quads[quad] = Narrow::quad(keys, quad) ^ kToKeyOffset;
    PL_EACH(quad, 8) store(widened + quad * kVectorBytes, quads[quad]);
    keys += Narrow::kCodec.level_bytes() * kLanes;
    widened += 8 * kVectorBytes;
  }
  constexpr int kBlockScales = kScaleBytes * kLanes;
  for (int at = 0; at < blocks * kBlockScales; at += kBlockScales) memcpy(widened + at, keys + at, kBlockScales);
}

}  // namespace

void ValueScales::read(const KvLayout& layout, const KvChunk& chunk, Span seen, Span padded,
                       PagePrefetcher& prefetcher) {
  if (layout.values.quantized()) return read_quantized(*this, layout, chunk, seen, padded);
  KvCodecs::visit(layout.values.type, [&](auto type) {
    using Type = decltype(type);
    if constexpr (!Type::kCodec.quantized()) read_halves<Type>(*this, layout, chunk, seen, padded, prefetcher);
  });
}

void stage_keys(const KvLayout& layout, const uint8_t* keys, float* scales, TwoVectors* staged,
                PagePrefetcher& prefetcher) {
  const int size = layout.key_size();
  KvCodecs::visit(layout.keys.type, [&](auto type) {
    using Type = decltype(type);
    if constexpr (!Type::kCodec.quantized())
      stage(HalfKeys<Type>(keys, size, scales, staged, prefetcher), {0, size / 2});
  });
}

void widen_keys(const KvLayout& layout, const uint8_t* keys, uint8_t* widened) {
  const int blocks = layout.key_blocks;
  KvCodecs::visit(layout.keys.type, [&](auto type) {
    using Type = decltype(type);
    if constexpr (Type::kCodec.narrow()) {
      for (int p = 0; p < 2; p++) {
        widen_panel<Type>(keys + p * kLanes * blocks * Type::kCodec.block_bytes(), blocks,
                          widened + p * kLanes * blocks * kQ8BlockBytes);
      }
    }
  });
}

void stage_values(const KvLayout& layout, const ValueStrip& strip, Span entries) {
  KvCodecs::visit(layout.values.type, [&](auto type) {
    using Type = decltype(type);
    using Quantized = std::conditional_t<Type::kCodec.narrow(), NarrowValues<Type>, ByteValues>;
    stage(std::conditional_t<Type::kCodec.quantized(), Quantized, HalfValues<Type>>{strip}, entries);
  });
}

}  // namespace pl::PL_ISA
