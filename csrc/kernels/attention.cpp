#include "kernels/attention.h"

#include <utility>

#include "kernels/attention_microkernel.h"
#include "kernels/fold.h"

namespace pl::PL_ISA {
namespace {

// The kernels take two panels of positions at once.
Span whole_pairs(Span span) { return {span.begin / kPair * kPair, round_up(span.end, kPair)}; }

// Up to 16 rows make one batch, so that decode reads a chunk once for any usual number of heads to a KV head.
constexpr int kMaxBatchRows = 16;

// Converting takes registers, which AVX2 has few of.
constexpr int kConvertingTile = kLanes == 16 ? kShortTile : 4;

constexpr int kWeightStride = kKvChunk + 32;  // padded like the scores

// Rows on their way through a chunk. Positions count from the chunk's first.
struct Batch {
  alignas(64) float scores[kMaxBatchRows][kScoreStride];
  alignas(64) int16_t weights[kMaxBatchRows][kWeightStride];  // by entry (kv_page.h)
  float weight_scales[kMaxBatchRows];
  uint32_t cross_terms[kMaxBatchRows];  // of the weights (winograd.h)
  FoldFactors factors[kMaxBatchRows];
  const Query* queries;
  States states;
  int rows;
  Span positions;  // that any of the rows sees, in whole pairs of panels
};

Span entries_of(Span positions) { return {positions.begin / 2, positions.end / 2}; }

// Adds one strip of weighted values to R rows' states.
template <int R, class Source>
void sum_values(const Source& values, const Batch& batch, int first_row, int dimension, PagePrefetcher& prefetcher) {
  VI sum[R][2] = {};
  const auto row_weights = [weights = batch.weights[first_row]](int r) { return weights + r * kWeightStride; };
  const auto row_term = [&](int r) { return batch.cross_terms[first_row + r]; };
  multiply_tile(values, entries_of(batch.positions), row_weights, row_term, sum, prefetcher);
  const States states = batch.states.from(first_row);
  PL_EACH(r, R) {
    // The chunk's own result is rounded before it is folded, just as when it passes through a partial state.
    const float scale = batch.weight_scales[first_row + r];
    const FoldFactors factors = batch.factors[first_row + r];
    PL_EACH(p, 2) fold_values(states[r].values() + dimension + p * kLanes, to_float(sum[r][p]) * scale, factors);
  }
}

// Calls kernel(height as a compile-time constant), for a height of up to Most.
template <int Most, class Kernel>
PL_INLINE void with_height(int height, Kernel kernel) {
  if (height == Most) return kernel(std::integral_constant<int, Most>());
  if constexpr (Most > 1) with_height<Most - 1>(height, kernel);
}

// Calls kernel(height, first row) for tiles of up to Most rows. The last two share their rows evenly.
template <int Most, class Kernel>
PL_INLINE void each_tile(Span rows, Kernel kernel) {
  while (!rows.empty()) {
    const int height = rows.size() <= Most ? rows.size() : min(Most, (rows.size() + 1) / 2);
    with_height<Most>(height, [&](auto constant) { kernel(constant, rows.begin); });
    rows.begin += height;
  }
}

// Turns each row's scores into 16-bit weights, and folds their total into its state. Each pass covers all rows, since
// one row's passes wait for each other's horizontal sums.
void weigh(Batch& batch, const Span* visible, int first_position, const float* value_scales,
           PagePrefetcher& prefetcher) {
  const Span span = batch.positions;
  float tops[kMaxBatchRows];
  for (int row = 0; row < batch.rows; row++) {
    float* const scores = batch.scores[row];
    const Span seen = visible[row].shifted(-first_position);
    for (int at = span.begin; at < min(span.end, seen.begin); at++) scores[at] = -kInfinity;
    for (int at = max(span.begin, seen.end); at < span.end; at++) scores[at] = -kInfinity;
    VF top[2] = {splat(-kInfinity), splat(-kInfinity)};
    for (int at = span.begin; at < span.end; at += kPair) {
      PL_EACH(p, 2) top[p] = max(top[p], load<VF>(scores + at + p * kLanes));
    }
    tops[row] = reduce_max(max(top[0], top[1]));
  }

  ShortScale scales[kMaxBatchRows];
  float totals[kMaxBatchRows];
  for (int row = 0; row < batch.rows; row++) {
    prefetcher.fetch();
    float* const scores = batch.scores[row];
    const VF top = splat(tops[row]);
    VF total = {}, weight_sum = {}, largest_weight = {};
    for (int at = span.begin; at < span.end; at += kPair) {
      VF probability[2], weight[2];
      PL_EACH(p, 2) {
        probability[p] = exp2_for_shorts(load<VF>(scores + at + p * kLanes) - top);
        weight[p] = probability[p] * load<VF>(value_scales + at + p * kLanes);
        store(scores + at + p * kLanes, weight[p]);
      }
      total += probability[0] + probability[1];
      weight_sum += weight[0] + weight[1];
      largest_weight = max(largest_weight, max(weight[0], weight[1]));
    }
    totals[row] = reduce_add(total);
    scales[row] = ShortScale(reduce_max(largest_weight), reduce_add(weight_sum));
  }

  for (int row = 0; row < batch.rows; row++) {
    const float* const scores = batch.scores[row];
    const VF factor = splat(scales[row].factor);
    for (int at = span.begin; at < span.end; at += kPair) {
      store(batch.weights[row] + at, pair_shorts(round_to_short(load<VF>(scores + at), factor),
                                                 round_to_short(load<VF>(scores + at + kLanes), factor)));
    }
    batch.factors[row] = fold_totals(batch.states[row], tops[row], totals[row]);
    batch.weight_scales[row] = scales[row].inverse;
  }
}

// One KV chunk, while batches of rows pass through it.
//
// With several batches, the first stages all keys and values, and the others find them ready. With one, as in decode,
// its first tile of rows converts F16 or Q8_0 as it multiplies, which hides the wait for memory. Each part then passes
// through the same small place, for the batch's other tiles, and so stays in the L1 cache.
class ChunkReader {
 public:
  // `seen` are the positions that any row sees. Later ones may never have been written.
  ChunkReader(const KvLayout& layout, const KvChunk& chunk, Span seen, int rows, uint8_t* staged)
      : layout_(layout),
        chunk_(chunk),
        seen_(seen),
        padded_(whole_pairs(seen)),
        one_batch_(rows <= kMaxBatchRows),
        staged_keys_(reinterpret_cast<TwoVectors*>(staged)),
        staged_values_(one_batch_ ? staged_keys_ : staged_keys_ + kKvChunk / kPair * layout.key_size() / 2),
        prefetcher_(chunk.next_pages, layout.bytes(), prefetch_calls(rows)) {}

