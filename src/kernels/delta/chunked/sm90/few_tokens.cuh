// A block whose sequence has only a few tokens, as the decoding requests of a mixed batch have,
// does not fill its pipeline. Each warpgroup acts as a block of the recurrent kernel instead.
//
// Such a block mostly waits for memory, so it takes twice the usual rows. That frees half of the
// task's blocks, which go first and bring the states into L2.
#pragma once

#include <algorithm>
#include <cstdint>

#include "arch/sm80/memory.cuh"
#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "core/delta_problem.h"
#include "core/views.h"
#include "foveal/tensor.h"
#include "kernels/common/delta_sequences.cuh"
#include "kernels/delta/chunked/item.cuh"
#include "kernels/delta/chunked/params.h"
#include "kernels/delta/chunked/plan.h"
#include "kernels/delta/chunked/sm90/params.h"
#include "kernels/delta/recurrent/access.h"
#include "kernels/delta/recurrent/config.h"
#include "kernels/delta/recurrent/state.cuh"
#include "kernels/delta/recurrent/step.cuh"
#include "kernels/delta/recurrent/token.cuh"

namespace foveal::gpu::delta::chunked::sm90 {

using FewTokensShape = RecurrentShape<kMostPairedKeys, 4>;
inline constexpr int kFewTokensGroups = 4;

struct FewTokensStorage {
  SharedToken<FewTokensShape> tokens[kFewTokensGroups][2];
};

FOVEAL_DEVICE bool has_few_tokens(const Params& params, const Task& task) {
  return task.sequence >= 0 && task.tokens.count <= params.plan.work.few_tokens &&
         task.chain.slices == 0 && task.half == Task::kAllRows;
}

FOVEAL_DEVICE void prefetch_state(const DeltaProblem& problem, int slot,
                                  const delta::Work<FewTokensShape>& work) {
  constexpr int kLineBytes = 128;
  const StatePool& pool = problem.initial_state;
  const int rows = std::min(problem.value_dim - work.first_row, int{FewTokensShape::kRows});
  const bool along_keys = pool.key_stride == 1;
  const int run = static_cast<int>(work.thread);
  if (slot == kNoSlot || run >= (along_keys ? rows : problem.key_dim)) return;
  const int bytes = size_of(pool.dtype);
  const std::int64_t first = pool.offset(slot, work.head, work.first_row) +
                             run * (along_keys ? pool.value_stride : pool.key_stride);
#pragma unroll 1
  for (int byte = 0; byte < (along_keys ? problem.key_dim : rows) * bytes; byte += kLineBytes)
    arch::prefetch_global(static_cast<const char*>(pool.data) + first * bytes + byte);
}

template <PoolAccess Access>
FOVEAL_DEVICE void step_through_tokens(const MappedParams& params, const Task& task,
                                       const delta::Work<FewTokensShape>& work,
                                       SharedToken<FewTokensShape> (&buffers)[2]) {
  const DeltaProblem& problem = params.problem;
  const TokenRange tokens = task.tokens;
  TokenReader<FewTokensShape> reader(problem, params.streams, work);
  if (tokens.count > 0) reader.request(tokens.first);
  StateTile<FewTokensShape, Access> state(problem, work);
  if (task.initial_slot != kNoSlot) state.load(problem.initial_state, task.initial_slot);
#pragma unroll 1
  for (int step = 0; step < tokens.count; ++step) {
    SharedToken<FewTokensShape>& token = buffers[step & 1];
    reader.publish(token);
    if (step + 1 < tokens.count) reader.request(tokens.first + step + 1);
    arch::sync_block();
    store_output(problem, params.streams.out, work, tokens.first + step,
                 advance(state, token, problem, work));
  }
  if (task.final_slot != kNoSlot) state.store(problem.final_state, task.final_slot);
}

FOVEAL_DEVICE void step_through_tokens(const MappedParams& params, const Task& task) {
  using Shape = FewTokensShape;
  const DeltaProblem& problem = params.problem;
  const int parts = problem.value_heads * ceil_div(problem.value_dim, int{Shape::kRows});
  const unsigned spare = params.plan.work.task_blocks - ceil_div(parts, int{kFewTokensGroups});
  const unsigned block = block_in_task(params);
  const unsigned group = static_cast<unsigned>(arch::thread_index()) / Shape::kThreads;
  const unsigned part = (block < spare ? block : block - spare) * kFewTokensGroups + group;
  const unsigned head = part % problem.value_heads;
  const delta::Work<Shape> work{
      .sequence = static_cast<unsigned>(task.sequence),
      .head = head,
      .key_head = static_cast<unsigned>(problem.key_head(static_cast<int>(head))),
      .first_row = static_cast<int>(part / problem.value_heads) * Shape::kRows,
      .thread = static_cast<unsigned>(arch::thread_index()) % Shape::kThreads};
  if (block < spare) return prefetch_state(problem, task.initial_slot, work);

  auto& buffers = arch::shared_storage<FewTokensStorage>().tokens[group];
  using enum PoolAccess;
  if (params.access == keys_32) {
    step_through_tokens<keys_32>(params, task, work, buffers);
  } else if (params.access == keys_16) {
    step_through_tokens<keys_16>(params, task, work, buffers);
  } else if (params.access == values_32) {
    step_through_tokens<values_32>(params, task, work, buffers);
  } else {
    step_through_tokens<values_16>(params, task, work, buffers);
  }
  const int row = work.first_row + static_cast<int>(work.thread);
  if (work.thread < Shape::kRows && row < problem.value_dim)
    clear_unowned_rows(problem, static_cast<int>(head), row, task.sequence, problem.sequences);
}

}  // namespace foveal::gpu::delta::chunked::sm90
