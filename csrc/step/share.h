// How a node's workers divide a phase. The work is laid out on a line, in units of estimated cost, and each takes
// stretches of it. Which worker computes an output never changes its value.
#pragma once

#include "kernels/attention.h"
#include "runtime/pool.h"

namespace pl::PL_ISA {

struct Stretch {
  int64_t begin, end;

  // Which of `count` items of equal cost, the first starting at `origin`, have their middle in this stretch.
  Span items(int64_t origin, int64_t cost, int count) const {
    const auto before = [&](int64_t point) {
      return int(min<int64_t>(count, (max<int64_t>(0, point - origin) + (cost - 1) / 2) / cost));
    };
    return {before(begin), before(end)};
  }
};

inline Span even_part(int count, int part, int parts) {
  return {int(int64_t(count) * part / parts), int(int64_t(count) * (part + 1) / parts)};
}

// Short phases get one fixed stretch for each worker, since a contended counter could cost as much as the phase. Long
// ones go through the node's queue, in rounds that each take half of what is left, so that all workers end together.
template <class Visit>
void share(Worker& worker, int64_t total, bool queued, Visit visit) {
  constexpr int kRounds = 6;
  const int workers = worker.node_size;
  const auto part = [&](int64_t begin, int64_t end, int index) {
    return Stretch{begin + (end - begin) * index / workers, begin + (end - begin) * (index + 1) / workers};
  };
  if (!queued || workers == 1) return visit(part(0, total, worker.node_rank));
  worker.drain(kRounds * workers, [&](int ticket) {
    const int round = ticket / workers;
    visit(part(total - (total >> round), round == kRounds - 1 ? total : total - (total >> (round + 1)),
               ticket % workers));
  });
}

}  // namespace pl::PL_ISA
