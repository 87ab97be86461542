// The persistent pinned workers. A job runs on one team of them; the calling thread is the first of every team.
#pragma once

#include <memory>
#include <thread>

#include "api.h"
#include "runtime/barrier.h"
#include "runtime/memory.h"

namespace pl {

struct alignas(kApart) Queue {
  std::atomic<int64_t> tickets{0};
};

// One thread's view of the team that it is running in.
struct alignas(kApart) Worker {
  int seat;
  int rank, team_size;  // ranks ascend by node, then by L3 group
  int node, node_rank, node_size;
  int group, group_rank, group_size;
  int group_seat;  // of the first in the group
  bool spin;
  Barrier* barrier;
  Queue* queue;          // of its node
  int64_t first_ticket;  // of the current pass over the queue

  void wait_for_team() { barrier->wait(group, spin); }
  void wait_for_group() { barrier->wait_in_group(group, spin); }

  // Calls visit(i) for each i below `count`, on whichever worker of the node is free. All of them must call it,
  // and a barrier must separate two calls.
  template <class Visit>
  void drain(int count, Visit visit) {
    for (int64_t i; (i = queue->tickets.fetch_add(1, std::memory_order_relaxed) - first_ticket) < count;) visit(int(i));
    first_ticket += count + node_size;
  }
};

}  // namespace pl

struct pl_pool {
 public:
  pl_pool(std::vector<pl_seat> seats, std::vector<int32_t> node_ids, bool spin);
  ~pl_pool();

  int size() const { return int(seats_.size()); }
  int node_of(int seat) const { return seats_[seat].node; }
  int largest_team() const { return teams_[1].size > teams_[0].size; }
  int pin_error() const { return pin_error_; }
  int bind_error() const { return bind_error_; }

  void pin(int seat);
  pl::Region allocate(int node, size_t bytes);  // node -1: interleaved

  // Calls job(worker) on every member of the team, and returns when all have finished.
  template <class Job>
  void run(int team, Job job) {
    run(team, [](void* context, pl::Worker& worker) { (*static_cast<Job*>(context))(worker); }, &job);
  }

 private:
  using Function = void (*)(void*, pl::Worker&);
  struct Team {
    int size = 0;
    std::unique_ptr<pl::Barrier> barrier;
    std::vector<pl::Queue> queues;
    std::vector<pl::Worker> workers;  // by seat
  };

  void form_team(int team, bool spin);
  void run(int team, Function function, void* context);
  void work(int seat);
  void serve(int seat, bool spin);
  void stop();

  std::vector<pl_seat> seats_;
  std::vector<int32_t> node_ids_;
  Team teams_[PL_TEAMS];
  // One gate for each set of teams, so that a worker sleeps through the jobs of a team that it is not in.
  pl::Gate gates_[1 << PL_TEAMS];
  std::vector<std::thread> threads_;
  std::atomic<int> pin_error_{0}, bind_error_{0};
  Function function_ = nullptr;  // null tells the workers to end
  void* context_ = nullptr;
  int team_ = 0;
};
