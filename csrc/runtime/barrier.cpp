#include "runtime/barrier.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <chrono>
#include <climits>

namespace pl {
namespace {

// Long enough to outlast Python's share of a step, since waking from a futex takes some 50 microseconds.
constexpr std::chrono::microseconds kSpinTime{2000};

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace

void Gate::wait(uint32_t seen, bool spin) {
  using Clock = std::chrono::steady_clock;
  for (Clock::time_point deadline{}; spin;) {
    for (int i = 0; i < 256; i++, relax()) {
      if (generation() != seen) return;
    }
    const auto now = Clock::now();
    if (deadline == Clock::time_point{}) deadline = now + kSpinTime;
    spin = now < deadline;
  }
  sleepers_.fetch_add(1);
  while (generation_.load() == seen) syscall(SYS_futex, &generation_, FUTEX_WAIT_PRIVATE, seen, nullptr, nullptr, 0);
  sleepers_.fetch_sub(1);
}

void Gate::open() {
  generation_.fetch_add(1);
  if (sleepers_.load()) syscall(SYS_futex, &generation_, FUTEX_WAKE_PRIVATE, INT_MAX, nullptr, nullptr, 0);
}

bool Barrier::Counter::is_last() {
  if (expected == 1) return true;
  if (arrived.fetch_add(1, std::memory_order_acq_rel) + 1 < expected) return false;
  arrived.store(0, std::memory_order_relaxed);
  return true;
}

Barrier::Barrier(const std::vector<int>& group_nodes, const std::vector<int>& group_sizes, int nodes)
    : groups_(group_nodes.size()), nodes_(nodes) {
  for (size_t g = 0; g < groups_.size(); g++) {
    groups_[g].node = group_nodes[g];
    groups_[g].counter.expected = group_sizes[g];
    if (nodes_[group_nodes[g]].expected++ == 0) all_.expected++;
  }
}

void Barrier::wait(int group, bool spin) {
  Group& mine = groups_[group];
  const uint32_t seen = mine.gate.generation();
  if (mine.counter.is_last() && nodes_[mine.node].is_last() && all_.is_last()) {
    // The next round cannot end before this worker arrives again, so each gate opens exactly once a round.
    for (Group& each : groups_) each.gate.open();
  } else {
    mine.gate.wait(seen, spin);
  }
}

void Barrier::wait_in_group(int group, bool spin) {
  Group& mine = groups_[group];
  const uint32_t seen = mine.inner_gate.generation();
  mine.counter.is_last() ? mine.inner_gate.open() : mine.inner_gate.wait(seen, spin);
}

}  // namespace pl
