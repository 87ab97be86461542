// Ordinary attention: each group of query heads shares a KV head, whose keys and values are cached as they are.
#pragma once

#include "kernels/attention.h"
#include "kernels/block_index.h"
#include "plan/attention_plan.h"
#include "step/attention_kind.h"

namespace pl::PL_ISA {

// The most queries of an indexer (block_choice.h) that read a page of its keys together.
constexpr int kRatedQueries = PL_MAX_INDEXER_HEADS;

class OrdinaryAttention final : public AttentionKind {
 public:
  struct Shared {
    Rows q, k, v, gate;
    Rows results;        // where it can, this is `q`: each result then replaces its query
    Rows query_squares;  // for a norm that spans heads: the sum of squares of each superblock of `q`
    uint8_t* partials;   // OnlineSoftmax states, for contexts that are split among workers
    size_t max_partials;
    Gate* kv_stored;  // for each KV head, in a replicated step: the stamp of the last layer whose new KV is stored

    Rows index_q, index_k;
    Rows ratings;  // of the blocks, for each token and KV head
  };

  // One worker's. `queries`, `visible` and `states` are for kQueryRows rows.
  struct Own {
    Rows query_squares;  // in place of the shared ones in a replicated step, if this worker leads its group
    SegmentPlan* segment_plans;
    uint8_t* staged_kv;
    Query* queries;
    Span* visible;
    uint8_t* states[kTopLevel];  // OnlineSoftmax states for each level of the fold tree above the chunks

    float* index_queries;
    int32_t* candidates;  // for picking the best blocks
    int32_t* blocks;      // [token][rank]: those that the tokens of `queries` see
  };

  OrdinaryAttention(const pl_model& model, const pl_limits& limits, int workers);

  KvShare kv_share(const pl_layer& layer, int pool) const override;
  void transfer(const pl_layer& layer, int pool, uint8_t* head, int slot, uint8_t* saved, bool restore) const override;
  MatmulNeeds matmul_needs(const pl_layer& layer) const override;
  void lay_out_shared(Arena& arena) override;
  void lay_out_worker(Arena& arena, int worker) override;
  void run(Step& step, int layer_index, uint32_t stamp) const override;

  static int pool_of(const pl_attention& layer) { return layer.window > 0 ? PL_WINDOW_POOL : PL_FULL_POOL; }
  KvLayout layout_of(const pl_attention& layer) const;
  // A KV head's part of a page has its keys and values, and then so many dimensions of the indexer's keys.
  static int index_slice_size(const pl_attention& layer) { return layer.indexer.head_size / layer.kv_heads; }
  const Shared& shared() const { return shared_; }
  const Own& own(int worker) const { return own_[worker]; }

 private:
  // The largest of each dimension over the layers.
  struct Extents {
    int q = 0, k = 0, v = 0, gate = 0, results = 0;
    int heads = 0, kv_heads = 0, key_size = 0, value_size = 0;
    int index_q = 0, index_k = 0, rated_blocks = 0, chosen_blocks = 0;
  };

  void cover_indexer(const pl_block_indexer& indexer);
  void project_qkv(Step& step, int layer_index) const;

  const pl_limits limits_;
  const KvCodec key_codec_, value_codec_;
  Extents extents_;
  bool results_replace_queries_ = true;
  Shared shared_ = {};
  std::vector<Own> own_;
};

}  // namespace pl::PL_ISA
