// Plans the two steps of core/delta_scans.h. A task of the second takes the same tokens whatever
// the number of threads, and the parameters' terms are added in order, so results repeat.
#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "core/delta_scans.h"
#include "cpu/cpu.h"
#include "cpu/delta_tasks.h"
#include "cpu/kernels.h"
#include "cpu/scratch.h"
#include "cpu/thread_pool.h"

namespace foveal::cpu {
namespace {

// The arithmetic of the second step, for each token and element of a state.
constexpr double kTokenCost = 9;

// A sequence's own index is its slot in the states and in their gradients.
std::vector<DeltaSequence> plan_sequences(const DeltaProblem& problem) {
  std::vector<DeltaSequence> sequences;
  sequences.reserve(static_cast<std::size_t>(problem.sequences));
  for (int index = 0; index < problem.sequences; ++index) {
    sequences.push_back({.batch = problem.batch_of(index),
                         .tokens = problem.tokens_of(index),
                         .slots = {.initial = index, .final = index},
                         .first_chunk = first_checkpoint(problem, index),
                         .step_slots = nullptr});
  }
  return sequences;
}

struct Chunk {
  const DeltaSequence* sequence;
  int index;
};

std::vector<Chunk> chunks_of(const std::vector<DeltaSequence>& sequences) {
  std::vector<Chunk> chunks;
  for (const DeltaSequence& sequence : sequences) {
    for (int index = 0; index * kDeltaChunkTokens < sequence.tokens.count; ++index) {
      chunks.push_back({&sequence, index});
    }
  }
  return chunks;
}

// Each chunk's terms of a parameter's gradient, or nothing if that is not wanted.
class Terms {
 public:
  Terms(float* gradient, std::size_t chunks, std::size_t count)
      : gradient_(gradient), count_(count), terms_(gradient != nullptr ? chunks * count : 0) {}

  float* of(std::size_t chunk) { return gradient_ != nullptr ? &terms_[chunk * count_] : nullptr; }

  // Each `run` neighbouring terms make one number of the gradient.
  void add_up(std::size_t run) const {
    if (gradient_ == nullptr) return;
    std::vector<double> sums(count_ / run);
    for (std::size_t first = 0; first < terms_.size(); first += count_) {
      for (std::size_t term = 0; term < count_; ++term) sums[term / run] += terms_[first + term];
    }
    for (std::size_t i = 0; i < sums.size(); ++i) gradient_[i] = static_cast<float>(sums[i]);
  }

 private:
  float* gradient_;
  std::size_t count_;
  std::vector<float> terms_;
};

void run(const DeltaBackwardProblem& problem) {
  const Kernels& kernels = chosen_kernels();
  const DeltaProblem& forward = problem.forward;
  const std::vector<DeltaSequence> sequences = plan_sequences(forward);
  const std::vector<Chunk> chunks = chunks_of(sequences);

  std::vector<std::unique_ptr<float[]>> memory;
  const DeltaScans scans = allocate_scans(forward, [&](std::int64_t count) {
    return memory.emplace_back(std::make_unique_for_overwrite<float[]>(count)).get();
  });
  const auto gates = static_cast<std::size_t>(gate_width(forward));
  Terms a_log(problem.d_a_log, chunks.size(), forward.value_heads * gates);
  Terms dt_bias(problem.d_dt_bias, chunks.size(), forward.value_heads * gates);

  const auto workspace = [&] { return thread_workspace(kernels.delta_backward_workspace_bytes); };
  for_each_delta_task(forward, sequences, [&](const DeltaTask& task) {
    kernels.delta_scans(problem, scans, task, workspace());
  });

  const auto rows = static_cast<double>(value_rows(forward).rows());
  const int threads = threads_for(kTokenCost * rows * forward.value_dim * forward.key_dim);
  parallel_for(std::ssize(chunks) * forward.heads, threads, [&](std::int64_t index) {
    const auto chunk = static_cast<std::size_t>(index / forward.heads);
    const DeltaChunkTask task{.sequence = *chunks[chunk].sequence,
                              .chunk = chunks[chunk].index,
                              .key_head = static_cast<int>(index % forward.heads),
                              .a_log_terms = a_log.of(chunk),
                              .dt_bias_terms = dt_bias.of(chunk)};
    [[maybe_unused]] const FlushSubnormals flush;
    kernels.delta_gradients(problem, scans, task, workspace());
  });
  a_log.add_up(gates);
  dt_bias.add_up(1);

  clear_unowned_rows(forward, problem.d_q, forward.heads, forward.key_dim);
  clear_unowned_rows(forward, problem.d_k, forward.heads, forward.key_dim);
  clear_unowned_rows(forward, problem.d_v, forward.value_heads, forward.value_dim);
  clear_unowned_rows(forward, problem.d_g, forward.value_heads, gate_width(forward));
  clear_unowned_rows(forward, problem.d_beta, forward.value_heads, beta_width(forward));
}

}  // namespace

void delta_rule_backward(const DeltaBackwardProblem& problem) {
  with_scratch("delta_rule_backward", [&] { run(problem); });
}

}  // namespace foveal::cpu
