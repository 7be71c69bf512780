// Chains a sequence's segments in fp32: the state before a slice is S F + Z, with S the state at
// its segment's start. Rows of the state never mix, so a block takes a few through every slice.
#include "arch/launch.cuh"
#include "arch/sm80/math.cuh"
#include "arch/sm80/memory.cuh"
#include "arch/sm80/overlap.cuh"
#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "core/delta_problem.h"
#include "kernels/delta/chunked/params.h"

namespace foveal::gpu::delta::chunked {
namespace {

constexpr int kParts = 4;  // of each sum over keys, so that a thread's loads all fly at once
constexpr int kPartKeys = kMaxKeyDim / kParts;
constexpr int kComposeThreads = kParts * kMaxKeyDim;

struct ComposeParams {
  StatePool starts;
  StatePool transitions;
  Cut cut;
  int heads;
  int key_dim;
  int value_dim;
};

template <int BlockRows>
struct alignas(16) ComposeStorage {
  float state[BlockRows][kMaxKeyDim];
  float partial[kParts][BlockRows][kMaxKeyDim];

  [[nodiscard]] FOVEAL_DEVICE float total(int row, int key) const {
    float sum = 0;
#pragma unroll
    for (int part = 0; part < kParts; ++part) sum += partial[part][row][key];
    return sum;
  }
};

template <int BlockRows>
FOVEAL_KERNEL(kComposeThreads, 2)
void compose_kernel(const ComposeParams params) {
  constexpr int kOwnRows = BlockRows / kParts;
  auto& shared = arch::shared_storage<ComposeStorage<BlockRows>>();
  const int row_blocks = ceil_div(params.value_dim, BlockRows);
  const int head = arch::block_index() / row_blocks % params.heads;
  const int first_slot =
      arch::block_index() / row_blocks / params.heads * params.cut.later_slices();
  const int key = arch::thread_index() % kMaxKeyDim;
  const int part = arch::thread_index() / kMaxKeyDim;
  const int first_block_row = arch::block_index() % row_blocks * BlockRows;
  const int first_row = first_block_row + part * kOwnRows;
  const auto inside = [&](int row) {
    return key < params.key_dim && first_row + row < params.value_dim;
  };

  const auto own_rows = [&](int slice) {
    return static_cast<float*>(params.starts.data) +
           params.starts.offset(first_slot + slice, head, first_row, key);
  };
  float column[kPartKeys] = {};
  float next_rows[kOwnRows] = {};
  const auto fetch = [&](int slice) {
    if (slice == params.cut.later_slices() || key >= params.key_dim) return;
#pragma unroll
    for (int row = 0; row < kOwnRows; ++row) {
      if (inside(row)) next_rows[row] = own_rows(slice)[row * params.key_dim];
    }
    const float* element =
        static_cast<const float*>(params.transitions.data) +
        params.transitions.offset(first_slot + slice, head, part * kPartKeys, key);
#pragma unroll
    for (int i = 0; i < kPartKeys; ++i, element += params.key_dim) {
      if (part * kPartKeys + i < params.key_dim) column[i] = *element;
    }
  };

  arch::allow_next_kernel();
  arch::wait_for_previous_kernel();
  fetch(1);
  // The opening pass has pushed its earlier results out of L2. The head's blocks share the
  // fetching.
  for (int slice = 2 + part; slice < params.cut.later_slices(); slice += kParts) {
    constexpr int kLineFloats = 32;
    const int element = first_block_row * params.key_dim + key * kLineFloats;
    const auto prefetch = [&](const StatePool& pool) {
      if (key * kLineFloats >= BlockRows * params.key_dim || element >= pool.head_stride) return;
      arch::prefetch_global(static_cast<const float*>(pool.data) +
                            pool.offset(first_slot + slice, head) + element);
    };
    prefetch(params.starts);
    prefetch(params.transitions);
  }
#pragma unroll
  for (int row = 0; row < kOwnRows; ++row) {
    shared.state[part * kOwnRows + row][key] = inside(row) ? own_rows(0)[row * params.key_dim] : 0;
  }
  for (int slice = 1; slice < params.cut.later_slices(); ++slice) {
    arch::sync_block();
#pragma unroll
    for (int row = 0; row < BlockRows; ++row) {
      float sum = row / kOwnRows == part ? next_rows[row % kOwnRows] : 0;
#pragma unroll
      for (int i = 0; i < kPartKeys; ++i)
        sum = arch::fma(shared.state[row][part * kPartKeys + i], column[i], sum);
      shared.partial[part][row][key] = sum;
    }
    fetch(slice + 1);
    arch::sync_block();
#pragma unroll
    for (int row = 0; row < kOwnRows; ++row) {
      if (!inside(row)) continue;
      const float sum = shared.total(part * kOwnRows + row, key);
      own_rows(slice)[row * params.key_dim] = sum;
      if (slice % params.cut.segment_slices == 0) shared.state[part * kOwnRows + row][key] = sum;
    }
  }
}

template <int BlockRows>
void launch_rows(const Params& params, void* stream) {
  const DeltaProblem& problem = params.problem;
  arch::launch<compose_kernel<BlockRows>>(
      {.blocks = problem.sequences * problem.value_heads * ceil_div(problem.value_dim, BlockRows),
       .threads = kComposeThreads,
       .shared_bytes = sizeof(ComposeStorage<BlockRows>),
       .overlap_previous = true},
      stream,
      ComposeParams{params.starts, params.transitions, params.cut, problem.value_heads,
                    problem.key_dim, problem.value_dim});
}

}  // namespace

// Each block reads the whole of F, so blocks take more rows once there are enough to fill the card.
void launch_compose(const Params& params, void* stream) {
  const bool many_heads = params.problem.sequences * params.problem.value_heads > 16;
  many_heads ? launch_rows<16>(params, stream) : launch_rows<8>(params, stream);
}

}  // namespace foveal::gpu::delta::chunked