  void attend(Batch& batch, const Span* visible) {
    layout_.keys.quantized() ? score_quantized_keys(batch) : score_half_keys(batch);
    if (first_batch_) value_scales_.read(layout_, chunk_, seen_, padded_, prefetcher_);
    weigh(batch, visible, chunk_.positions.begin, value_scales_.scales, prefetcher_);
    sum_all_values(batch);
    first_batch_ = false;
  }

 private:
  // About how often the kernels will call the prefetcher.
  int prefetch_calls(int rows) const {
    const int short_calls = kSubBlock / 2 / kIndicesPerFetch * ceil_div(rows, kShortTile);
    const int per_key_block = layout_.keys.quantized() ? ceil_div(rows, kScoreTile) : short_calls + 2;
    const int per_value_block = layout_.values.quantized() ? short_calls : short_calls + 2;
    const int per_pair = per_key_block * layout_.key_blocks + per_value_block * layout_.value_blocks;
    return padded_.size() / kPair * per_pair + rows;
  }

  const uint8_t* keys_at(int position) const {
    return chunk_.pages[position / kPage] + position % kPage * key_row_bytes_;
  }

  // Calls kernel(source, height, first row) for the first tile of a batch, and gives that tile's rows.
  template <class PageSource, class Kernel>
  static PL_INLINE int convert_and_multiply(const PageSource& source, int rows, Kernel kernel) {
    const int done = min(rows, kConvertingTile);
    with_height<kConvertingTile>(done, [&](auto height) { kernel(source, height, 0); });
    return done;
  }

  // The same for the tiles of some rows, from what is staged. `cross_terms` cover all the `indices`, so only a batch
  // that is `whole`, and multiplies all of those, can use them.
  template <class Kernel>
  PL_INLINE void multiply_staged(const TwoVectors* staged, TwoVectors& cross_terms, Span indices, bool whole, Span rows,
                                 Kernel kernel) {
    if (!one_batch_) {
      if constexpr (kUseWinograd) {
        if (first_batch_) cross_terms = staged_cross_terms(staged, indices);
        const WinogradSource source = {staged, cross_terms};
        if (whole) return each_tile<kWinogradTile>(rows, [&](auto height, int row) { kernel(source, height, row); });
      }
    }
    each_tile<kShortTile>(rows, [&](auto height, int row) { kernel(Staged{staged}, height, row); });
  }

  void score_quantized_keys(Batch& batch) {
    const bool narrow = layout_.keys.narrow();
    const size_t widened_bytes = layout_.key_blocks * kQ8BlockBytes;
    const Span positions = narrow && first_batch_ ? padded_ : batch.positions;
    for (int at = positions.begin; at < positions.end; at += kPair) {
      uint8_t* const widened = reinterpret_cast<uint8_t*>(staged_keys_) + (one_batch_ ? 0 : at * widened_bytes);
      if (narrow && first_batch_) widen_keys(layout_, keys_at(at), widened);
      const uint8_t* const keys = narrow ? widened : keys_at(at);
      each_tile<kScoreTile>({0, batch.rows}, [&](auto height, int row) {
        score_quantized<height()>(keys, layout_.key_blocks, batch.queries + row, batch.scores[row] + at, prefetcher_);
      });
    }
  }

