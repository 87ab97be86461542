#include "step/recurrence_phase.h"

#include <cmath>

#include "plan/share.h"

namespace pl::PL_ISA {
namespace {

// Advancing a strip by one token takes about as long as reading this part of it from memory.
constexpr int kTokensPerRead = 4;
// A queue's smallest share. Fewer strips would not pay for preparing their queries and keys.
constexpr int kQueuedStrips = 8;

float softplus(float x) { return x > 20 ? x : std::log1p(std::exp(x)); }

// Some strips of one key head, for one sequence.
class HeadRun {
 public:
  HeadRun(const Step& step, int layer_index, const ProjectedHeads& projected, const Recurrence::Own& own,
          const SequenceRows& rows, int key_head, Span strips)
      : step_(step),
        layer_index_(layer_index),
        layer_(projected.layer),
        layout_(layer_),
        projected_(projected),
        own_(own),
        rows_(rows),
        sequence_(*rows.sequence),
        key_head_(key_head),
        strips_(strips),
        in_(sequence_.state.buffer < 0 ? nullptr : in_buffer(sequence_.state.buffer)) {}

  // The tokens run from the position of the state that is read: first the logged ones, and then the step's own. They
  // stop at each state that is to be written, and the next run starts from that one.
  void run() {
    const float* from = in_;
    int position = sequence_.state.position;
    for (int i = 0; i < sequence_.new_state_count; i++) {
      const pl_state& wanted = sequence_.new_states[i];
      float* const to = in_buffer(wanted.buffer);
      if (position == wanted.position) copy_strips(from, to);
      while (position < wanted.position) {
        const int block_end = min(position + Recurrence::kBlockTokens, wanted.position);
        advance({position, block_end}, from, to);
        position = block_end;
        from = to;
      }
      write_entries(to, position);
      from = to;
    }
    if (position < end()) advance({position, end()}, from, nullptr);  // no more than a log holds, and so one block
  }

 private:
  static_assert(PL_STATE_LOG <= Recurrence::kBlockTokens);

  int end() const { return sequence_.position + sequence_.count; }
  float* in_buffer(int buffer) const { return step_.states.head(buffer, layer_index_, step_.worker.node, key_head_); }
  const float* strip_of(const float* state, int strip) const {
    return state ? state + layout_.strip(strip) : own_.zeros;
  }

  // ---- A token's inputs: from the projections if it is new, and else from its entry in the state that is read ----

  bool is_new(int position) const { return position >= sequence_.position; }
  int row_of(int position) const { return rows_.row_of(position - sequence_.position); }
  const float* entry_of(int position) const {
    return in_ ? in_ + layout_.entry(position - sequence_.state.position + layout_.history) : own_.zeros;
  }

  // Head number `index` in the order of an entry: q, k, and then the value heads.
  const float* input_head(int position, int index) const {
    if (!is_new(position)) return entry_of(position) + index * layout_.size;
    const int row = row_of(position);
    if (index < 2) return index == 0 ? projected_.q(row, key_head_) : projected_.k(row, key_head_);
    return projected_.v(row, projected_.value_head(key_head_, index - 2));
  }

  struct Rates {
    float b, a;
  };
  Rates input_rates(int position, int value) const {
    if (!is_new(position)) return load<Rates>(entry_of(position) + layout_.rates() + 2 * value);
    const int head = projected_.value_head(key_head_, value);
    return {projected_.b(row_of(position), head), projected_.a(row_of(position), head)};
  }

  // Convolves `count` columns of one of those heads for a block of tokens. out(token) gives the place for each.
  template <class Out>
  void convolve_block(Span block, int index, int first_channel, int column, int count, Out out) const {
    const float* inputs[PL_MAX_CONV_SIZE - 1 + Recurrence::kBlockTokens];
    for (int i = 0; i < layout_.history + block.size(); i++) {
      inputs[i] = input_head(block.begin - layout_.history + i, index) + column;
    }
    const float* const weights = layer_.conv + first_channel + column;
    for (int token = 0; token < block.size(); token++) {
      convolve(inputs + token, weights, layer_.conv_stride, layer_.conv_size, count, out(token));
    }
  }

  // ---- The recurrence ----

  void prepare_queries_and_keys(Span block) const {
    const int size = layout_.size;
    const auto q_of = [&](int token) { return own_.heads + 2 * token * size; };
    const auto k_of = [&](int token) { return q_of(token) + size; };
    convolve_block(block, 0, projected_.q_channel(key_head_), 0, size, q_of);
    convolve_block(block, 1, projected_.k_channel(key_head_), 0, size, k_of);
    for (int token = 0; token < block.size(); token++) {
      set_length(q_of(token), size, 1 / std::sqrt(float(size)), step_.model.epsilon);
      set_length(k_of(token), size, 1, step_.model.epsilon);
      own_.tokens[token].q = q_of(token);
      own_.tokens[token].k = k_of(token);
    }
  }

  void prepare_rates(Span block, int value) const {
    const int head = projected_.value_head(key_head_, value);
    for (int token = 0; token < block.size(); token++) {
      const Rates rates = input_rates(block.begin + token, value);
      own_.tokens[token].beta = 1 / (1 + std::exp(-rates.b));
      own_.tokens[token].gamma = std::exp(layer_.decay[head] * softplus(rates.a + layer_.decay_bias[head]));
    }
  }

