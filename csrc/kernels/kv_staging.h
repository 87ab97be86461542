// Reads a page's keys of floats, and its values of any type, as the 16-bit integers that attention multiplies.
//
// A *source* gives two vectors for each index. For keys an index is two dimensions, and the vectors are two panels. For
// values an index is an entry (kv_page.h), and the vectors are the two halves of a strip. source.group(first)(i) is
// index first + i, for i below kGroup. A source that reads a page also stages what it gives, for later rows to read as
// Staged.
#pragma once

#include "kernels/page_prefetcher.h"
#include "simd/shorts.h"

namespace pl::PL_ISA {

constexpr float kStagedMax = 8192;  // what a position's largest magnitude becomes
constexpr int kGroup = 4;           // divides every vector width
constexpr int kIndicesPerFetch = 8;

struct TwoVectors {
  VI first, second;

  PL_INLINE VI operator[](int index) const { return index == 0 ? first : second; }

  // Vector by vector: gcc would copy the whole in pieces of 16 bytes, through the stack.
  PL_INLINE TwoVectors get() const { return {first, second}; }
  PL_INLINE TwoVectors set(VI a, VI b) {
    first = a;
    second = b;
    return {a, b};
  }
};

struct Staged {
  const TwoVectors* staged;

  PL_INLINE auto group(int first) const {
    return [from = staged + first](int i) { return from[i].get(); };
  }
};

template <class Source>
void stage(const Source& source, Span span) {
  for (int first = span.begin; first < span.end; first += kGroup) {
    const auto group = source.group(first);
    PL_EACH(i, kGroup) group(i);
  }
}

// BF16 has numbers so small that the factor would overflow.
template <class Floats>
PL_INLINE Floats staging_factor(Floats largest) {
  return largest > 1e-30f ? kStagedMax / largest : 0;
}

// The bits of F16 and BF16 magnitudes order like the numbers, with NaN above all.
PL_INLINE VS half_magnitudes(const uint8_t* halves) { return load<VS>(halves) & 0x7fff; }

// Two panels of keys of floats.
template <class Float>
struct HalfKeys {
  const uint8_t* panels[2];
  VF factors[2];
  TwoVectors* staged;

  // Leaves the keys' scales in `scales`.
  HalfKeys(const uint8_t* keys, int size, float* scales, TwoVectors* staged, PagePrefetcher& prefetcher)
      : staged(staged) {
    PL_EACH(p, 2) {
      panels[p] = keys + p * size / 2 * kVectorBytes;
      VS top = {};  // a vector holds two dimensions, one in each of its halves
      for (int first = 0; first < size / 2; first += kSubBlock / 2) {
        prefetcher.fetch();
        PL_EACH(i, kSubBlock / 2) top = max(top, half_magnitudes(panels[p] + (first + i) * kVectorBytes));
      }
      const uint8_t* halves = reinterpret_cast<const uint8_t*>(&top);
      const VF largest = Float::from_low_shorts(max(load_u16(halves), load_u16(halves + kVectorBytes / 2)));
      factors[p] = staging_factor(largest);
      store(scales + p * kLanes, largest * (1 / kStagedMax));
    }
  }

  PL_INLINE auto group(int first) const {
    return [this, first](int i) {
      const auto panel = [&](int p) {
        const uint8_t* two = panels[p] + (first + i) * kVectorBytes;
        return pair_shorts(round_to_short(Float::load_floats(two), factors[p]),
                           round_to_short(Float::load_floats(two + kVectorBytes / 2), factors[p]));
      };
      return staged[first + i].set(panel(0), panel(1));
    };
  }
};

// The scales of a chunk's values, by position within the chunk.
struct ValueScales {
  alignas(64) float scales[kKvChunk];   // of the staged values
  alignas(64) float factors[kKvChunk];  // for floats: their inverses
  // If they are quantized, a position's scale comes from the largest of its blocks' scales. These are each block's as a
  // fraction of that, in units of 1 / kStagedMax, and paired by entry.
  alignas(64) int32_t fractions[kMaxHeadBlocks][kKvChunk / 2];

  // `padded` is `seen` in whole pairs of panels. Positions beyond `seen` may hold anything, NaN too; their scale is
  // zero.
  void read(const KvLayout& layout, const KvChunk& chunk, Span seen, Span padded, PagePrefetcher& prefetcher);
};

// One strip of a chunk's values.
struct ValueStrip {
  const KvChunk& chunk;
  size_t values_at;  // within a page
  int strip;
  const ValueScales& scales;
  TwoVectors* staged;

  static PL_INLINE unsigned first_position(unsigned entry) { return entry / kLanes * kPair + entry % kLanes; }
};

struct ByteValues : ValueStrip {
  PL_INLINE auto group(int first) const {
    const unsigned entry = first;
    const uint8_t* from =
        chunk.pages[entry / kPageEntries] + values_at + (strip * kPageEntries + entry % kPageEntries) * kVectorBytes;
    const int32_t* fractions = scales.fractions[strip * kPair / kSubBlock] + first;
    // With a byte in the high half of a 16-bit number, multiply_rounded gives byte * fraction / 128.
    return [from, fractions, to = staged + first](int i) {
      const VS bytes = load<VS>(from + i * kVectorBytes);
      const VI fraction = splat_word(fractions + i);
      return to[i].set(multiply_rounded(VI(bytes << 8), fraction), multiply_rounded(VI(bytes & 0xff00), fraction));
    };
  }
};

template <class Float>
struct HalfValues : ValueStrip {
  PL_INLINE auto group(int first) const {
    const unsigned position = first_position(first);
    const uint8_t* from = chunk.pages[position / kPage] + values_at + (strip * kPage + position % kPage) * kVectorBytes;
    return [from, factors = scales.factors + position, to = staged + first](int i) {
      const auto rounded = [&](int at, int half) {
        return round_to_short(Float::load_floats(from + at * kVectorBytes + half * kVectorBytes / 2),
                              splat(factors[at]));
      };
      return to[i].set(pair_shorts(rounded(i, 0), rounded(i + kLanes, 0)),
                       pair_shorts(rounded(i, 1), rounded(i + kLanes, 1)));
    };
  }
};

// The types other than F16 and Q8_0 have no micro-kernels of their own, which take long to compile. These functions
// convert them first.

// Two panels of keys of floats, as HalfKeys does.
void stage_keys(const KvLayout& layout, const uint8_t* keys, float* scales, TwoVectors* staged,
                PagePrefetcher& prefetcher);
// Two panels of narrow keys, into two of Q8_0. Their scales stay as they are: byte_unit() goes into the query's.
void widen_keys(const KvLayout& layout, const uint8_t* keys, uint8_t* widened);
void stage_values(const KvLayout& layout, const ValueStrip& strip, Span entries);

}  // namespace pl::PL_ISA