  void score_half_keys(Batch& batch) {
    const int size = layout_.key_size();
    const Span positions = first_batch_ ? padded_ : batch.positions;
    for (int at = positions.begin; at < positions.end; at += kPair) {
      TwoVectors* const staged = staged_keys_ + (one_batch_ ? 0 : at / kPair * size / 2);
      const auto kernel = [&](const auto& keys, auto height, int row) {
        score_shorts<height()>(keys, key_scales_ + at, size, batch.queries + row, batch.scores[row] + at, prefetcher_);
      };
      int done = 0;
      if (one_batch_ && layout_.keys.type == kv::F16::kCodec.type) {
        const HalfKeys<kv::F16> keys(keys_at(at), size, key_scales_ + at, staged, prefetcher_);
        done = convert_and_multiply(keys, batch.rows, kernel);
      } else if (first_batch_) {
        stage_keys(layout_, keys_at(at), key_scales_ + at, staged, prefetcher_);
      }
      multiply_staged(staged, key_terms_[at / kPair], {0, size / 2}, true, {done, batch.rows}, kernel);
    }
  }

  void sum_all_values(Batch& batch) {
    // An unseen value may hold anything. Its weight of zero hides that in the plain product, but not in Winograd's.
    const bool whole = batch.positions == seen_;
    for (int row = 0; kUseWinograd && !one_batch_ && whole && row < batch.rows; row++) {
      batch.cross_terms[row] = row_cross_term(batch.weights[row], entries_of(seen_));
    }
    const size_t values_at = key_row_bytes_ * kPage;
    for (int strip = 0; strip < layout_.strips(); strip++) {
      TwoVectors* const staged = staged_values_ + (one_batch_ ? 0 : strip * kKvChunk / 2);
      const auto kernel = [&](const auto& values, auto height, int row) {
        sum_values<height()>(values, batch, row, strip * kPair, prefetcher_);
      };
      const ValueStrip values = {chunk_, values_at, strip, value_scales_, staged};
      int done = 0;
      if (one_batch_ && layout_.values.type == kv::F16::kCodec.type) {
        done = convert_and_multiply(HalfValues<kv::F16>{values}, batch.rows, kernel);
      } else if (one_batch_ && layout_.values.type == kv::Q8_0::kCodec.type) {
        done = convert_and_multiply(ByteValues{values}, batch.rows, kernel);
      } else if (first_batch_) {
        stage_values(layout_, values, entries_of(padded_));
      }
      multiply_staged(staged, value_terms_[strip], entries_of(padded_), whole, {done, batch.rows}, kernel);
    }
  }

  const KvLayout& layout_;
  const KvChunk& chunk_;
  const size_t key_row_bytes_ = layout_.key_row_bytes();
  const Span seen_, padded_;
  const bool one_batch_;
  TwoVectors* const staged_keys_;    // [pair of panels][two dimensions]
  TwoVectors* const staged_values_;  // [strip][entry]
  PagePrefetcher prefetcher_;
  bool first_batch_ = true;
  alignas(64) float key_scales_[kKvChunk];  // of staged keys
  ValueScales value_scales_;
  TwoVectors key_terms_[kKvChunk / kPair];            // cross terms, by pair of panels
  TwoVectors value_terms_[PL_MAX_HEAD_SIZE / kPair];  // and by strip
};

}  // namespace

void States::clear(int rows, Span dimensions) const {
  for (int row = 0; row < rows; row++) {
    OnlineSoftmax& state = (*this)[row];
    state.top = -kInfinity;
    state.total = 0;
    memset(state.values() + dimensions.begin, 0, dimensions.size() * sizeof(float));
  }
}

void OnlineSoftmax::fold(const OnlineSoftmax& later, Span dimensions) {
  if (later.total == 0) return;
  const FoldFactors factors = fold_totals(*this, later.top, later.total);
  for (int i = dimensions.begin; i < dimensions.end; i += kLanes) {
    fold_values(values() + i, load<VF>(later.values() + i), factors);
  }
}

void attend(const KvLayout& layout, const KvChunk& chunk, const QueryRows& rows, uint8_t* staged_kv) {
  const auto seen_by = [&](int first_row, int last_row) {
    const Span view = {rows.visible[first_row].begin, rows.visible[last_row].end};
    return view.within(chunk.positions).shifted(-chunk.positions.begin);
  };
  // Only rows at either end can miss the chunk altogether.
  int row = 0;
  int end = rows.count;
  while (row < end && seen_by(row, row).empty()) row++;
  while (row < end && seen_by(end - 1, end - 1).empty()) end--;
  if (row == end) return;

  ChunkReader reader(layout, chunk, seen_by(row, end - 1), end - row, staged_kv);
  Batch batch;
  for (; row < end; row += batch.rows) {
    batch.rows = end - row <= kMaxBatchRows ? end - row : kBatchRows;
    batch.queries = rows.queries + row;
    batch.states = rows.states.from(row);
    batch.positions = whole_pairs(seen_by(row, row + batch.rows - 1));
    reader.attend(batch, rows.visible + row);
  }
}

}  // namespace pl::PL_ISA
