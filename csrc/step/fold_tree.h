// One worker's walks through the fixed tree in which a context's KV chunks are folded (plan/attention_plan.h). Its
// lower part is walked in the attention phase, and for a context that was split, the rest in the fold phase.
#pragma once

#include "kernels/attention.h"
#include "step/step.h"

namespace pl::PL_ISA {

class FoldTree {
 public:
  // `partials` is shared. `levels` is this worker's room for the states of a pass, at each level above the chunks.
  FoldTree(Step& step, const AttentionSizes& sizes, const AttentionPlan& plan, KvCodec values, int value_size,
           uint8_t* partials, uint8_t* const* levels)
      : step_(step),
        sizes_(sizes),
        plan_(plan),
        mixed_(values.narrow()),
        dimensions_{0, value_size},
        partials_{partials, OnlineSoftmax::bytes(value_size)},
        levels_(levels) {}

  // Calls visit(item) for this worker's part of the attention phase, which it ends.
  template <class Visit>
  void each_item(Visit visit) const {
    Worker& worker = step_.worker;
    const Deal deal = step_.wants_queue() ? Deal::queued(plan_.total(), plan_.smallest_stretch(), worker)
                                          : Deal::fixed(plan_.total(), worker);
    deal.each_stretch(worker, [&](Stretch stretch) { plan_.each_item(stretch, visit); });
    step_.end_phase(PL_PHASE_ATTENTION);
  }

  // Computes an item whose rows, together, see the positions `seen`.
  // - attend_chunk(chunk, the chunk that this worker will probably read next, states) folds a chunk into the states.
  // - finish(segment's plan, KV head, row, state, dimensions) takes a row's complete softmax.
  template <class AttendChunk, class Finish>
  void attend(const AttentionItem& item, Span seen, AttendChunk attend_chunk, Finish finish) const {
    const SegmentPlan& plan = *item.plan;
    const int rows = item.rows.size();
    const States states =
        plan.split() ? partials_.from(plan.partial(item.kv_head, item.piece, item.rows.begin)) : of_level(kTopLevel);
    states.clear(rows, dimensions_);
    const Span positions = seen.within(plan_.positions(plan, item.piece));
    if (positions.empty()) return;  // a piece of a split context that these rows do not see

    walk(plan.level, 0, positions, states, rows, dimensions_, [&](int chunk, States into) {
      attend_chunk(chunk, plan.level == 0 ? plan_.next_piece(plan, chunk) : chunk + 1, into);
    });
    for (int i = 0; !plan.split() && i < rows; i++) {
      finish(plan, item.kv_head, item.rows.begin + i, unmixed(states[i], dimensions_), dimensions_);
    }
  }

  // This worker's part of the fold phase, which it ends. A row may be finished in parts, by several workers.
  template <class Finish>
  void fold(Finish finish) const {
    const Worker& worker = step_.worker;
    // In decode there are fewer rows than a large team has workers, so the head's dimensions are divided too.
    const int all_rows = step_.live_rows * sizes_.kv_heads * sizes_.heads_per_kv;
    const int blocks = dimensions_.size() / kSubBlock;
    const int parts = std::clamp(worker.team_size / all_rows, 1, blocks);

    for (const SegmentPlan& plan : plan_) {
      if (!plan.split()) continue;
      // Each segment is dealt out from another worker on, so that several short ones do not all fall to the same few.
      const int turn = (worker.rank + plan.segment->row) % worker.team_size;
      const Span mine = even_part(sizes_.kv_heads * parts * plan.rows, turn, worker.team_size);
      for (int item = mine.begin; item < mine.end;) {
        const Span my_blocks = even_part(blocks, item / plan.rows % parts, parts);
        const int first_row = item % plan.rows;
        const int rows = min(kBatchRows, min(plan.rows - first_row, mine.end - item));
        fold_rows(plan, item / plan.rows / parts, {first_row, first_row + rows},
                  {my_blocks.begin * kSubBlock, my_blocks.end * kSubBlock}, finish);
        item += rows;
      }
    }
    step_.end_phase(PL_PHASE_FOLD);
  }

 private:
  States of_level(int level) const { return {levels_[level - 1], partials_.stride}; }

  const OnlineSoftmax& unmixed(OnlineSoftmax& state, Span dimensions) const {
    if (mixed_) mix_blocks(state.values() + dimensions.begin, dimensions.size());
    return state;
  }

  template <class Finish>
  void fold_rows(const SegmentPlan& plan, int kv_head, Span rows, Span dimensions, Finish finish) const {
    const int64_t bytes = int64_t(rows.size()) * plan.pieces.size() * OnlineSoftmax::bytes(dimensions.size());
    step_.count(PL_PHASE_FOLD, bytes, 0, bytes);
    if (step_.worker.rehearsal) return;
    const Span context = {plan_.positions(plan, plan.pieces.begin).begin,
                          plan_.positions(plan, plan.pieces.end - 1).end};
    const States states = of_level(kTopLevel);
    states.clear(rows.size(), dimensions);
    walk(kTopLevel, plan.level, context, states, rows.size(), dimensions, [&](int piece, States into) {
      const States part = partials_.from(plan.partial(kv_head, piece, rows.begin));
      for (int i = 0; i < rows.size(); i++) into[i].fold(part[i], dimensions);
    });
    for (int i = 0; i < rows.size(); i++)
      finish(plan, kv_head, rows.begin + i, unmixed(states[i], dimensions), dimensions);
  }

  // Computes the part of the tree that covers `positions`, all within one piece of `level`. leaf(index, states) folds
  // piece `index` of `leaf_level` into the states. `into` must be empty.
  template <class Leaf>
  void walk(int level, int leaf_level, Span positions, States into, int rows, Span dimensions, Leaf leaf) const {
    const int length = sizes_.piece_positions(max(level - 1, leaf_level));
    const int first = positions.begin / length;
    for (int piece = first; piece * length < positions.end; piece++) {
      if (level - 1 <= max(leaf_level, 0)) {
        leaf(piece, into);
        continue;
      }
      // Folding into an empty state is a copy, so the first piece can be computed in place.
      const States part = piece == first ? into : of_level(level - 1);
      if (piece != first) part.clear(rows, dimensions);
      const Span within = positions.within({piece * length, (piece + 1) * length});
      walk(level - 1, leaf_level, within, part, rows, dimensions, leaf);
      for (int row = 0; piece != first && row < rows; row++) into[row].fold(part[row], dimensions);
    }
  }

  Step& step_;
  const AttentionSizes& sizes_;
  const AttentionPlan& plan_;
  const bool mixed_;  // the values are stored so (kv_codecs.h)
  const Span dimensions_;
  const States partials_;
  uint8_t* const* const levels_;
};

}  // namespace pl::PL_ISA
