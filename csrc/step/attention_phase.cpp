#include "step/attention_phase.h"

#include "kernels/rows.h"
#include "runtime/guard.h"

namespace pl::PL_ISA {
namespace {

// One query row's use of one key takes about as long as reading this many bytes, for every 32 of its size and its
// value's.
constexpr int kBytesPerRowKey = 3;

// A window up to this long gets KV chunks of half the size. Whole ones would give most of a large team nothing to do.
constexpr int kShortWindow = 1024;

AttentionSizes sizes_of(const pl_attention& layer) {
  AttentionSizes sizes;
  sizes.kv_heads = layer.kv_heads;
  sizes.heads_per_kv = layer.heads / layer.kv_heads;
  sizes.window = layer.window;
  sizes.kv_chunk = layer.window > 0 && layer.window <= kShortWindow ? kKvChunk / 2 : kKvChunk;
  if (layer.indexer.blocks) {
    sizes.kv_chunk = layer.indexer.block_size;
    sizes.limits.most_positions = layer.indexer.blocks * layer.indexer.block_size;
  }
  return sizes;
}

// Copies one of a row's heads, and pads it with zeros to whole blocks.
void load_head(const float* heads, int index, int size, float* to) {
  const float* const from = heads + index * size;
  for (int i = 0; i < round_up(size, kSubBlock); i += kLanes) store(to + i, i < size ? load<VF>(from + i) : VF{});
}

}  // namespace

AttentionPhase::AttentionPhase(Step& step, const OrdinaryAttention& kind, int layer_index, uint32_t stamp)
    : step_(step),
      layer_(step.model.layers[layer_index].attention),
      shared_(kind.shared()),
      mine_(kind.own(step.worker.id)),
      query_squares_(step.replicated ? kind.own(step.worker.group_leader).query_squares : shared_.query_squares),
      kv_(step.cache.part(layer_index, kind.pool_of(layer_))),
      layout_(kind.layout_of(layer_)),
      stamp_(stamp),
      sizes_(sizes_of(layer_)),
      plan_(sizes_, step.node_place(), step.shared.segments, step.live_segments, shared_.max_partials,
            mine_.segment_plans),
      tree_(step, sizes_, plan_, layout_.values, layout_.value_size(), shared_.partials, mine_.states),
      choice_(step, kind, layer_index, stamp) {
  PL_CHECK(plan_.partials() <= shared_.max_partials);
}

uint8_t* AttentionPhase::page(const Segment& segment, int index, int kv_head) const {
  return step_.cache.head(kv_, segment.pages[kv_.pool][index], kv_head);
}

// A norm that spans heads needs all of a token's queries, which are too many for each worker to read. So their squares
// are summed as row work, a superblock at a time.
void AttentionPhase::sum_query_squares() const {
  step_.each_row_piece(step_.live_rows, layer_.q->rows, [&](int row, Span columns) {
    if (!step_.do_row_work(columns.size())) return;
    for (int at = columns.begin; at < columns.end; at += kSuperblock) {
      query_squares_[row][at / kSuperblock] = sum_of_squares(shared_.q[row] + at, min(kSuperblock, columns.end - at));
    }
  });
}

float AttentionPhase::query_norm_factor(int row) const {
  float squares = 0;
  for (int i = 0; i < ceil_div(layer_.q->rows, kSuperblock); i++) squares += query_squares_[row][i];
  return inverse_rms(squares, layer_.q->rows, step_.model.epsilon);
}

// `head` is a copy of head `index` of the queries or of the keys. `factor_of_all` is for a norm that spans heads.
void AttentionPhase::normalize_and_rotate(int row, int index, const float* norm, float factor_of_all,
                                          float* head) const {
  const int size = layer_.head_size;
  if (layer_.norms_span_heads) {
    scale_and_weigh(head, factor_of_all, norm + index * size, size, head);
  } else if (norm) {
    rms_norm(head, norm, size, step_.model.epsilon, head);
  }
  if (layer_.rope < 0) return;
  apply_rope(step_.model.ropes[layer_.rope], step_.rows.rope[row] + layer_.rope * PL_MAX_HEAD_SIZE, head);
}

// ---- Storing ----

void AttentionPhase::store_token(int row, int kv_head) const {
  if (layer_.indexer.blocks) choice_.store_key(row, kv_head);
  const int spanned = layer_.norms_span_heads ? layer_.k->rows : 0;
  if (!step_.do_row_work(layout_.key_size() + layout_.value_size() + spanned)) return;
  const float factor = spanned ? inverse_rms(shared_.k[row], spanned, step_.model.epsilon) : 1;
  alignas(64) float key[PL_MAX_HEAD_SIZE];
  alignas(64) float value[PL_MAX_HEAD_SIZE];
  load_head(shared_.k[row], kv_head, layer_.head_size, key);
  load_head(shared_.v[row], kv_head, layer_.value_size, value);
  normalize_and_rotate(row, kv_head, layer_.k_norm, factor, key);
  const Segment& segment = step_.segment_of(row);
  const int position = segment.position + row - segment.row;
  store_position(layout_, page(segment, position / kPage, kv_head), position % kPage, key, value);
}

// The work goes by head first: neighbouring positions of a head share cache lines, and a node's heads are neighbours.
void AttentionPhase::store_new_kv() {
  Worker& worker = step_.worker;
  const int rows = step_.shape.rows;
  if (layer_.norms_span_heads) sum_query_squares();
  if (!step_.replicated) {
    const Span mine = step_.my_part(layer_.kv_heads * rows);
    for (int i = mine.begin; i < mine.end; i++) store_token(i % rows, i / rows);
    step_.end_row_work();
    return;
  }
  if (layer_.norms_span_heads) worker.wait_for_group();
  // A short step saves that barrier. One worker stores a head's few tokens and says so at the head's gate, and only
  // those who read the newest KV chunk wait there. Everybody stores before attending, so the wait is short.
  const Span mine = even_part(layer_.kv_heads, worker.rank, worker.team_size);
  for (int kv_head = mine.begin; kv_head < mine.end; kv_head++) {
    for (int row = 0; row < rows; row++) store_token(row, kv_head);
    shared_.kv_stored[kv_head].set(stamp_);
  }
  step_.end_phase(PL_PHASE_ROWS);
}

// ---- Attending ----

void AttentionPhase::attend() {
  if (choice_.needed()) {
    choice_.rate();
    step_.wait_for_team();
  }
  tree_.each_item([&](const AttentionItem& item) {
    // Passes of about equal size, in whole tiles of the kernel.
    const int passes = ceil_div(item.rows.size(), kQueryRows);
    const int pass_rows = round_up(ceil_div(item.rows.size(), passes), kBatchRows);
    AttentionItem pass = item;
    for (int row = item.rows.begin; row < item.rows.end; row += pass_rows) {
      pass.rows = {row, min(row + pass_rows, item.rows.end)};
      attend_item(pass);
    }
  });
}

void AttentionPhase::attend_item(const AttentionItem& item) {
  PL_CHECK(item.rows.size() <= kQueryRows);
  prepare_queries(item);
  count_item(item);
  if (step_.worker.rehearsal) return;

  const auto attend_to = [&](int chunk, int next, States into) {
    layer_.indexer.blocks ? attend_blocks(item, chunk, next, into) : attend_chunk(item, chunk, next, into);
  };
  tree_.attend(item, seen_by(item), attend_to, [&](const auto&... result) { write_result(result...); });
}

void AttentionPhase::prepare_queries(const AttentionItem& item) {
  if (prepared_.plan == item.plan && prepared_.kv_head == item.kv_head && prepared_.rows == item.rows) return;
  prepared_ = {item.plan, item.kv_head, item.rows};
  const Segment& segment = *item.plan->segment;
  alignas(64) float query[PL_MAX_HEAD_SIZE];
  float factor = 1;
  int tokens = 0;
  for (int i = 0; i < item.rows.size(); i++) {
    const int token = (item.rows.begin + i) / sizes_.heads_per_kv;
    const int head = item.kv_head * sizes_.heads_per_kv + (item.rows.begin + i) % sizes_.heads_per_kv;
    mine_.visible[i] = sizes_.visible(segment.position + token);
    const int row = segment.row + token;
    const bool next_token = i == 0 || head % sizes_.heads_per_kv == 0;
    if (layer_.indexer.blocks && next_token) choice_.choose(row, item.kv_head, blocks_of(tokens++));
    if (step_.worker.rehearsal) continue;
    if (layer_.norms_span_heads && next_token) factor = query_norm_factor(row);
    load_head(shared_.q[row], layer_.gates_in_q ? 2 * head : head, layer_.head_size, query);
    normalize_and_rotate(row, head, layer_.q_norm, factor, query);
    quantize_query(layout_, query, layer_.score_scale * kLog2E, mine_.queries[i]);
  }
  step_.count(PL_PHASE_ATTENTION, 0, 0, item.rows.size() * layout_.key_size() * sizeof(float));
}

void AttentionPhase::count_item(const AttentionItem& item) const {
  const Span piece = plan_.positions(*item.plan, item.piece);
  const Span* visible = mine_.visible;
  const auto keys_in = [&](Span view) { return int64_t(max(0, view.within(piece).size())); };
  int64_t row_keys = 0;
  for (int i = 0; i < item.rows.size(); i++) row_keys += keys_in(visible[i]);
  // Tokens that choose their blocks are taken to share none.
  const bool chooses = seen_by(item).end == sizes_.limits.most_positions;
  const int reads = chooses ? ceil_div(item.rows.size(), sizes_.heads_per_kv) : 1;
  const int64_t bytes = reads * keys_in(seen_by(item)) * layout_.row_bytes();
  const int64_t products = row_keys * (layout_.key_size() + layout_.value_size());
  step_.count(PL_PHASE_ATTENTION, bytes, 2 * products, max(bytes, products * kBytesPerRowKey / 32));
}

void AttentionPhase::attend_chunk(const AttentionItem& item, int index, int next_index, States states) const {
  const auto seen_of = [&](int chunk) {
    return seen_by(item).within({chunk * sizes_.kv_chunk, (chunk + 1) * sizes_.kv_chunk});
  };
  attend_positions(item, seen_of(index), seen_of(next_index), {mine_.queries, mine_.visible, states, item.rows.size()});
}

// With an indexer, the plan's chunk number `rank` is each token's own block of that rank. Neighbouring tokens that have
// the same block there read it together.
void AttentionPhase::attend_blocks(const AttentionItem& item, int rank, int next_rank, States states) const {
  const int rows = item.rows.size();
  const int first_token = item.rows.begin / sizes_.heads_per_kv;
  const auto seen_by_row = [&](int row, int block_rank) {
    if (block_rank >= layer_.indexer.blocks) return Span{};
    const int token = (item.rows.begin + row) / sizes_.heads_per_kv;
    const int first = blocks_of(token - first_token)[block_rank] * sizes_.kv_chunk;
    return Span{first, min(first + sizes_.kv_chunk, item.plan->segment->position + token + 1)};
  };
  Span visible[kQueryRows];
  for (int row = 0; row < rows; row++) visible[row] = seen_by_row(row, rank);

  for (int row = 0, end = 0; row < rows; row = end) {
    while (end < rows && visible[end].begin == visible[row].begin) end++;
    const Span next = end < rows ? visible[end] : seen_by_row(0, next_rank);
    attend_positions(item, visible[end - 1], next, {mine_.queries + row, visible + row, states.from(row), end - row});
  }
}

// `positions` are those of one chunk that any of the rows sees. `next` will probably be read after them.
void AttentionPhase::attend_positions(const AttentionItem& item, Span positions, Span next,
                                      const QueryRows& rows) const {
  if (positions.empty()) return;
  const Segment& segment = *item.plan->segment;
  // A page table has valid entries only for the positions that are seen.
  const auto find_pages = [&](Span seen, const uint8_t** pages) {
    for (int i = 0; i < kChunkPages; i++) {
      const int index = seen.begin / kPage + i;
      pages[i] = !seen.empty() && index * kPage < seen.end ? page(segment, index, item.kv_head) : nullptr;
    }
  };
  KvChunk chunk;
  chunk.positions = {positions.begin / kPage * kPage, round_up(positions.end, kPage)};
  find_pages(positions, chunk.pages);
  find_pages(next, chunk.next_pages);

  if (step_.replicated && positions.end > segment.first_new_position) {
    shared_.kv_stored[item.kv_head].wait_for(stamp_, step_.worker.waiter);
  }
  pl::PL_ISA::attend(layout_, chunk, rows, mine_.staged_kv);
}

// ---- Folding ----

void AttentionPhase::fold() {
  tree_.fold([&](const auto&... result) { write_result(result...); });
}

// The sink joins here, after all folding, and so at the same place on any schedule. The result may replace the query.
// Whoever read that query has done so: an unsplit row has one owner, and a split one is written only after a barrier.
void AttentionPhase::write_result(const SegmentPlan& plan, int kv_head, int row, const OnlineSoftmax& state,
                                  Span dimensions) const {
  const int step_row = plan.segment->row + row / sizes_.heads_per_kv;
  const int head = kv_head * sizes_.heads_per_kv + row % sizes_.heads_per_kv;
  const bool gate_per_head = layer_.gate && layer_.gate->rows == layer_.heads;
  const bool gate_per_value = layer_.gates_in_q || (layer_.gate && !gate_per_head);
  const float* const gate = layer_.gates_in_q
                                ? shared_.q[step_row] + (2 * head + 1) * layer_.head_size
                                : shared_.gate[step_row] + head * (gate_per_value ? layer_.value_size : 1);
  const float total = layer_.sinks ? state.total_with_sink(layer_.sinks[head]) : state.total;
  const VF factor = (gate_per_head ? sigmoid(splat(*gate)) : splat(1)) / total;
  for (int i = dimensions.begin; i < min(dimensions.end, layer_.value_size); i += kLanes) {
    const int at = head * layer_.value_size + i;
    const VF value = load<VF>(state.values() + i) * factor;
    store(shared_.results[step_row] + at, gate_per_value ? value * sigmoid(load<VF>(gate + i)) : value);
  }
}

}  // namespace pl::PL_ISA
