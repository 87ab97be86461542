#include "step/probe.h"

#include <chrono>

#include "step/share.h"

namespace pl::PL_ISA {
namespace {

template <class V>
PL_INLINE void hide(V& v) {
#ifdef __x86_64__
  asm volatile("" : "+v"(v));
#else
  asm volatile("" : "+w"(v));
#endif
}

// A core reads fastest along several streams; how many depends on the CPU, so the caller tries some.
void read_memory(const uint8_t* data, size_t bytes, int streams) {
  constexpr size_t kPiece = 256, kAhead = 4096;
  const size_t length = bytes / streams / kPiece * kPiece;
  VI sum = {};
  for (size_t at = 0; at < length; at += kPiece) {
    for (const uint8_t* from = data + at; from < data + streams * length; from += length) {
      PL_EACH(line, int(kPiece / 64)) __builtin_prefetch(from + kAhead + 64 * line, 0, 2);
      PL_EACH(i, int(kPiece / kVectorBytes)) sum ^= load<VI>(from + i * kVectorBytes);
    }
  }
  hide(sum);
}

// Gives the number of operations.
double multiply_registers(int64_t rounds) {
  constexpr int kChains = 12;
  VI sums[kChains] = {}, x = {};
  VU w = {};
  hide(w);
  for (int64_t round = 0; round < rounds; round++) {
    PL_EACH(i, kChains) hide(x), sums[i] = mac<15>(sums[i], w, x);
  }
  PL_EACH(i, kChains) hide(sums[i]);
  return 2.0 * kVectorBytes * kChains * double(rounds);
}

}  // namespace

double probe(pl_pool* pool, const pl_probe* p) {
  using Clock = std::chrono::steady_clock;
  double amount = 0, seconds = 0;
  const auto active = [&](int node) { return p->memory[node] != nullptr; };
  pool->run(p->team, [&](Worker& worker) {
    const size_t part = p->amount / worker.node_size / 64 * 64;
    uint8_t* const mine = active(worker.node) ? p->memory[worker.node] + part * worker.node_rank : nullptr;
    if (p->kind == PL_PROBE_FILL && mine) memset(mine, 1, part);
    worker.wait_for_team();
    const Clock::time_point start = Clock::now();
    double done = double(p->amount);
    if (p->kind == PL_PROBE_READ && mine) read_memory(mine, part, p->streams);
    if (p->kind == PL_PROBE_MULTIPLY) done = multiply_registers(p->amount) * worker.team_size;
    for (int64_t i = 1; p->kind == PL_PROBE_BARRIER && i < p->amount; i++) worker.wait_for_team();
    worker.wait_for_team();
    if (worker.seat == 0) amount = done, seconds = std::chrono::duration<double>(Clock::now() - start).count();
  });
  return amount / seconds;
}

}  // namespace pl::PL_ISA
