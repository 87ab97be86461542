// A gated delta net in the place of attention: it keeps no KV, but a state of fixed size for each sequence.
//
// A state cannot be stepped back, so a step never changes one. It reads one buffer and writes others, at the positions
// that it is told (pl_sequence). Beside the state at its position, a buffer has a *log*: the inputs of the next few
// tokens, such as drafts. A later step can go on from any of those, by running the logged tokens again. That needs no
// matmul, and gives the same bits.
#pragma once

#include "kernels/delta_rule.h"
#include "step/attention_kind.h"

namespace pl::PL_ISA {

// One key head's part of a state buffer, in floats: the strips of its value heads, and then an *entry* for each of some
// tokens. The first entries are the tokens before the state's position that the convolution reaches, and the log
// follows. An entry has q, k, each value head's v, and then their b and a, all as the projections gave them.
struct StateLayout {
  int size, values, history;  // the head size, the value heads of a key head, and the entries before the log

  explicit StateLayout(const pl_recurrence& layer)
      : size(layer.head_size), values(layer.value_heads / layer.key_heads), history(layer.conv_size - 1) {}

  int strips() const { return values * size / kStripColumns; }
  int strip(int index) const { return index * size * kStripColumns; }
  int rates() const { return (2 + values) * size; }  // within an entry
  int entry_size() const { return rates() + round_up(2 * values, kStripColumns); }
  int entry(int index) const { return strip(strips()) + index * entry_size(); }
  int total() const { return entry(history + PL_STATE_LOG); }
};

class Recurrence final : public AttentionKind {
 public:
  // The tokens whose queries and keys a worker prepares at once, for all its strips of a key head.
  static constexpr int kBlockTokens = 16;

  struct Shared {
    SizedRows qkv, gate, beta, alpha, results;
  };

  struct Own {
    float* heads;  // for each token of a block, its q and k
    DeltaToken* tokens;
    float* strip;  // takes the state after tokens whose state nobody keeps
    float* zeros;  // a strip or an entry before a sequence's start
  };

  Recurrence(const pl_model& model, const pl_limits& limits, int workers);

  KvShare kv_share(const pl_layer&, int) const override { return {}; }
  void transfer(const pl_layer&, int, uint8_t*, int, uint8_t*, bool) const override {}
  StateShare state_share(const pl_layer& layer) const override;
  MatmulNeeds matmul_needs(const pl_layer& layer) const override;
  void lay_out_shared(Arena& arena) override;
  void lay_out_worker(Arena& arena, int worker) override;
  void run(Step& step, int layer_index, uint32_t stamp) const override;

 private:
  void project_input(Step& step, int layer_index) const;
  void project_output(Step& step, const pl_recurrence& layer) const;

  const int tokens_;
  int head_size_ = 0, entry_size_ = 0;  // the largest
  Shared shared_;
  std::vector<Own> own_;
};

}  // namespace pl::PL_ISA
