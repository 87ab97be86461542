#include "runtime/pool.h"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <cstdio>
#include <tuple>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace {

// Denormals are slow, and all workers must round alike whatever another library did to the calling thread.
struct FlushDenormals {
#ifdef __x86_64__
  const unsigned saved = _mm_getcsr();
  FlushDenormals() { _mm_setcsr(0x9fc0); }
  ~FlushDenormals() { _mm_setcsr(saved); }
#else
  FlushDenormals() {}
#endif
};

}  // namespace

pl_pool::pl_pool(std::vector<pl_seat> seats, std::vector<int32_t> node_ids, bool spin)
    : seats_(std::move(seats)), node_ids_(std::move(node_ids)) {
  for (int team = 0; team < PL_TEAMS; team++) form_team(team, spin);
  try {
    for (int seat = 1; seat < size(); seat++) threads_.emplace_back([this, seat, spin] { serve(seat, spin); });
  } catch (...) {
    stop();
    throw;
  }
  for (int team = 0; team < PL_TEAMS; team++) run(team, [](pl::Worker&) {});  // so that pin_error() is final
}

pl_pool::~pl_pool() { stop(); }

void pl_pool::stop() {
  function_ = nullptr;
  for (pl::Gate& gate : gates_) gate.open();
  for (std::thread& thread : threads_) thread.join();
}

void pl_pool::form_team(int index, bool spin) {
  std::vector<int> members, group_nodes, group_sizes, node_sizes(node_ids_.size());
  for (int seat = 0; seat < size(); seat++) {
    if (seats_[seat].teams >> index & 1) members.push_back(seat);
  }
  const auto place = [&](int seat) { return std::tie(seats_[seat].node, seats_[seat].group); };
  std::stable_sort(members.begin(), members.end(), [&](int a, int b) { return place(a) < place(b); });

  Team& team = teams_[index];
  team.size = int(members.size());
  team.queues = std::vector<pl::Queue>(node_ids_.size());
  team.workers.resize(size());
  for (int rank = 0; rank < team.size; rank++) {
    const int seat = members[rank], node = seats_[seat].node;
    if (rank == 0 || place(seat) != place(members[rank - 1])) group_nodes.push_back(node), group_sizes.push_back(0);
    pl::Worker& worker = team.workers[seat];
    worker.group_rank = group_sizes.back()++, worker.group_seat = members[rank - worker.group_rank];
    worker.seat = seat, worker.rank = rank, worker.team_size = team.size;
    worker.node = node, worker.node_rank = node_sizes[node]++, worker.group = int(group_sizes.size()) - 1;
    worker.spin = spin, worker.queue = &team.queues[node];
  }
  team.barrier = std::make_unique<pl::Barrier>(group_nodes, group_sizes, int(node_ids_.size()));
  for (const int seat : members) {
    pl::Worker& worker = team.workers[seat];
    worker.node_size = node_sizes[worker.node], worker.group_size = group_sizes[worker.group];
    worker.barrier = team.barrier.get();
  }
}

void pl_pool::pin(int seat) {
  const int cpu = seats_[seat].cpu;
  if (cpu < 0) return;
  std::vector<unsigned long> mask(cpu / 64 + 1);
  mask[cpu / 64] = 1ul << cpu % 64;
  if (sched_setaffinity(0, mask.size() * sizeof mask[0], reinterpret_cast<cpu_set_t*>(mask.data()))) pin_error_ = errno;
}

pl::Region pl_pool::allocate(int node, size_t bytes) {
  pl::Region region(bytes);
  if (region.data() && node_ids_[0] >= 0) {
    if (const int error = region.bind(node < 0 ? node_ids_ : std::vector{node_ids_[node]})) bind_error_ = error;
  }
  return region;
}

void pl_pool::run(int team, Function function, void* context) {
  function_ = function, context_ = context, team_ = team;
  for (int teams = 1; teams < 1 << PL_TEAMS; teams++) {
    if (teams >> team & 1) gates_[teams].open();
  }
  work(0);
}

void pl_pool::work(int seat) {
  const FlushDenormals guard;
  pl::Worker& worker = teams_[team_].workers[seat];
  // An unpinned worker could spin on the CPU of the one that it is waiting for.
  worker.spin &= !pin_error_.load(std::memory_order_relaxed);
  function_(context_, worker);
  worker.wait_for_team();
}

void pl_pool::serve(int seat, bool spin) {
  sigset_t signals;
  sigfillset(&signals);
  for (const int fault : {SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGPROF}) sigdelset(&signals, fault);
  pthread_sigmask(SIG_SETMASK, &signals, nullptr);
  char name[32];
  snprintf(name, sizeof name, "pyllama-%d", seat);
  pthread_setname_np(pthread_self(), name);
  pin(seat);
  pl::Gate& gate = gates_[seats_[seat].teams];
  for (uint32_t seen = 0;; seen++) {
    gate.wait(seen, spin && !pin_error_.load(std::memory_order_relaxed));
    if (!function_) return;
    work(seat);
  }
}
