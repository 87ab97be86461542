#include "kernels/delta_rule.h"

#include "kernels/rows.h"

namespace pl::PL_ISA {
namespace {

constexpr int kVectors = kStripColumns / kLanes;  // in a row of a strip
constexpr int kWays = 4 / kVectors;               // rows that add to separate sums, to hide the multiply-add's latency

// A product of a strip with a head, while it is summed over the rows.
struct ColumnSums {
  VF ways[kWays][kVectors] = {};

  PL_INLINE void add(int way, int vector, VF state, float factor) {
    ways[way][vector] = fma(state, splat(factor), ways[way][vector]);
  }
  PL_INLINE VF total(int vector) const {
    VF sum = ways[0][vector];
    PL_UNROLL for (int way = 1; way < kWays; way++) sum += ways[way][vector];
    return sum;
  }
};

// Calls visit(row, way, vector, its offset in the strip) for the whole strip.
template <class Visit>
PL_INLINE void each_vector(int size, Visit visit) {
  for (int first = 0; first < size; first += kWays) {
    PL_UNROLL for (int way = 0; way < kWays; way++) {
      PL_UNROLL for (int vector = 0; vector < kVectors; vector++) {
        visit(first + way, way, vector, (first + way) * kStripColumns + vector * kLanes);
      }
    }
  }
}

}  // namespace

// One pass over the strip updates it, and multiplies the new state with this token's query and with the next one's key.
// That last product is summed just as the first token's is, so it does not matter where a run of tokens starts.
void advance_strip(const float* from, float* to, int size, const DeltaToken* tokens, int count, const float* next) {
  ColumnSums recalled;
  each_vector(size, [&](int row, int way, int vector, int at) {
    recalled.add(way, vector, load<VF>(from + at), tokens->k[row]);
  });
  for (const DeltaToken* token = tokens; token < tokens + count; token++) {
    const VF gamma = splat(token->gamma);
    VF delta[kVectors];
    PL_UNROLL for (int vector = 0; vector < kVectors; vector++) {
      delta[vector] = (load<VF>(token->v + vector * kLanes) - gamma * recalled.total(vector)) * token->beta;
    }
    const float *const q = token->q, *const k = token->k;
    ColumnSums result;
    const auto update = [&](int row, int way, int vector, int at) {
      const VF state = fma(splat(k[row]), delta[vector], gamma * load<VF>(from + at));
      store(to + at, state);
      result.add(way, vector, state, q[row]);
      return state;
    };
    if (token + 1 < tokens + count) {
      const float* const next_k = token[1].k;
      recalled = {};
      each_vector(size, [&](int row, int way, int vector, int at) {
        recalled.add(way, vector, update(row, way, vector, at), next_k[row]);
      });
    } else {
      each_vector(size, [&](int row, int way, int vector, int at) {
        if (vector == 0) __builtin_prefetch(next + at);
        update(row, way, vector, at);
      });
    }
    if (token->result) {
      PL_UNROLL for (int vector = 0; vector < kVectors; vector++) {
        store(token->result + vector * kLanes, result.total(vector));
      }
    }
    from = to;
  }
}

void convolve(const float* const* inputs, const float* weights, int stride, int taps, int size, float* out) {
  for (int i = 0; i < size; i += kLanes) {
    VF sum = {};
    for (int tap = 0; tap < taps; tap++)
      sum = fma(load<VF>(weights + tap * stride + i), load<VF>(inputs[tap] + i), sum);
    store(out + i, sum * sigmoid(sum));
  }
}

void set_length(float* x, int size, float length, float epsilon) {
  const float scale = length / __builtin_sqrtf(sum_of_squares(x, size) + epsilon);
  for (int i = 0; i < size; i += kLanes) store(x + i, load<VF>(x + i) * scale);
}

}  // namespace pl::PL_ISA
