// The micro-kernels that all weight types share: one superblock of P panels against T tokens.
//
// A panel is kLanes rows, and a lane belongs to one row, so there is no horizontal sum. Order of additions: a block of
// weights is summed in integers and scaled once. A superblock's blocks (columns, for floats) are added in ascending
// order, from zero, and then superblocks are. P, T, whether the weights were unpacked first, and which worker took
// which superblock therefore change no bit of the result.
#pragma once

#include "kernels/activations.h"

namespace pl::PL_ISA {

// How a kernel prefetches the weights that are needed next: while it works on sub-block `sub`, it fetches `dose` bytes
// at KernelArgs::ahead + offsets[sub].
struct Lookahead {
  int dose;
  int offsets[8];
};

struct KernelArgs {
  const uint8_t* weights[2];  // this superblock of each panel
  const uint8_t* heads[2];    // of each panel's rows, if the type has any
  const uint8_t* inputs;      // this superblock of T tokens, side by side
  float* totals;              // 2 * kLanes for each token
  int subs;                   // sub-blocks in this superblock; under 8 only at the end of a row
  bool first;                 // the totals start from zero
  const uint8_t* ahead;       // memory that is needed next
  const Lookahead* lookahead;
};

// A micro-kernel runs `count` times in a call, over the superblocks of one tile of tokens or over the tiles of one
// superblock. The rest says by how much its arguments move on each time.
struct KernelLoop {
  int count;
  size_t weights, inputs, totals, ahead;
};

#define PL_EACH(index, count) PL_UNROLL for (int index = 0; index < (count); index++)

constexpr int kLine = 64;  // of the cache

// The usual dose needs no loop. For one token it is as much as the kernel reads, and for many a line or two.
template <class F, int T>
PL_INLINE void fetch_ahead(const KernelArgs& a, size_t sub) {
  constexpr int kUsualLines = T == 1 && F::kSubBlockBytes > kLine ? ceil_div(2 * F::kSubBlockBytes, kLine) : 2;
  const uint8_t* const from = a.ahead + a.lookahead->offsets[sub];
  PL_EACH(line, kUsualLines) __builtin_prefetch(from + line * kLine, 0, 2);
  for (int at = kUsualLines * kLine; __builtin_expect(at < a.lookahead->dose, T > 1); at += 2 * kLine) {
    PL_EACH(line, 2) __builtin_prefetch(from + at + line * kLine, 0, 2);
  }
}

// A token group's inputs are too large for the L1 cache, and AVX2's small tiles go through them too fast for the
// hardware to fetch them in time. So each sub-block prefetches an eighth of the next tile's.
template <int T, class Input>
PL_INLINE void fetch_next_tile(const Input* tile, size_t sub) {
  constexpr int kPart = T * sizeof(Input) / 8;
  constexpr int kLines = kLanes == 8 ? ceil_div(kPart, kLine) : 0;
  PL_EACH(line, kLines) __builtin_prefetch(reinterpret_cast<const uint8_t*>(tile + T) + sub * kPart + line * kLine);
}

template <int P, int T>
PL_INLINE void add_to_totals(const KernelArgs& a, const VF (&products)[T][P]) {
  float* const totals = a.totals;
  if (a.first) {
    PL_EACH(t, T) PL_EACH(p, P) store(totals + (2 * t + p) * kLanes, products[t][p]);
  } else {
    PL_EACH(t, T) PL_EACH(p, P) {
      float* const total = totals + (2 * t + p) * kLanes;
      store(total, load<VF>(total) + products[t][p]);
    }
  }
}

// Adds Run quads (four inputs each), from quad `from` of sub-block `sub`, to `part`.
template <class F, int Max, int Run, int P, int T, class Input>
PL_INLINE void multiply_run(const KernelArgs& a, const Input* x, size_t sub, int from, VI (&part)[T][P]) {
  PL_EACH(i, Run) {
    VU w[P];
    PL_EACH(p, P) w[p] = F::quants(a.weights[p], sub, from + i);
    PL_EACH(t, T) {
      const VI inputs = splat_word(x[t].q + sub * kSubBlock + 4 * (from + i));
      PL_EACH(p, P) part[t][p] = mac<Max>(part[t][p], w[p], inputs);
    }
  }
}

// Weights that are floats. F provides column(superblock, index).
struct FloatShape {
  static constexpr InputKind kInput = kFloatInput;

