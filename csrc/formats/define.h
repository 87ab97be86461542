// The means to define a weight type: its place in a panel, and the table of its kernels.
#pragma once

#include <iterator>
#include <utility>

#include "formats/format.h"

namespace pl::PL_ISA {

// A panel holds, block after block, the file's own blocks of kLanes rows, transposed in 32-bit words: vector i is word
// i of each row. So a panel is as large as its rows were, and a type's code reads like its scalar definition.
// A block's one field of 1 or 2 bytes, if it has one, lies at OddAt in the file and after the words in the panel.
// Of three such bytes, the third forms a field of its own.
template <int Weights, int Bytes, int OddAt = 0, int HeadBytes = 0>
struct Layout {
  static constexpr int kWeights = Weights, kBytes = Bytes, kWords = Bytes / 4, kOdd = Bytes % 4;
  static constexpr int kOddAt = OddAt, kWordsAt = OddAt == 0 ? kOdd : 0;
  static constexpr int kSubBlockBytes = Bytes * kLanes * kSubBlock / Weights;  // of a panel
  static constexpr int kDirectTokens = kTile;
  static constexpr int kHeadBytes = HeadBytes, kUnitRows = 1;

  static PL_INLINE VU word(const uint8_t* superblock, size_t index, size_t block = 0) {
    return load<VU>(superblock + block * Bytes * kLanes + index * kVectorBytes);
  }
  static PL_INLINE const uint8_t* odd_field(const uint8_t* superblock, size_t block = 0) {
    return superblock + block * Bytes * kLanes + kWords * kVectorBytes;
  }
  static PL_INLINE VF head(const uint8_t* heads) { return HeadBytes == 2 ? load_halves(heads) : load<VF>(heads); }

  // One row's block, out of the block of a unit of rows. `spare` has room for it.
  static PL_INLINE const uint8_t* row_block(const uint8_t* unit_block, int, uint8_t*) { return unit_block; }
  // A type may move bits within a transposed block, so that they are cheaper to read.
  static PL_INLINE void rearrange(uint8_t*) {}
};

PL_INLINE VU nibbles(VU word, int high) { return word >> 4 * high & 0x0f0f0f0f; }
PL_INLINE VI bits(VU word, int first, int count) { return VI(word >> first & ((1 << count) - 1)); }
PL_INLINE VU move_bit(VU word, int from, int to) { return from < to ? word << (to - from) : word >> (from - to); }
PL_INLINE VI unsigned_byte(VU word, int index) { return bits(word, 8 * index, 8); }
PL_INLINE VI signed_byte(VU word, int index) { return VI(word << (24 - 8 * index)) >> 24; }
PL_INLINE VU add_to_bytes(VU word, int amount) {
  typedef uint8_t Bytes __attribute__((vector_size(kVectorBytes)));
  return VU(Bytes(word) + uint8_t(amount));
}

// The bytes that look_up gives for its indices.
template <int Size = 16>
struct ValueTable {
  uint8_t bytes[Size] = {};

