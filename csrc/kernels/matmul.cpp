#include "kernels/matmul.h"

namespace pl::PL_ISA {
namespace {

template <class Visit>
void each_dequantized_superblock(const Format& format, const uint8_t* panel, int columns, Visit visit) {
  VF values[kSuperblock];
  const uint8_t* const heads = panel + format.panel_offset(columns);
  for (int from = 0; from < columns; from += kSuperblock) {
    const int count = min(kSuperblock, columns - from);
    format.dequantize(panel + format.panel_offset(from), heads, ceil_div(count, kSubBlock), values);
    visit(from, count, values);
  }
}

// One core of an Intel server reads memory about a fifth faster along four streams than along one. On AMD one is best.
int best_streams() {
#ifdef __x86_64__
  static const int streams = __builtin_cpu_is("intel") ? 4 : 1;
  return streams;
#else
  return 1;
#endif
}

// Spreads the fetching of `next` evenly over so many runs of a micro-kernel. Gives how far each run moves on.
size_t plan_lookahead(Panels next, int runs, Lookahead& lookahead) {
  const bool apart = next.count == 2 && next.bytes != next.stride;
  const int streams = max(best_streams(), apart ? 2 : 1);
  const int stream_bytes = int(next.bytes) * next.count / streams;
  const int gap = apart ? int(next.stride - next.bytes) : 0;
  lookahead.dose = ceil_div(stream_bytes * streams, 8 * runs);
  for (int sub = 0; sub < 8; sub++) {
    const int stream = sub % streams;
    lookahead.offsets[sub] = stream * stream_bytes + (2 * stream >= streams ? gap : 0) + sub / streams * lookahead.dose;
  }
  return 8 / streams * lookahead.dose;
}

}  // namespace

void multiply(const Format& format, Panels panels, int columns, Activations inputs, int tokens, Products products,
              Panels next) {
  const int subs = ceil_div(columns, kSubBlock);
  const int superblocks = ceil_div(subs, 8);
  const int tiles = ceil_div(tokens, kTile);
  const bool direct = tokens <= format.direct_tokens || !format.unpack;
  const MicroKernel* kernels = direct ? format.direct : format.unpacked->of[panels.count - 1];
  const size_t superblock_bytes = format.panel_offset(kSuperblock);
  const size_t superblock_totals = products.by_superblock ? size_t(tokens) * kPair : 0;

  if (!next.data) next.data = panels.data;  // prefetching an unmapped address would walk the page tables each time
  Lookahead lookahead;
  const size_t ahead_per_run = plan_lookahead(next, superblocks * tiles, lookahead);
  const auto arguments_at = [&](int superblock) {
    KernelArgs a;
    a.weights[0] = panels.data + superblock * superblock_bytes;
    a.weights[1] = a.weights[0] + (panels.count - 1) * panels.stride;
    a.heads[0] = panels.data + panels.heads;
    a.heads[1] = a.heads[0] + (panels.count - 1) * panels.stride;
    a.inputs = inputs.at(superblock, 0);
    a.totals = products.data + superblock * superblock_totals;
    a.subs = min(8, subs - superblock * 8);
    a.first = superblock == 0 || products.by_superblock;
    a.ahead = next.data + superblock * tiles * ahead_per_run;
    a.lookahead = &lookahead;
    return a;
  };

  // With one tile of tokens, as in decode, one call takes all the whole superblocks.
  int superblock = 0;
  if (direct && tiles == 1) {
    superblock = subs / 8;
    const size_t input_bytes = inputs.at(1, 0) - inputs.data;
    kernels[tokens - 1](arguments_at(0), {superblock, superblock_bytes, input_bytes, superblock_totals, ahead_per_run});
  }

  // Otherwise a superblock meets the tiles in two calls, since the first tiles may have one token more than the rest.
  alignas(64) uint8_t unpacked[2][kMaxUnpackedBytes];
  const auto multiply_tiles = [&](KernelArgs& a, int count, int height) {
    if (count == 0) return;
    const KernelLoop loop = {count, 0, height * kInputBytes[inputs.kind], size_t(height) * kPair, ahead_per_run};
    kernels[height - 1](a, loop);
    a.inputs += count * loop.inputs;
    a.totals += count * loop.totals;
    a.ahead += count * loop.ahead;
  };
  for (; superblock < superblocks; superblock++) {
    KernelArgs a = arguments_at(superblock);
    for (int p = 0; !direct && p < panels.count; p++) {
      format.unpack(a.weights[p], a.heads[p], a.subs, unpacked[p]);
      a.weights[p] = unpacked[p];
    }
    multiply_tiles(a, tokens % tiles, tokens / tiles + 1);
    multiply_tiles(a, tiles - tokens % tiles, tokens / tiles);
  }
}

void dequantize_row(const Format& format, const uint8_t* panel, int lane, int columns, float* out) {
  each_dequantized_superblock(format, panel, columns, [&](int from, int count, const VF* values) {
    for (int i = 0; i < count; i++) out[from + i] = values[i][lane];
  });
}

bool is_finite(const Format& format, const uint8_t* panel, int columns) {
  VI top = {};
  each_dequantized_superblock(format, panel, columns, [&](int, int count, const VF* values) {
    for (int i = 0; i < count; i++) top = max(top, magnitude_bits(values[i]));
  });
  return from_bits(reduce_max(top)) < kInfinity;
}

}  // namespace pl::PL_ISA