  template <class F, int P, int T>
  static PL_INLINE void multiply(const KernelArgs& a) {
    const auto* x = reinterpret_cast<const FloatInput*>(a.inputs);
    VF total[T][P] = {};
    for (int sub = 0; sub < a.subs; sub++) {
      fetch_ahead<F, T>(a, sub);
      _Pragma("GCC unroll 4") for (int i = 0; i < kSubBlock; i++) {
        VF w[P];
        PL_EACH(p, P) w[p] = F::column(a.weights[p], sub * kSubBlock + i);
        PL_EACH(t, T) PL_EACH(p, P) total[t][p] = fma(w[p], splat(x[t].x[sub * kSubBlock + i]), total[t][p]);
      }
    }
    add_to_totals(a, total);
  }
};

// The value of byte `index` in each lane of what `quants` returns.
template <int Max>
PL_INLINE VF quant_value(VU quants, int index) {
  if (Max == kSigned && kSignedOffset == 0) return to_float(VI(quants << (24 - 8 * index)) >> 24);
  return to_float(VI(quants >> 8 * index & 0xff));
}

// Blocks of 32: weight = scale * (quant - Offset) + min, with quants from 0 to Max.
// F provides scale(superblock, sub), quants(superblock, sub, quad) and, with HasMin, minimum(superblock, sub).
template <int Max, int Offset, bool HasMin>
struct Block32 {
  static constexpr InputKind kInput = kBlock32Input;

  // A sum in 16 bits starts from the offset's share. It may then wrap around on the way, for its end is the product of
  // 16 inputs with weights within +-16, which fits. So the whole block is one run.
  static constexpr int kQuads = Offset > 0 ? 8 : kRun<Max>;
  static_assert(!kSumsInShorts || Offset == 0 || (Offset <= 16 && Max - Offset <= 16));

  static PL_INLINE VI offset_part(const Block32Input& x, int sub) {
    const VI negated_sum = splat_word(x.negated_sum + sub);
    return kSumsInShorts ? VI(VS(negated_sum) * uint16_t(Offset)) : negated_sum * Offset;
  }

  struct Unpacked {
    static constexpr int kSubBlockBytes = 0;  // that are read from memory
    VU q[8][8];
    VF scales[8], minimums[HasMin ? 8 : 1];

    static const Unpacked& of(const uint8_t* superblock) { return *reinterpret_cast<const Unpacked*>(superblock); }
    static PL_INLINE VU quants(const uint8_t* superblock, size_t sub, int quad) { return of(superblock).q[sub][quad]; }
    static PL_INLINE VF scale(const uint8_t* superblock, int sub) { return of(superblock).scales[sub]; }
    static PL_INLINE VF minimum(const uint8_t* superblock, int sub) { return of(superblock).minimums[sub]; }
  };

  template <class F>
  static PL_INLINE void unpack(const uint8_t* superblock, int subs, Unpacked& out) {
    for (int sub = 0; sub < subs; sub++) {
      PL_EACH(quad, 8) out.q[sub][quad] = F::quants(superblock, sub, quad);
      out.scales[sub] = F::scale(superblock, sub);
      if constexpr (HasMin) out.minimums[sub] = F::minimum(superblock, sub);
    }
  }

  template <class F, int P, int T>
  static PL_INLINE void multiply(const KernelArgs& a) {
    const auto* x = reinterpret_cast<const Block32Input*>(a.inputs);
    VF total[T][P] = {};
    PL_NO_UNROLL
    for (int sub = 0; sub < a.subs; sub++) {
      fetch_ahead<F, T>(a, sub);
      VI sum[T][P] = {}, part[T][P];
      PL_EACH(run, 8 / kQuads) {
        PL_EACH(t, T) PL_EACH(p, P) part[t][p] = run == 0 ? offset_part(x[t], sub) : start(sum[t][p]);
        multiply_run<F, Max, kQuads>(a, x, sub, run * kQuads, part);
        PL_EACH(t, T) PL_EACH(p, P) sum[t][p] = finish(sum[t][p], part[t][p]);
      }
      PL_EACH(p, P) {
        const VF scale = F::scale(a.weights[p], sub);
        PL_EACH(t, T) {
          VF value = to_float(sum[t][p]) * scale;
          if constexpr (HasMin) {
            const VI negated_sum = finish(VI{}, splat_word(x[t].negated_sum + sub));
            value = fma(-F::minimum(a.weights[p], sub), to_float(negated_sum), value);
          }
          total[t][p] = fma(value, splat(x[t].scale[sub]), total[t][p]);
        }
      }
    }
    add_to_totals(a, total);
  }