  // With a null `to`, the new state is not kept.
  void advance(Span block, const float* from, float* to) const {
    prepare_queries_and_keys(block);
    for (int strip = strips_.begin; strip < strips_.end; strip++) {
      const int value = strip * kStripColumns / layout_.size;
      const int column = strip * kStripColumns % layout_.size;
      const int head = projected_.value_head(key_head_, value);
      if (strip == strips_.begin || column == 0) prepare_rates(block, value);
      convolve_block(block, 2 + value, projected_.v_channel(head), column, kStripColumns,
                     [&](int token) { return own_.tokens[token].v; });
      for (int position = block.begin; position < block.end; position++) {
        const bool wanted = is_new(position) && row_of(position) < step_.live_rows;
        own_.tokens[position - block.begin].result =
            wanted ? projected_.shared.results[row_of(position)] + head * layout_.size + column : nullptr;
      }
      advance_strip(strip_of(from, strip), to ? to + layout_.strip(strip) : own_.strip, layout_.size, own_.tokens,
                    block.size(), strip_of(from, strip + 1));
    }
  }

  // ---- Writing a state ----

  void copy_strips(const float* from, float* to) const {
    for (int strip = strips_.begin; strip < strips_.end; strip++) {
      memcpy(to + layout_.strip(strip), strip_of(from, strip), layout_.strip(1) * sizeof(float));
    }
  }

  // Of a state at `position`. The workers that share this key head each copy a like part of every entry.
  void write_entries(float* state, int position) const {
    const int pieces = layout_.rates() / kStripColumns;
    const Span mine = {pieces * strips_.begin / layout_.strips(), pieces * strips_.end / layout_.strips()};
    for (int token = position - layout_.history; token < min(position + PL_STATE_LOG, end()); token++) {
      float* const entry = state + layout_.entry(token - position + layout_.history);
      for (int at = mine.begin * kStripColumns; at < mine.end * kStripColumns; at += kStripColumns) {
        memcpy(entry + at, input_head(token, at / layout_.size) + at % layout_.size, kStripColumns * sizeof(float));
      }
      for (int value = 0; value < layout_.values && strips_.begin == 0; value++) {
        store(entry + layout_.rates() + 2 * value, input_rates(token, value));
      }
    }
  }

  const Step& step_;
  const int layer_index_;
  const pl_recurrence& layer_;
  const StateLayout layout_;
  const ProjectedHeads& projected_;
  const Recurrence::Own& own_;
  const SequenceRows& rows_;
  const pl_sequence& sequence_;
  const int key_head_;
  const Span strips_;
  const float* const in_;  // null at the start of a sequence
};

// Of one strip.
struct Cost {
  int64_t bytes, operations, time;

  Cost(const StateLayout& layout, const pl_sequence& sequence) {
    constexpr int kOperationsPerElement = 7;
    const int64_t tokens = sequence.position + sequence.count - sequence.state.position;
    const int64_t strip_bytes = layout.strip(1) * sizeof(float);
    bytes = (1 + sequence.new_state_count) * strip_bytes;
    operations = tokens * layout.strip(1) * kOperationsPerElement;
    time = bytes + tokens * strip_bytes / kTokensPerRead;
  }
};

}  // namespace

void run_recurrence(Step& step, int layer_index, const Recurrence::Shared& shared, const Recurrence::Own& own) {
  Worker& worker = step.worker;
  const ProjectedHeads projected = {step.model.layers[layer_index].recurrence, shared};
  const StateLayout layout(projected.layer);
  const Span key_heads = step.states.heads_on(layer_index, worker.node);
  const int per_head = layout.strips();
  const int strips = key_heads.size() * per_head;
  const SequenceRows* const sequences = step.shared.sequences;

  // The line has the node's strips of each sequence in turn.
  int64_t total = 0, dearest = 0;
  for (int i = 0; i < step.shape.sequences; i++) {
    const int64_t time = Cost(layout, *sequences[i].sequence).time;
    total += strips * time;
    dearest = max(dearest, time);
  }
  const Deal deal =
      step.wants_queue() ? Deal::queued(total, kQueuedStrips * dearest, worker) : Deal::fixed(total, worker);
  deal.each_stretch(worker, [&](Stretch stretch) {
    int64_t origin = 0;
    for (int i = 0; i < step.shape.sequences; i++) {
      const Cost cost(layout, *sequences[i].sequence);
      const Span mine = stretch.items(origin, cost.time, strips);
      origin += strips * cost.time;
      step.count(PL_PHASE_RECURRENCE, mine.size() * cost.bytes, mine.size() * cost.operations, mine.size() * cost.time);
      if (mine.empty() || worker.rehearsal) continue;
      for (int head = mine.begin / per_head; head * per_head < mine.end; head++) {
        const Span of_head = mine.shifted(-head * per_head).within({0, per_head});
        HeadRun(step, layer_index, projected, own, sequences[i], key_heads.begin + head, of_head).run();
      }
    }
  });
  step.end_phase(PL_PHASE_RECURRENCE);
}

}  // namespace pl::PL_ISA
