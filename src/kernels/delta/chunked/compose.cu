// Chains a sequence's segments in fp32: the state before a piece is S F + Z, with S the state at
// its segment's start. Rows of the state never mix, so a block takes a few through every piece.
#include "arch/launch.cuh"
#include "arch/sm80/math.cuh"
#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "core/delta_problem.h"
#include "kernels/delta/chunked/params.h"

namespace foveal::gpu::delta::chunked {
namespace {

constexpr int kRows = 16;
constexpr int kParts = 4;  // of each sum over keys, so that a thread's loads all fly at once
constexpr int kPartKeys = kMaxKeyDim / kParts;
constexpr int kOwnRows = kRows / kParts;
constexpr int kComposeThreads = kParts * kMaxKeyDim;

struct ComposeParams {
  StatePool starts;
  StatePool transitions;
  Cut cut;
  int heads;
  int key_dim;
  int value_dim;
};

struct alignas(16) ComposeStorage {
  float state[kRows][kMaxKeyDim];
  float partial[kParts][kRows][kMaxKeyDim];
};

FOVEAL_KERNEL(kComposeThreads, 1) void compose_kernel(const ComposeParams params) {
  auto& shared = arch::shared_storage<ComposeStorage>();
  const int row_blocks = ceil_div(params.value_dim, kRows);
  const int head = arch::block_index() / row_blocks % params.heads;
  const int first_slot =
      arch::block_index() / row_blocks / params.heads * params.cut.later_pieces();
  const int key = arch::thread_index() % kMaxKeyDim;
  const int part = arch::thread_index() / kMaxKeyDim;
  const int first_row = arch::block_index() % row_blocks * kRows + part * kOwnRows;
  const auto inside = [&](int row) {
    return key < params.key_dim && first_row + row < params.value_dim;
  };

  for (int piece = 0; piece < params.cut.later_pieces(); ++piece) {
    float* const own = static_cast<float*>(params.starts.data) +
                       params.starts.offset(first_slot + piece, head, first_row, key);
    float end[kOwnRows];
#pragma unroll
    for (int row = 0; row < kOwnRows; ++row) end[row] = inside(row) ? own[row * params.key_dim] : 0;

    if (piece > 0) {
      const float* const transition =
          static_cast<const float*>(params.transitions.data) +
          params.transitions.offset(first_slot + piece, head, part * kPartKeys, key);
      float column[kPartKeys];
#pragma unroll
      for (int i = 0; i < kPartKeys; ++i) {
        column[i] = key < params.key_dim && part * kPartKeys + i < params.key_dim
                        ? transition[i * params.key_dim]
                        : 0;
      }
      arch::sync_block();
#pragma unroll 4
      for (int row = 0; row < kRows; ++row) {
        float sum = 0;
#pragma unroll
        for (int i = 0; i < kPartKeys; ++i)
          sum = arch::fma(shared.state[row][part * kPartKeys + i], column[i], sum);
        shared.partial[part][row][key] = sum;
      }
      arch::sync_block();
#pragma unroll
      for (int row = 0; row < kOwnRows; ++row) {
#pragma unroll
        for (int other = 0; other < kParts; ++other)
          end[row] += shared.partial[other][part * kOwnRows + row][key];
        if (inside(row)) own[row * params.key_dim] = end[row];
      }
    }
    if (piece % params.cut.segment_pieces != 0) continue;
#pragma unroll
    for (int row = 0; row < kOwnRows; ++row) shared.state[part * kOwnRows + row][key] = end[row];
  }
}

}  // namespace

void launch_compose(const Params& params, void* stream) {
  const DeltaProblem& problem = params.problem;
  arch::launch<compose_kernel>(
      {.blocks = problem.sequences * problem.value_heads * ceil_div(problem.value_dim, kRows),
       .threads = kComposeThreads,
       .shared_bytes = sizeof(ComposeStorage)},
      stream,
      ComposeParams{params.starts, params.transitions, params.cut, problem.value_heads,
                    problem.key_dim, problem.value_dim});
}

}  // namespace foveal::gpu::delta::chunked
