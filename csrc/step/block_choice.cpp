#include "step/block_choice.h"

#include <numeric>

#include "kernels/choice.h"
#include "kernels/rows.h"

namespace pl::PL_ISA {
namespace {

// Float multiply-adds that a core does in the time in which it reads one byte from memory.
constexpr int kProductsPerRead = 4;

// What a query's use of a key costs, in the time of reading a byte, but at least the reading of that key.
int64_t cost_of_key(int size, int queries) {
  return max<int64_t>(size * sizeof(uint16_t), size * queries / kProductsPerRead);
}

float largest_of(const float* scores, int count) {
  VF top = load<VF>(scores);
  for (int i = kLanes; i < count; i += kLanes) top = max(top, load<VF>(scores + i));
  return reduce_max(top);
}

}  // namespace

BlockChoice::BlockChoice(Step& step, const OrdinaryAttention& kind, int layer_index, uint32_t stamp)
    : step_(step),
      layer_(step.model.layers[layer_index].attention),
      indexer_(layer_.indexer),
      shared_(kind.shared()),
      mine_(kind.own(step.worker.id)),
      kv_(step.cache.part(layer_index, PL_FULL_POOL)),
      slice_at_(kind.layout_of(layer_).bytes()),
      slice_size_(kind.index_slice_size(layer_)),
      stamp_(stamp) {}

uint8_t* BlockChoice::slice(const Segment& segment, int position, int kv_head) const {
  return step_.cache.head(kv_, segment.pages[PL_FULL_POOL][position / kPage], kv_head) + slice_at_;
}

void BlockChoice::normalize_and_rotate(int row, const float* head, const float* norm, float* out) const {
  rms_norm(head, norm, indexer_.head_size, step_.model.epsilon, out);
  step_.rotate(layer_.rope, row, out);
}

void BlockChoice::store_key(int row, int kv_head) const {
  if (!step_.do_row_work(indexer_.head_size)) return;
  alignas(64) float key[PL_MAX_HEAD_SIZE] = {};
  uint8_t halves[PL_MAX_HEAD_SIZE * sizeof(uint16_t)];
  normalize_and_rotate(row, shared_.index_k[row], indexer_.k_norm, key);
  encode_row(kv::F16::kCodec, key, round_up(indexer_.head_size, kSubBlock), halves);
  const int position = step_.position_of(row);
  write_index_slice(slice(step_.segment_of(row), position, kv_head), slice_size_, position % kPage,
                    halves + kv_head * slice_size_ * sizeof(uint16_t));
}

// ---- Rating ----

template <class Visit>
void BlockChoice::each_tile(Visit visit) const {
  const int tile_tokens = kRatedQueries / layer_.kv_heads;
  for (const Segment* segment = step_.shared.segments; segment < step_.shared.segments + step_.live_segments;
       segment++) {
    const int see_all = max(0, indexer_.blocks * indexer_.block_size - segment->position);  // of its tokens
    for (int token = see_all; token < segment->count; token += tile_tokens) {
      const int end = min(segment->count, token + tile_tokens);
      const int blocks = rated_blocks(segment->position + end - 1);
      visit(Tile{segment, Span{token, end}.shifted(segment->row), blocks * indexer_.block_size});
    }
  }
}

bool BlockChoice::needed() const {
  bool any = false;
  if (indexer_.blocks) each_tile([&](const Tile&) { any = true; });
  return any;
}

// The work lies on a line by tile and then by position, in pieces that are whole blocks and whole pages.
void BlockChoice::rate() {
  const int piece = max(indexer_.block_size, kPage);
  const auto piece_cost = [&](const Tile& tile) {
    return cost_of_key(indexer_.head_size, tile.rows.size() * layer_.kv_heads);
  };
  int64_t total = 0;
  each_tile([&](const Tile& tile) { total += ceil_div(tile.end, piece) * piece_cost(tile); });

  const Worker& worker = step_.worker;
  const Stretch mine = {total * worker.rank / worker.team_size, total * (worker.rank + 1) / worker.team_size};
  int64_t origin = 0;
  each_tile([&](const Tile& tile) {
    const Span pieces = mine.items(origin, piece_cost(tile), ceil_div(tile.end, piece));
    origin += ceil_div(tile.end, piece) * piece_cost(tile);
    if (!pieces.empty()) rate_positions(tile, {pieces.begin * piece, min(tile.end, pieces.end * piece)});
  });
  step_.end_phase(PL_PHASE_INDEX);
}

void BlockChoice::rate_positions(const Tile& tile, Span positions) const {
  const int size = indexer_.head_size;
  const int heads = layer_.kv_heads;
  const int queries = tile.rows.size() * heads;
  const int64_t keys = positions.size();
  step_.count(PL_PHASE_INDEX, keys * size * sizeof(uint16_t), 2 * keys * size * queries,
              keys * cost_of_key(size, queries));
  if (step_.worker.rehearsal) return;

  for (int i = 0; i < queries; i++) {
    const int row = tile.rows.begin + i / heads;
    normalize_and_rotate(row, shared_.index_q[row] + i % heads * size, indexer_.q_norm, mine_.index_queries + i * size);
  }
  if (step_.replicated && positions.end > tile.segment->first_new_position) {
    for (int kv_head = 0; kv_head < heads; kv_head++) shared_.kv_stored[kv_head].wait_for(stamp_, step_.worker.waiter);
  }

  const auto page_at = [&](int position) {
    IndexPage page;
    page.slice_count = heads;
    page.slice_size = slice_size_;
    for (int kv_head = 0; kv_head < heads; kv_head++) page.slices[kv_head] = slice(*tile.segment, position, kv_head);
    return page;
  };
  for (int first = positions.begin; first < positions.end; first += kPage) {
    const int end = min(positions.end, first + kPage);
    const bool last = end == positions.end;
    const IndexPage next = page_at(last ? first : end);
    rate_page(tile, {first, end}, page_at(first), last ? nullptr : &next);
  }
}

// `positions` start with the page. A block's pages come in order.
void BlockChoice::rate_page(const Tile& tile, Span positions, const IndexPage& page, const IndexPage* next) const {
  const int queries = tile.rows.size() * layer_.kv_heads;
  const int block_size = indexer_.block_size;
  for (int first = 0; first < queries; first += kIndexTile) {
    // The last tile may run past the queries, into old ones whose scores are not used.
    alignas(64) float scores[kIndexTile][kPage];
    score_index_page(page, first == 0 ? next : nullptr, mine_.index_queries + first * indexer_.head_size, scores);
    for (int i = 0; i < min(kIndexTile, queries - first); i++) {
      float* const ratings = shared_.ratings[size_t(tile.rows.begin) * layer_.kv_heads + first + i];
      for (int at = positions.begin; at < positions.end; at += block_size) {
        const float best = largest_of(scores[i] + at % kPage, min(block_size, kPage));
        float& rating = ratings[at / block_size];
        rating = at % block_size == 0 ? best : max(rating, best);
      }
    }
  }
}

// ---- Choosing ----

void BlockChoice::choose(int row, int kv_head, int32_t* blocks) const {
  const int wanted = indexer_.blocks - indexer_.newest;
  const int rated = rated_blocks(step_.position_of(row));
  if (rated > wanted) step_.count(PL_PHASE_ATTENTION, 0, 0, rated * sizeof(float));
  if (step_.worker.rehearsal) return;
  if (rated <= wanted) return std::iota(blocks, blocks + indexer_.blocks, 0);
  Candidates candidates(wanted, mine_.candidates);
  candidates.offer(shared_.ratings[size_t(row) * layer_.kv_heads + kv_head], {0, rated});
  std::copy_n(candidates.best().places, wanted, blocks);
  std::iota(blocks + wanted, blocks + indexer_.blocks, rated);
}

}  // namespace pl::PL_ISA