  template <class Value>
  constexpr explicit ValueTable(Value value_of) {
    for (int i = 0; i < Size; i++) bytes[i] = uint8_t(value_of(i));
  }
};

template <class F>
void repack(const uint8_t* file_rows, int rows, int columns, uint8_t* panel) {
  constexpr size_t kPanelBlock = F::kBytes * kLanes;
  const size_t blocks = columns / F::kWeights, padded = round_up(columns, kSubBlock) / F::kWeights;
  const size_t whole = rows == kLanes ? blocks : 0, row_bytes = F::kHeadBytes + blocks * F::kBytes;
  memset(panel + whole * kPanelBlock, 0, (padded - whole) * kPanelBlock + F::kHeadBytes * kLanes);
  const auto unit_of = [&](size_t row) { return file_rows + (row - row % F::kUnitRows) * row_bytes; };
  for (int row = 0; F::kHeadBytes && row < rows; row++) {
    const uint8_t* const head = unit_of(row) + row % F::kUnitRows * F::kHeadBytes;
    memcpy(panel + padded * kPanelBlock + row * F::kHeadBytes, head, F::kHeadBytes);
  }
  for (size_t block = 0; block < blocks; block++, panel += kPanelBlock) {
    for (int row = 0; row < rows; row++) {
      uint8_t spare[F::kBytes];
      const uint8_t* const unit_block = unit_of(row) + F::kUnitRows * (F::kHeadBytes + block * F::kBytes);
      const uint8_t* const from = F::row_block(unit_block, unsigned(row) % F::kUnitRows, spare);
      PL_EACH(i, F::kWords) memcpy(panel + i * kVectorBytes + 4 * row, from + F::kWordsAt + 4 * i, 4);
      uint8_t* const odd = panel + F::kWords * kVectorBytes;
      if (F::kOdd & 2) memcpy(odd + 2 * row, from + F::kOddAt, 2);
      if (F::kOdd & 1) odd[(F::kOdd - 1) * kLanes + row] = from[F::kOddAt + F::kOdd - 1];
    }
    F::rearrange(panel);
  }
}

template <class Shape, class F, int P, int T>
void micro_kernel(const KernelArgs& arguments, const KernelLoop& loop) {
  KernelArgs a = arguments;
  PL_NO_UNROLL
  for (int left = loop.count; left > 0; left--) {
    Shape::template multiply<F, P, T>(a);
    PL_EACH(p, P) a.weights[p] += loop.weights;
    a.inputs += loop.inputs;
    a.totals += loop.totals;
    a.ahead += loop.ahead;
    a.first &= loop.totals != 0;  // totals that stay in place are added to
  }
}

template <class F>
__attribute__((noinline)) void unpack(const uint8_t* __restrict superblock, const uint8_t* heads, int subs,
                                      uint8_t* __restrict unpacked) {
  using Unpacked = typename F::Shape::Unpacked;
  static_assert(sizeof(Unpacked) <= kMaxUnpackedBytes);
  Unpacked& out = *reinterpret_cast<Unpacked*>(unpacked);
  F::Shape::template unpack<F>(superblock, subs, out);
  if constexpr (F::kHeadBytes > 0) out.all.multiply(F::head(heads));
}

template <class F>
void dequantize(const uint8_t* superblock, const uint8_t* heads, int subs, VF* columns) {
  if constexpr (F::Shape::kInput == kFloatInput) {
    for (int i = 0; i < subs * kSubBlock; i++) columns[i] = F::column(superblock, i);
  } else {
    typename F::Shape::Unpacked unpacked;
    unpack<F>(superblock, heads, subs, reinterpret_cast<uint8_t*>(&unpacked));
    F::Shape::dequantize(unpacked, subs, columns);
  }
}

template <class Shape, int... I>
constexpr UnpackedKernels unpacked_kernels(std::integer_sequence<int, I...>) {
  return {{{micro_kernel<Shape, typename Shape::Unpacked, 1, I + 1>...},
           {micro_kernel<Shape, typename Shape::Unpacked, 2, I + 1>...}}};
}

template <class Shape>
inline constexpr UnpackedKernels kUnpackedKernels = unpacked_kernels<Shape>(std::make_integer_sequence<int, kTile>());

// Blocks of 256 have many types and few kernels, which unpacked.cpp compiles once: for groups of 16 and of 32, and for
// quants up to each of these limits.
constexpr int kQuantLimits[] = {15, 31, 63, 127, kSigned};
extern const UnpackedKernels kBlock256Kernels[2][std::size(kQuantLimits)];

template <int Group, int Max>
constexpr const UnpackedKernels* kernels_for(const Block256<Group, Max>*) {
  int limit = 0;
  while (kQuantLimits[limit] < Max) limit++;
  return &kBlock256Kernels[Group == 32][limit];
}

template <int Max, int Offset, bool HasMin>
constexpr const UnpackedKernels* kernels_for(const Block32<Max, Offset, HasMin>*) {
  return &kUnpackedKernels<Block32<Max, Offset, HasMin>>;
}

template <class F, int T>
constexpr MicroKernel direct_kernel() {
  if constexpr (T <= F::kDirectTokens) return micro_kernel<typename F::Shape, F, 2, T>;
  return nullptr;
}

template <class F, class InFile, int... I>
constexpr Format define_format(int type, std::integer_sequence<int, I...>) {
  using Shape = typename F::Shape;
  Format format = {type,          F::kWeights,      F::kBytes,      F::kHeadBytes, InFile::kUnitRows,
                   Shape::kInput, F::kDirectTokens, repack<InFile>, dequantize<F>, {direct_kernel<F, I + 1>()...},
                   nullptr,       nullptr};
  if constexpr (Shape::kInput != kFloatInput) {
    format.unpack = unpack<F>;
    format.unpacked = kernels_for(static_cast<const Shape*>(nullptr));
  }
  return format;
}

// InFile is another arrangement of F's bits, which repacks to the same panels.
template <class F, class InFile = F>
constexpr Format define_format(int type) {
  return define_format<F, InFile>(type, std::make_integer_sequence<int, kTile>());
}

}  // namespace pl::PL_ISA
