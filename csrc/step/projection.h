// A phase of matmuls. Each node multiplies its own rows of every job.
#pragma once

#include "step/step.h"

namespace pl::PL_ISA {

class Projection {
 public:
  explicit Projection(Step& step) : step_(step), jobs_(step.mine.jobs) {}

  // A job over all columns of expert 0, with the group of tokens still to be set.
  static Job job(Job::Ending ending, const pl_matrix* matrix, Rows out, float parameter = 1);

  void add(const Job& job) { jobs_[count_++] = job; }
  // The same job for each group of stage.inputs within the first `rows`.
  void add_groups(Job job, int rows);

  // For jobs with separate outputs. Ends the phase.
  void run(int phase);
  // For kAccumulate jobs with one output. A worker owns some of its columns, zeroes them in the first `rows`, and adds
  // the jobs in their order. Ends the phase.
  void run_summed(int phase, int rows);

 private:
  struct Task {
    const Job* job = nullptr;
    bool up;  // the second half of a kGatedSilu job
    int panel, count;

    const Weights& weights() const { return up ? job->up : job->weights; }
  };

  int panels_at_once(int64_t panels) const;
  void submit(const Job& job, Span panels);
  void advance(Task next);
  Panels source(const Task& task) const;
  Activations inputs(const Task& task);
  void finish(const Task& task) const;

  Step& step_;
  Job* const jobs_;
  int count_ = 0;
  pl_tally* tally_ = nullptr;
  Task pending_;  // runs when the next one is known, so that it can fetch that one's weights
  const Job* gathered_[2] = {};
};

}  // namespace pl::PL_ISA