  static __attribute__((noinline)) void dequantize(const Unpacked& u, int subs, VF* columns) {
    for (int i = 0; i < subs * kSubBlock; i++) {
      columns[i] = u.scales[i / kSubBlock] * (quant_value<Max>(u.q[i / kSubBlock][i / 4 % 8], i % 4) - float(Offset));
      if constexpr (HasMin) columns[i] += u.minimums[i / kSubBlock];
    }
  }
};

// Blocks of 256, in groups of Group (16 or 32) weights: weight = d * scale[group] * quant - dmin * min[group].
// F provides scales(superblock), quants(superblock, sub, quad), and kUnroll: the sub-blocks after which its code
// repeats. Where rows have heads, those multiply d and dmin.
template <int Group, int Max>
struct Block256 {
  static constexpr InputKind kInput = kBlock256Input;
  static constexpr int kGroups = kSuperblock / Group;
  static constexpr int kQuads = kRun<Max> < Group / 4 ? kRun<Max> : Group / 4;

  // What lane_scale() gives for an unsigned byte of a word.
  static PL_INLINE VI lane_scale_of_byte(VU word, int index) {
    return pick_bytes(word, index, kZeroByte, kSumsInShorts ? index : kZeroByte, kZeroByte);
  }

  struct Scales {
    VF d, dmin;
    VI scale[kGroups];          // as lane_scale gives them
    VI min_pairs[kGroups / 2];  // two groups' minimums, 16 bits each

    PL_INLINE void set_pair(int pair, VI scale0, VI scale1, VI min0, VI min1) {
      scale[2 * pair] = lane_scale<Max>(scale0), scale[2 * pair + 1] = lane_scale<Max>(scale1);
      min_pairs[pair] = VI((VU(min0) & 0xffff) | VU(min1) << 16);
    }

    PL_INLINE VF scale_of(int group) const { return to_float(VI(VU(scale[group]) << 16) >> 16); }
    PL_INLINE VF min_of(int group) const {
      return to_float(VI(VU(min_pairs[group / 2]) << (group % 2 ? 0 : 16)) >> 16);
    }
    PL_INLINE void multiply(VF factor) { d *= factor, dmin *= factor; }

    // For types without minimums: weight = unit * scale_of(group) * (quant - offset).
    template <class ScaleOf>
    static PL_INLINE Scales centered(VF unit, float offset, ScaleOf scale_of) {
      Scales out;
      out.d = unit, out.dmin = unit * offset;
      PL_EACH(pair, kGroups / 2) {
        const VI a = scale_of(2 * pair), b = scale_of(2 * pair + 1);
        out.set_pair(pair, a, b, a, b);
      }
      return out;
    }
  };

  struct Unpacked {
    static constexpr int kUnroll = 1, kSubBlockBytes = 0, kHeadBytes = 0;
    VU q[8][8];
    Scales all;

    static const Unpacked& of(const uint8_t* superblock) { return *reinterpret_cast<const Unpacked*>(superblock); }
    static PL_INLINE VU quants(const uint8_t* superblock, size_t sub, int quad) { return of(superblock).q[sub][quad]; }
    static PL_INLINE const Scales& scales(const uint8_t* superblock) { return of(superblock).all; }
  };

  template <class F>
  static PL_INLINE void unpack(const uint8_t* superblock, int, Unpacked& out) {
    out.all = F::scales(superblock);
    PL_NO_UNROLL
    for (int base = 0; base < 8; base += F::kUnroll) {
      PL_EACH(i, F::kUnroll) PL_EACH(quad, 8) out.q[base + i][quad] = F::quants(superblock, base + i, quad);
    }
  }

