// The phases of an indexer, which chooses the cached rows that a token attends to.
//
// It takes the step's rows in rounds. In each, the team rates all keys for some tokens, divided by key, and then picks
// each token's best. With fewer tokens than workers, several first sift a part each of a token's ratings.
#pragma once

#include "kernels/choice.h"
#include "step/paged_rows.h"
#include "step/step.h"

namespace pl::PL_ISA {

// Always F16: an error in a key would swap whole rows.
inline RowLayout index_layout(const pl_indexer& indexer) {
  return {kv::F16::kCodec, 0, indexer.q ? indexer.head_size : 0};
}

// The phases and their scratch memory, for all layers of a kind.
class IndexPhase {
 public:
  IndexPhase(const pl_limits& limits, int workers) : limits_(limits), own_(workers) {}

  void cover(const pl_indexer& indexer);  // for each layer, before the memory is laid out
  void lay_out_shared(Arena& arena);
  void lay_out_worker(Arena& arena, int worker);

  // Whether any live row has more keys behind it than it may see.
  static bool must_choose(const Step& step, const pl_indexer& indexer);

  // For the results of the indexer's two matrices.
  Rows queries() const { return queries_; }
  Rows weights() const { return weights_; }

  // Call it after a barrier that follows those and the storing of the keys. It ends with no barrier.
  void run(Step& step, const pl_indexer& indexer, const PagedRows& keys) const;

  // In ascending order, for a row that cannot see all. They stay until the next run().
  const int32_t* chosen(int row) const { return chosen_ + size_t(row) * most_chosen_; }

 private:
  class Run;

  // One worker's.
  struct Own {
    uint8_t* staged;
    uint8_t* queries;
    float* weights;
    int32_t* piles[2];  // the first is for a part of a token's ratings, and another worker reads it after a barrier
  };

  struct alignas(kApart) Sifted : Pile {};

  const pl_limits limits_;
  int most_heads_ = 0, widest_query_ = 0, most_chosen_ = 0, most_keys_ = 0;
  size_t staged_bytes_ = 0, query_bytes_ = 0;

  Rows queries_, weights_;
  Rows ratings_, samples_;    // for the tokens of a round
  Sifted* sifted_ = nullptr;  // by rank
  int32_t* chosen_ = nullptr;
  std::vector<Own> own_;
};

}  // namespace pl::PL_ISA
