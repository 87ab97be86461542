#include "step/task_runner.h"

#include <utility>

#include "kernels/gated_unit.h"
#include "runtime/guard.h"

namespace pl::PL_ISA {
namespace {

// Multiply-adds that a core does in the time in which it reads one byte from memory.
constexpr int kByteProductsPerRead = 20;
constexpr int kFloatProductsPerRead = 5;

constexpr int kFloatsPerLine = 16;

int columns_of(const Task& task) {
  return min(task.weights().matrix->columns, task.superblocks.end * kSuperblock) - task.superblocks.begin * kSuperblock;
}

float* output_row(const Job& job, int token) {
  const bool scattered = job.epilogue == Job::kAccumulate && job.routed_rows;
  return job.out[scattered ? job.routed_rows[token] : job.first + token];
}

VF with_bias(const float* products, const pl_matrix* matrix, int expert, int row) {
  if (!matrix->bias) return load<VF>(products);
  return load<VF>(products) + load<VF>(matrix->bias + size_t(expert) * matrix->bias_stride + row);
}

}  // namespace

int64_t superblock_cost(const pl_model& model, const Weights& weights, int tokens) {
  if (!weights.matrix) return 0;
  const int rows = 2 * model.panel_rows;
  const int64_t bytes = rows * weights.format->row_bytes(kSuperblock);
  const int64_t products = int64_t(tokens) * rows * kSuperblock;
  return max(bytes, products / (weights.format->input == kFloatInput ? kFloatProductsPerRead : kByteProductsPerRead));
}

Panels task_weights(const Task& task, int node) {
  if (!task.job) return {};
  const Weights& weights = task.weights();
  const int expert = task.job->expert;
  const uint8_t* start = weights.matrix->mapped
                             ? weights.matrix->mapped + weights.file_offset(expert, task.panels.begin)
                             : weights.panel(node, expert, task.panels.begin);
  Panels panels;
  const size_t skipped = weights.format->panel_offset(task.superblocks.begin * kSuperblock);
  panels.data = start + skipped;
  panels.stride = weights.panel_bytes;
  panels.bytes = weights.format->panel_bytes(columns_of(task));
  panels.count = task.panels.size();
  panels.heads = weights.heads_at - skipped;
  return panels;
}

void TaskRunner::submit(const Task& task) {
  spilled_tasks_ += task.spilled;
  const Task due = std::exchange(pending_, task);
  if (!due.job) return;
  count(due);
  if (!step_.worker.rehearsal) run(due, task);
}

void TaskRunner::count(const Task& task) const {
  const Weights& weights = task.weights();
  const int64_t rows = task.panels.size() * step_.model.panel_rows;
  const int columns = columns_of(task);
  const int64_t cost = superblock_cost(step_.model, weights, task.tokens.size()) * task.superblocks.size();
  step_.count(phase_, rows * weights.format->row_bytes(columns), 2 * rows * columns * task.tokens.size(),
              cost * task.panels.size() / 2);
}

void TaskRunner::run(const Task& task, const Task& next) {
  const Job& job = *task.job;
  const Weights& weights = task.weights();
  Panels panels = task_weights(task, step_.worker.node);
  if (weights.matrix->mapped) {
    PL_CHECK(panels.count * weights.panel_bytes <= step_.mine.repacked_bytes);
    for (int i = 0; i < panels.count; i++) {
      weights.repack_mapped(job.expert, task.panels.begin + i, step_.mine.repacked + i * weights.panel_bytes);
    }
    panels.data = step_.mine.repacked + weights.format->panel_offset(task.superblocks.begin * kSuperblock);
  }

  // The epilogue writes a cache line or two in each of many rows, which no hardware prefetcher foresees.
  const bool finishes = !task.spilled && task.ends_job();
  for (int token = task.tokens.begin; finishes && token < task.tokens.end; token++) {
    const float* out = output_row(job, token) + task.panels.begin * kLanes;
    for (int i = 0; i < panels.count * kLanes; i += kFloatsPerLine) __builtin_prefetch(out + i, 1, 2);
  }

  Products products = {step_.mine.products[task.up], false};
  if (task.spilled) products = {reserve_spill(task), task.superblocks.begin > 0};
  const Activations inputs = inputs_of(task).from(task.superblocks.begin, task.tokens.begin);
  multiply(*weights.format, panels, columns_of(task), inputs, task.tokens.size(), products,
           task_weights(next, step_.worker.node));
  if (finishes) apply_epilogue(task);
}

// A routed expert's tokens lie scattered over the step's inputs. They are copied together once for all its panels.
Activations TaskRunner::inputs_of(const Task& task) {
  const Job& job = *task.job;
  const InputKind kind = task.weights().format->input;
  if (!job.routed_rows || job.epilogue == Job::kAccumulate) return job.inputs->group(kind, job.first, job.group_size);
  if (job.tokens == 1) return job.inputs->token(kind, job.routed_rows[0]);

  const int slot = kind == job.weights.format->input ? 0 : 1;  // gate and up share a copy if they read the same kind
  const Activations gathered = {step_.mine.gathered[slot], kind, job.tokens};
  if (std::exchange(gathered_[slot], &job) == &job) return gathered;
  PL_CHECK(gathered.at(job.superblocks(), 0) <= gathered.data + step_.mine.gathered_bytes);
  for (int token = 0; token < job.tokens; token++) {
    const Activations scattered = job.inputs->token(kind, job.routed_rows[token]);
    for (int superblock = 0; superblock < job.superblocks(); superblock++) {
      const uint8_t* from = scattered.at(superblock, 0);
      uint8_t* to = gathered.at(superblock, token);
      for (size_t i = 0; i < kInputBytes[kind]; i += kVectorBytes) store(to + i, load<VI>(from + i));
    }
  }
  return gathered;
}

float* TaskRunner::reserve_spill(const Task& task) {
  const Spill& spill = step_.mine.spill;
  float* const products = spill.products + spill_products_;
  spill_products_ += size_t(task.spilled_parts()) * task.tokens.size() * kPair;
  PL_CHECK(spill_products_ <= spill.max_products && size_t(spill_records_) < spill.max_records);
  spill.records[spill_records_++] = {task, products};
  return products;
}

// The same additions, in the same order, that the matmul makes over a whole row.
void TaskRunner::add_spilled(const Spill::Record& record) {
  const Task& task = record.task;
  const int floats = task.tokens.size() * kPair;
  float* const sums = step_.mine.products[task.up];
  if (task.superblocks.begin == 0) {
    memcpy(sums, record.products, floats * sizeof(float));
  } else {
    for (const float* part = record.products; part < record.products + task.spilled_parts() * floats; part += floats) {
      for (int i = 0; i < floats; i += kLanes) store(sums + i, load<VF>(sums + i) + load<VF>(part + i));
    }
  }
  if (task.ends_job()) apply_epilogue(task);
}

void TaskRunner::apply_epilogue(const Task& task) const {
  const Job job = *task.job;  // a copy, which the compiler can keep in registers across the stores
  for (int token = task.tokens.begin; token < task.tokens.end; token++) {
    float* const out = output_row(job, token);
    for (int panel = task.panels.begin; panel < task.panels.end; panel++) {
      const int at = (token - task.tokens.begin) * kPair + (panel - task.panels.begin) * kLanes;
      const int row = panel * kLanes;
      const VF product = with_bias(step_.mine.products[0] + at, job.weights.matrix, job.expert, row);
      if (job.epilogue == Job::kStore) {
        store(out + row, product * job.parameter);
      } else if (job.epilogue == Job::kGated) {
        const VF up = with_bias(step_.mine.products[1] + at, job.up.matrix, job.expert, row);
        store(out + row, gated_unit(job.activation, product, up, job.parameter));
      } else {
        store(out + row, load<VF>(out + row) + product * (job.factors ? job.factors[token] : 1));
      }
    }
  }
}

}  // namespace pl::PL_ISA
