// Waiting: a gate that spins briefly and then sleeps, and a barrier that is a tree of such gates.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <vector>

namespace pl {

// Two cache lines, since the hardware fetches them in pairs.
constexpr size_t kApart = 128;

class alignas(kApart) Gate {
 public:
  uint32_t generation() const { return generation_.load(std::memory_order_acquire); }
  void wait(uint32_t seen, bool spin);  // until the generation is no longer `seen`
  void open();

 private:
  std::atomic<uint32_t> generation_{0}, sleepers_{0};
};

// Arrivals are counted by L3 group, then by node, then globally, so a counter's cache line seldom travels far.
// Each group waits at its own gate.
class Barrier {
 public:
  // For each group: its node, and how many workers it has.
  Barrier(const std::vector<int>& group_nodes, const std::vector<int>& group_sizes, int nodes);
  void wait(int group, bool spin);
  void wait_in_group(int group, bool spin);

 private:
  struct alignas(kApart) Counter {
    std::atomic<int> arrived{0};
    int expected = 0;
    bool is_last();
  };
  struct Group {
    Counter counter;
    Gate gate, inner_gate;
    int node = 0;
  };

  std::vector<Group> groups_;
  std::vector<Counter> nodes_;
  Counter all_;
};

}  // namespace pl
