// The delta rule token by token, with the state in registers:
//
//   S <- S diag(exp(g));   u = beta (v - S k);   out = scale (S q + (q . k) u);   S <- S + u k^T
//
// The rows of S never mix, so a block takes a few rows of one (sequence, head). Each of its threads
// prepares one channel of a token, and after one barrier all of them use the token. Two buffers
// take turns, so that barrier also shows that the token before last is no longer needed.
//
// Decoding is bound by memory: a block issues its loads together, and uses them only afterwards.
// An element of a state is read and written by one thread, which makes updates in place safe.
#include <algorithm>
#include <cstdint>
#include <limits>

#include "arch/launch.cuh"
#include "arch/runtime.h"
#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "core/delta_problem.h"
#include "core/fail.h"
#include "core/views.h"
#include "foveal/context.h"
#include "foveal/delta_rule.h"
#include "foveal/error.h"
#include "kernels/common/audit/delta.cuh"
#include "kernels/common/audit/log.h"
#include "kernels/common/delta_sequences.cuh"
#include "kernels/common/route.h"
#include "kernels/delta/launch.h"
#include "kernels/delta/prefetch.cuh"
#include "kernels/delta/recurrent/access.h"
#include "kernels/delta/recurrent/config.h"
#include "kernels/delta/recurrent/state.cuh"
#include "kernels/delta/recurrent/step.cuh"
#include "kernels/delta/recurrent/token.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::delta {
namespace {

struct RecurrentParams {
  Divisor head_blocks;
  Divisor value_heads;
  Divisor group_heads;
  Streams streams;
  DeltaProblem problem;
  audit::Log log;
  int state_blocks;  // the grid's first, which have a sequence
};

template <class Shape>
struct RecurrentStorage {
  SharedToken<Shape> tokens[2];
  int final_slots[Shape::kThreads];  // each thread's copy, for which the loop leaves no register
};

template <class Shape>
FOVEAL_DEVICE Work<Shape> work_of_thread(const RecurrentParams& params) {
  const int state = arch::block_index() / params.head_blocks;
  const auto part = static_cast<unsigned>(arch::block_index() % params.head_blocks);
  const auto sequence = static_cast<unsigned>(state / params.value_heads);
  const int value_head = state % params.value_heads;
  const auto head = static_cast<unsigned>(value_head);
  return {.sequence = sequence,
          .head = head,
          .key_head = static_cast<unsigned>(value_head / params.group_heads),
          .first_row = static_cast<int>(part) * Shape::kRows,
          .thread = static_cast<unsigned>(arch::thread_index())};
}

// All of them audit. Those of one more sequence clear the packed rows that belong to none.
template <class Shape, bool SavesStates>
FOVEAL_DEVICE void use_spare_block(const RecurrentParams& params, const Work<Shape>& work) {
  constexpr int kWarps = Shape::kThreads / tile::kWarpThreads;
  const DeltaProblem& problem = params.problem;
  audit::check<SavesStates>(
      problem, params.log,
      {(arch::block_index() - params.state_blocks) * kWarps + tile::warp_index(),
       (arch::block_count() - params.state_blocks) * kWarps});
  const int row = work.first_row + work.thread % Shape::kRows;
  if (static_cast<int>(work.sequence) > problem.sequences || row >= problem.value_dim) return;
  clear_unowned_rows(problem, work.head, row, work.thread / Shape::kRows,
                     Shape::kThreads / Shape::kRows);
}

template <class Shape, PoolAccess Access>
constexpr int kBlocksPerSm =
    (Access == PoolAccess::scattered ? kScatteredThreadsPerSm : kThreadsPerSm) / Shape::kThreads;

// With `SavesStates`, it also serves chunk_states and step_states.
template <class Shape, PoolAccess Access, bool SavesStates>
FOVEAL_KERNEL(Shape::kThreads, (kBlocksPerSm<Shape, Access>))
void recurrent_kernel(const FOVEAL_GRID_CONSTANT RecurrentParams params) {
  const DeltaProblem& problem = params.problem;
  const Work<Shape> work = work_of_thread<Shape>(params);
  const auto sequence = static_cast<int>(work.sequence);
  if (sequence >= problem.sequences) [[unlikely]] {
    return use_spare_block<Shape, SavesStates>(params, work);
  }

  if (problem.packed()) prefetch(problem.state_slots, sequence);
  if constexpr (SavesStates) {
    prefetch(problem.accepted_tokens, sequence);
    prefetch(problem.step_slots, sequence * problem.step_slots_sequence_stride);
  }
  TokenReader<Shape> reader(problem, params.streams, work);
  const TokenRange tokens = problem.tokens_of(sequence);
  if (tokens.count > 0) reader.request(tokens.first);
  const SequenceSlots slots = problem.slots_of(sequence);
  StateTile<Shape, Access> state(problem, work);
  if (slots.initial != kNoSlot) state.load(problem.initial_state, slots.initial);
  const bool saves_chunks = SavesStates && problem.chunk_states.present();
  std::int64_t chunk = saves_chunks ? first_chunk_of(problem, sequence) : 0;

  auto& shared = arch::shared_storage<RecurrentStorage<Shape>>();
  shared.final_slots[work.thread] = slots.final;
#pragma unroll 1
  for (int step = 0; step < tokens.count; ++step) {
    SharedToken<Shape>& token = shared.tokens[step & 1];
    reader.publish(token);
    if (step + 1 < tokens.count) reader.request(tokens.first + step + 1);
    arch::sync_block();

    if (saves_chunks && step % kDeltaChunkTokens == 0) {
      const int slot = problem.chunk_states.slot_or_none(chunk++);
      if (slot != kNoSlot) state.store(problem.chunk_states, slot);
    }
    store_output(problem, params.streams.out, work, tokens.first + step,
                 advance(state, token, problem, work));
    if (SavesStates && !slots.padding) {
      const int slot = problem.step_slot(sequence, step);
      if (slot != kNoSlot) state.store(problem.step_states, slot);
    }
  }
  const int final_slot = shared.final_slots[work.thread];
  if (final_slot != kNoSlot) state.store(problem.final_state, final_slot);
}

template <class Shape, PoolAccess Access>
void launch_instance(const arch::LaunchShape& grid, void* stream, const RecurrentParams& params) {
  // Scattered pools are too rare to earn a second instance.
  if constexpr (Access != PoolAccess::scattered) {
    if (!params.problem.wants_chunk_states && !params.problem.wants_step_states) {
      return arch::launch<recurrent_kernel<Shape, Access, false>>(grid, stream, params);
    }
  }
  arch::launch<recurrent_kernel<Shape, Access, true>>(grid, stream, params);
}

template <class Shape>
void launch(const DeltaProblem& problem, const audit::Log& log, void* stream) {
  const int head_blocks = ceil_div(problem.value_dim, Shape::kRows);
  const int audit_blocks =
      log.present() ? ceil_div(audit::warps_for(problem) * tile::kWarpThreads, Shape::kThreads) : 0;
  const std::int64_t states = std::int64_t{problem.sequences} * problem.value_heads;
  const int clearing_states = problem.packed() ? problem.value_heads : 0;
  const int most_states =
      (std::numeric_limits<int>::max() - audit_blocks) / head_blocks - clearing_states;
  if (states > most_states) {
    fail(ErrorKind::not_implemented, "sequences * value heads is ", states,
         "; the GPU takes at most ", most_states, " in one call");
  }
  const int state_blocks = static_cast<int>(states) * head_blocks;
  const arch::LaunchShape grid{
      .blocks = state_blocks + std::max(clearing_states * head_blocks, audit_blocks),
      .threads = Shape::kThreads,
      .shared_bytes = sizeof(RecurrentStorage<Shape>)};
  const RecurrentParams params{.head_blocks = Divisor(head_blocks),
                               .value_heads = Divisor(problem.value_heads),
                               .group_heads = Divisor(problem.value_heads / problem.heads),
                               .streams = streams_of(problem),
                               .problem = problem,
                               .log = log,
                               .state_blocks = state_blocks};
  switch (common_access(problem)) {
    case PoolAccess::keys_32:
      return launch_instance<Shape, PoolAccess::keys_32>(grid, stream, params);
    case PoolAccess::keys_16:
      return launch_instance<Shape, PoolAccess::keys_16>(grid, stream, params);
    case PoolAccess::values_32:
      return launch_instance<Shape, PoolAccess::values_32>(grid, stream, params);
    case PoolAccess::values_16:
      return launch_instance<Shape, PoolAccess::values_16>(grid, stream, params);
    case PoolAccess::scattered:
      return launch_instance<Shape, PoolAccess::scattered>(grid, stream, params);
  }
}

void launch_recurrent(const DeltaProblem& problem, const Call& call) {
  const audit::Log& log = call.log;
  const Context& context = call.context;
  if (problem.key_dim <= 64) return launch<RecurrentShape<64>>(problem, log, context.stream);
  if (problem.key_dim <= 128) return launch<RecurrentShape<128>>(problem, log, context.stream);
  launch<RecurrentShape<kMaxDeltaHeadSize>>(problem, log, context.stream);
}

using enum Needs;

}  // namespace

const Route<DeltaProblem> kRecurrent{"delta/recurrent",
                                     varlen | activations | channel_decay | state_slots |
                                         chunk_states | channel_beta | step_states | fp32,
                                     nullptr, launch_recurrent};

}  // namespace foveal::gpu::delta
