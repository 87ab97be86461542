#include "step/latent_phase.h"

#include "step/fold_tree.h"

namespace pl::PL_ISA {
namespace {

// The most query rows that read a chunk in one pass. They and their states take 400 KB of the L2 cache.
constexpr int kPassRows = 128;

AttentionSizes plan_sizes(const LatentSizes& layer, int panel_rows) {
  AttentionSizes sizes;
  sizes.kv_heads = 1;
  sizes.heads_per_kv = layer.heads;
  sizes.window = 0;
  sizes.kv_chunk = kRowChunk;
  sizes.row_granule = panel_rows;
  sizes.limits = layer.keys;
  return sizes;
}

}  // namespace

// One worker's part in one layer.
class LatentPhase::Run {
 public:
  Run(const LatentPhase& phase, Step& step, const LatentSizes& layer, const LatentSource& source)
      : step_(step),
        source_(source),
        mine_(phase.own_[step.worker.id]),
        heads_(layer.heads),
        layout_(layer.layout),
        sizes_(plan_sizes(layer, step.model.panel_rows)),
        plan_(sizes_, step.node_place(), step.shared.segments, step.live_segments, phase.max_partials_,
              mine_.segment_plans),
        tree_(step, sizes_, plan_, layout_.codec, layout_.value_size, phase.partials_, mine_.states),
        staged_(layout_, mine_.staged),
        queries_(layout_, mine_.queries) {
    PL_CHECK(plan_.partials() <= phase.max_partials_);
    PL_CHECK(StagedRows::bytes(layout_) <= phase.staged_bytes_);
    PL_CHECK(QueryPanels::bytes(layout_, kPassRows) <= phase.query_bytes_);
  }

  void run() {
    step_.wait_for_team();
    tree_.each_item([&](const AttentionItem& item) { attend_item(item); });
    if (!plan_.needs_fold()) return;
    step_.wait_for_team();
    tree_.fold(Finish{*this});
  }

 private:
  struct Finish {
    const Run& run;
    void operator()(const SegmentPlan& plan, int, int row, const OnlineSoftmax& state, Span dimensions) const {
      run.source_.write_result(plan.segment->row + row / run.heads_, row % run.heads_, state, dimensions);
    }
  };

  // Cuts an item into passes, whose rows share one list of keys: those of one token, or of tokens that see everything.
  void attend_item(const AttentionItem& item) {
    const int64_t all_seeing_rows =
        int64_t(max(0, sizes_.limits.all_seen_below() - item.plan->segment->position)) * heads_;
    AttentionItem pass = item;
    for (int row = item.rows.begin; row < item.rows.end; row = pass.rows.end) {
      const int64_t sharing_end = row < all_seeing_rows ? all_seeing_rows : (row / heads_ + 1) * heads_;
      pass.rows = {row, int(min<int64_t>(sharing_end, min(item.rows.end, row + kPassRows)))};
      attend_pass(pass);
    }
  }

  void attend_pass(const AttentionItem& pass) {
    const int rows = pass.rows.size();
    prepare_queries(pass);
    count(pass);
    if (step_.worker.rehearsal) return;

    const Segment& segment = *pass.plan->segment;
    const Span seen = mine_.visible[rows - 1];
    const auto list_chunk = [&](int chunk) {
      RowList list;
      const Span keys = seen.within({chunk * kRowChunk, (chunk + 1) * kRowChunk});
      if (!keys.empty()) source_.list_keys(segment, segment.row + (pass.rows.end - 1) / heads_, keys, list);
      return list;
    };
    const auto attend_chunk = [&](int chunk, int next_chunk, States states) {
      staged_.stage(list_chunk(chunk));
      attend_rows(staged_, {queries_, mine_.visible, chunk * kRowChunk, states, rows}, list_chunk(next_chunk));
    };
    tree_.attend(pass, seen, attend_chunk, Finish{*this});
  }

  void prepare_queries(const AttentionItem& pass) {
    if (prepared_.plan == pass.plan && prepared_.rows == pass.rows) return;
    prepared_ = pass;
    const Segment& segment = *pass.plan->segment;
    alignas(64) float query[PL_MAX_LATENT_SIZE + PL_MAX_HEAD_SIZE];
    for (int i = 0; i < pass.rows.size(); i++) {
      const int token = (pass.rows.begin + i) / heads_;
      mine_.visible[i] = sizes_.visible(segment.position + token);
      if (step_.worker.rehearsal) continue;
      const float factor = source_.load_query(segment.row + token, (pass.rows.begin + i) % heads_, query);
      if (layout_.codec.narrow()) mix_blocks(query, layout_.size());
      queries_.set(i, query, factor * kLog2E);
    }
    step_.count(PL_PHASE_ATTENTION, 0, 0, pass.rows.size() * layout_.size() * sizeof(float));
  }

  void count(const AttentionItem& pass) const {
    const Span piece = plan_.positions(*pass.plan, pass.piece);
    const auto keys_of = [&](int row) { return int64_t(max(0, mine_.visible[row].within(piece).size())); };
    int64_t row_keys = 0;
    for (int row = 0; row < pass.rows.size(); row++) row_keys += keys_of(row);
    const int64_t keys = keys_of(pass.rows.size() - 1);
    const int products = layout_.size() + layout_.value_size;
    const int64_t cost = (row_keys + keys * kReadCost) * products / kShortProductsPerRead;
    step_.count(PL_PHASE_ATTENTION, keys * layout_.bytes(), 2 * row_keys * products, cost);
  }

  Step& step_;
  const LatentSource& source_;
  const Own& mine_;
  const int heads_;
  const RowLayout layout_;
  const AttentionSizes sizes_;
  const AttentionPlan plan_;
  const FoldTree tree_;
  StagedRows staged_;
  const QueryPanels queries_;
  AttentionItem prepared_ = {};  // whose rows `queries_` holds
};

void LatentPhase::cover(const LatentSizes& layer) {
  staged_bytes_ = max(staged_bytes_, StagedRows::bytes(layer.layout));
  query_bytes_ = max(query_bytes_, QueryPanels::bytes(layer.layout, kPassRows));
  state_bytes_ = max(state_bytes_, OnlineSoftmax::bytes(layer.layout.value_size));
  pl_limits seen = limits_;
  seen.context = layer.keys.at(limits_.context - 1);
  max_partials_ = max(max_partials_, partials_to_reserve(seen, layer.heads));
}

void LatentPhase::lay_out_shared(Arena& arena) { arena.take(partials_, max_partials_ * state_bytes_); }

void LatentPhase::lay_out_worker(Arena& arena, int worker) {
  Own& own = own_[worker];
  arena.take(own.segment_plans, 2 * limits_.sequences);
  arena.take(own.staged, staged_bytes_);
  arena.take(own.queries, query_bytes_);
  arena.take(own.visible, kPassRows);
  for (uint8_t*& states : own.states) arena.take(states, kPassRows * state_bytes_);
}

void LatentPhase::run(Step& step, const LatentSizes& sizes, const LatentSource& source) const {
  Run(*this, step, sizes, source).run();
}

}  // namespace pl::PL_ISA
