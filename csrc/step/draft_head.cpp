#include "step/draft_head.h"

#include "kernels/rows.h"
#include "step/projection.h"

namespace pl::PL_ISA {
namespace {

// Calls visit(halves, column) for each vector of a position's hidden state, which is cut among the KV heads' parts.
template <class Visit>
void each_hidden_vector(const Step& step, const Segment& segment, int position, Visit visit) {
  const KvCache::Part& part = step.cache.hidden_part();
  const int columns = int(part.position_bytes / sizeof(uint16_t));
  const int page = segment.pages[part.pool][position / PL_PAGE_TOKENS];
  for (int first = 0; first < step.model.width; first += columns) {
    uint8_t* const piece =
        step.cache.head(part, page, first / columns) + position % PL_PAGE_TOKENS * part.position_bytes;
    for (int i = 0; i < min(columns, step.model.width - first); i += kLanes) {
      visit(piece + i * sizeof(uint16_t), first + i);
    }
  }
}

}  // namespace

void store_hidden_state(const Step& step, int row, const float* final_norm) {
  const pl_model& model = step.model;
  if (!step.do_row_work(model.width)) return;
  const float* hidden = step.rows.residual[row];
  if (model.hidden_after_norm) {
    rms_norm(hidden, final_norm, model.width, model.epsilon, step.mine.row);
    hidden = step.mine.row;
  }
  const float scale = inverse_rms(hidden, model.width, model.epsilon);
  each_hidden_vector(step, step.segment_of(row), step.position_of(row),
                     [&](uint8_t* halves, int column) { store_halves(halves, load<VF>(hidden + column) * scale); });
}

void join_inputs(Step& step, const pl_draft_head& head) {
  const int width = step.model.width;
  const Inputs inputs = step.plan_inputs(step.shape.rows, {head.join});
  Projection join(step, PL_PHASE_QKV);
  join.add_plain(head.join, inputs, step.shared.block_output, step.shape.rows);
  join.plan();

  const Span rows = step.my_part(step.shape.rows);
  for (int row = rows.begin; row < rows.end; row++) {
    if (!step.do_row_work(3 * width)) continue;
    const Segment& segment = step.segment_of(row);
    const int position = step.position_of(row);
    float* const token = step.mine.row;
    float* const hidden = token + width;
    read_row(head.embedding, segment.tokens[row - segment.row], token);
    rms_norm(token, head.token_norm, width, step.model.epsilon, token);
    if (position == 0) {
      memset(hidden, 0, width * sizeof(float));
    } else {
      each_hidden_vector(step, segment, position - 1, [&](const uint8_t* halves, int column) {
        store(hidden + column, load_halves(halves) * load<VF>(head.hidden_norm + column));
      });
    }
    quantize_piece(token, row, {0, 2 * width}, inputs);
    memset(step.rows.residual[row], 0, width * sizeof(float));
    step.fill_rope_tables(row);
  }
  step.end_row_work();
  join.run();
}

}  // namespace pl::PL_ISA