  template <class F>
  static PL_INLINE decltype(auto) scales_of(const KernelArgs& a, int panel) {
    if constexpr (F::kHeadBytes == 0) {
      return F::scales(a.weights[panel]);
    } else {
      Scales scales = F::scales(a.weights[panel]);
      scales.multiply(F::head(a.heads[panel]));
      return scales;
    }
  }

  // A short run is finished token by token, or AVX2's registers would not hold both its parts and the sums.
  template <class F, int P, int T>
  static PL_INLINE void add_short_run(const KernelArgs& a, const Block256Input* x, size_t sub, int from,
                                      const VI (&scale)[P], VI (&sum)[T][P]) {
    VU w[kQuads][P];
    PL_EACH(i, kQuads) PL_EACH(p, P) w[i][p] = F::quants(a.weights[p], sub, from + i);
    PL_EACH(t, T) {
      VI part[P] = {};
      PL_EACH(i, kQuads) {
        const VI inputs = splat_word(x[t].q + sub * kSubBlock + 4 * (from + i));
        PL_EACH(p, P) part[p] = mac<Max>(part[p], w[i][p], inputs);
      }
      PL_EACH(p, P) sum[t][p] = finish_scaled<Max>(sum[t][p], part[p], scale[p]);
    }
  }

  template <class F, int P, int T>
  static PL_INLINE void multiply(const KernelArgs& a) {
    const auto* x = reinterpret_cast<const Block256Input*>(a.inputs);
    const Scales &first = scales_of<F>(a, 0), &last = scales_of<F>(a, P - 1);
    const Scales* const scales[2] = {&first, &last};
    VI sum[T][P] = {};
    PL_NO_UNROLL
    for (size_t round = 0; round < 8 / F::kUnroll; round++) {
      PL_EACH(i, F::kUnroll) {
        const size_t sub = round * F::kUnroll + i;
        fetch_ahead<F, T>(a, sub);
        if constexpr (F::kSubBlockBytes == 0) fetch_next_tile<T>(x, sub);
        PL_EACH(run, 8 / kQuads) {
          const size_t group = sub * (kSubBlock / Group) + run * kQuads * 4 / Group;
          if constexpr (kQuads <= 2) {
            VI scale[P];
            PL_EACH(p, P) scale[p] = scales[p]->scale[group];
            add_short_run<F>(a, x, sub, run * kQuads, scale, sum);
          } else {
            VI part[T][P] = {};
            multiply_run<F, Max, kQuads>(a, x, sub, run * kQuads, part);
            PL_EACH(p, P) {
              const VI scale = scales[p]->scale[group];
              PL_EACH(t, T) sum[t][p] = finish_scaled<Max>(sum[t][p], part[t][p], scale);
            }
          }
        }
      }
    }
    VI offset[T][P] = {};
    PL_EACH(pair, kGroups / 2) PL_EACH(t, T) {
      const VI sums = splat_word((Group == 16 ? x[t].sum16 : x[t].sum32) + 2 * pair);
      PL_EACH(p, P) offset[t][p] = dot2(offset[t][p], scales[p]->min_pairs[pair], sums);
    }
    VF value[T][P];
    PL_EACH(t, T) PL_EACH(p, P) {
      value[t][p] = fma(-scales[p]->dmin, to_float(offset[t][p]), scales[p]->d * to_float(sum[t][p]));
    }
    PL_EACH(t, T) PL_EACH(p, P) value[t][p] *= x[t].scale;
    add_to_totals(a, value);
  }

  static __attribute__((noinline)) void dequantize(const Unpacked& u, int, VF* columns) {
    for (int group = 0; group < kGroups; group++) {
      const VF scale = u.all.d * u.all.scale_of(group), offset = u.all.dmin * u.all.min_of(group);
      for (int i = group * Group; i < (group + 1) * Group; i++) {
        columns[i] = scale * quant_value<Max>(u.q[i / kSubBlock][i / 4 % 8], i % 4) - offset;
      }
    }
  }
};

}  // namespace pl::PL_ISA
