#include "kernels/latent_rows.h"

namespace pl::PL_ISA {
namespace {

// The two kinds of row. Each gives the largest magnitude among some elements, NaN above all, and a vector of elements
// times a factor, rounded.

template <class Float>
struct HalfRow {
  static PL_INLINE float largest(const uint8_t* row, Span elements) {
    VS top = {};
    for (int i = elements.begin; i < elements.end; i += kPair) top = max(top, half_magnitudes(row + 2 * i));
    return from_bits(reduce_max(VI(Float::from_low_shorts(max(VU(top) >> 16, VU(top) & 0xffff)))));
  }
  static PL_INLINE VU rounded(const uint8_t* row, int element, VF factor) {
    return round_to_short(Float::load_floats(row + 2 * element), factor);
  }
};

template <class Type>
struct QuantizedRow {
  static constexpr int kBlockBytes = Type::kCodec.block_bytes();
  static constexpr float kByteUnit = Type::kCodec.byte_unit();

  static PL_INLINE float largest(const uint8_t* row, Span elements) {
    constexpr float kLargestByte = 128;
    uint32_t top = 0;
    for (int block = elements.begin / kSubBlock; block < elements.end / kSubBlock; block++) {
      top = max(top, load<uint16_t>(row + block * kBlockBytes) & 0x7fffu);
    }
    return low_halves(top + VU{})[0] * (kLargestByte * kByteUnit);
  }
  static PL_INLINE VU rounded(const uint8_t* row, unsigned element, VF factor) {
    const uint8_t* const block = row + element / kSubBlock * kBlockBytes;
    const VS halves = load<uint16_t>(block) + VS{};
    const VI bytes = Type::bytes(block + kScaleBytes, element % kSubBlock);
    return round_to_short(to_float(bytes), load_halves(&halves) * (factor * kByteUnit));
  }
};

// Stands for the rows that pad a list, in any type.
alignas(64) constexpr uint8_t kZeroRow[sizeof(uint16_t) * 2 * PL_MAX_LATENT_SIZE] = {};

}  // namespace

size_t StagedRows::bytes(const RowLayout& layout) {
  const size_t keys = kRowChunk * (kRowParts * (sizeof(float) + sizeof(uint32_t)) + layout.size() * sizeof(int16_t));
  return keys + layout.value_size / kPair * kStripStride * sizeof(TwoVectors);
}

StagedRows::StagedRows(const RowLayout& layout, uint8_t* memory)
    : layout_(layout),
      scales_(reinterpret_cast<float*>(memory)),
      key_terms_(reinterpret_cast<uint32_t*>(scales_ + kRowParts * kRowChunk)),
      keys_(reinterpret_cast<VI*>(key_terms_ + kRowParts * kRowChunk)),
      values_(reinterpret_cast<TwoVectors*>(keys(kRowChunk))) {}

template <class Row>
void StagedRows::stage_two(int index, const uint8_t* first, const uint8_t* second) {
  const uint8_t* const rows[2] = {first, second};
  VI* const tile = keys(index / kRowTile * kRowTile) + index % kRowTile;
  TwoVectors* const entries = values(0) + index / 2;
  PL_EACH(part, kRowParts) {
    const Span elements = layout_.part(part);
    if (elements.empty()) continue;
    VF factors[2];
    PL_EACH(r, 2) {
      const float largest = Row::largest(rows[r], elements);
      scales_[part * kRowChunk + index + r] = largest * (1 / kStagedMax);
      factors[r] = splat(staging_factor(largest));
    }
    for (int strip = elements.begin / kPair; strip < elements.end / kPair; strip++) {
      VU shorts[2][2];
      PL_EACH(r, 2) PL_EACH(p, 2) shorts[r][p] = Row::rounded(rows[r], strip * kPair + p * kLanes, factors[r]);
      PL_EACH(r, 2) tile[strip * kRowTile + r] = pair_shorts(shorts[r][0], shorts[r][1]);
      if (part > 0) continue;
      entries[strip * kStripStride].set(pair_shorts(shorts[0][0], shorts[1][0]),
                                        pair_shorts(shorts[0][1], shorts[1][1]));
    }
  }
}

void StagedRows::stage(const RowList& list) {
  count_ = round_up(list.count, kRowTile);
  const auto row = [&](int index) { return index < list.count ? list.rows[index] : kZeroRow; };
  KvCodecs::visit(layout_.codec.type, [&](auto type) {
    using Type = decltype(type);
    using Row = std::conditional_t<Type::kCodec.quantized(), QuantizedRow<Type>, HalfRow<Type>>;
    for (int index = 0; index < count_; index += 2) stage_two<Row>(index, row(index), row(index + 1));
  });
  if (kUseWinograd) sum_cross_terms();
}

void StagedRows::sum_cross_terms() {
  for (int part = 0; part < kRowParts; part++) {
    const Span indices = {layout_.part(part).begin / 2, layout_.part(part).end / 2};
    for (int row = 0; row < count_; row++) {
      key_terms(part)[row] = row_cross_term(keys(row - row % kRowTile) + row % kRowTile, indices, kRowTile);
    }
  }
  for (int strip = 0; strip < layout_.value_size / kPair; strip++) {
    value_terms(strip) = staged_cross_terms(values(strip), {0, count_ / 2});
  }
}

}  // namespace pl::PL_ISA
