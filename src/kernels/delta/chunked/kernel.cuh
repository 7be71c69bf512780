// The delta rule for Hopper, 16 tokens at a time. With G the running sum of the chunk's log decays,
// n the keys' norm factors, and S the state (values by keys) at the chunk's start:
//
//   A_ij = beta_i n_i^2 sum_d k_id k_jd e^(G_id - G_jd)   for j < i
//   P_ij = sum_d q_id k_jd e^(G_id - G_jd)                for j <= i
//   T    = (I + A)^-1 diag(n beta)
//   W    = T diag(n) (K e^G)
//   U    = T V - W S^T
//   O    = (Q e^G) S^T + P U                              then the queries' norm and scale
//   S   <- S e^G_end + U^T (K e^(G_end - G))
//
//   warps 0 to 7    state      16 rows of S each: the last three lines   scanner.cuh
//   warps 8 to 15   preparing  a chunk each: loads, the rest, stores     preparer.cuh
//
//   barrier      arrivals                     waiters              protects
//   landed       a preparer and its bytes     the same preparer    the raw tiles
//   ring.full    that preparer and v's bytes  state warps          the prepared chunk
//   ring.empty   state warps                  the next preparer    the output, and the free slot
#pragma once

#include "arch/launch.cuh"
#include "arch/sm80/thread.cuh"
#include "arch/sm90/barrier.cuh"
#include "arch/sm90/thread.cuh"
#include "core/delta_problem.h"
#include "core/half.h"
#include "foveal/tensor.h"
#include "kernels/delta/chunked/channel_decay.cuh"
#include "kernels/delta/chunked/item.cuh"
#include "kernels/delta/chunked/params.h"
#include "kernels/delta/chunked/preparer.cuh"
#include "kernels/delta/chunked/scanner.cuh"
#include "kernels/delta/chunked/storage.cuh"
#include "kernels/delta/sequences.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::delta::chunked {

template <class Shared>
FOVEAL_DEVICE void set_up(const DeltaProblem& problem, Shared& shared, const Item& item) {
  const int thread = arch::thread_index();
  if (thread == kThreads - 1) {
    shared.ring.init(item.state_warpgroups() * tile::kWarpgroupWarps);
    for (arch::Barrier& landed : shared.landed) arch::init_barrier(landed, 1);
    arch::publish_barriers();
  }
  if (Shared::kPerChannel && thread < Shared::kKeyDim) {
    const DeltaGate& gate = problem.gate;
    const float bias = thread < problem.key_dim ? gate_bias(gate, item.head, thread) : 0;
    shared.gate_bias[thread / 32][thread % 8].elements[thread / 8 % 4] =
        bias * gate_input_scale(gate, gate_rate(gate, item.head));
  }
  arch::sync_block();
}

template <class Shared>
FOVEAL_KERNEL(kThreads, 1)
void chunked_kernel(const FOVEAL_GRID_CONSTANT Params params) {
  constexpr int kStateRegisters = Shared::kPerChannel ? 152 : 160;  // the preparers get the rest

  auto& shared = arch::shared_storage<Shared>();
  if (params.pass == Pass::opening) arch::allow_next_kernel();
  const Item item(params);
  set_up(params.problem, shared, item);

  const int warp = tile::warp_index();
  if (warp < kStateWarps) {
    arch::grow_registers<kStateRegisters>();
    if (item.first_piece == 0 && arch::thread_index() < item.values) {
      clear_unowned_rows(params.problem, item.head, item.first_value + arch::thread_index(),
                         item.sequence, params.problem.sequences);
    }
    if (warp / tile::kWarpgroupWarps < item.state_warpgroups())
      Scanner<Shared>(params, shared, item, warp).run();
  } else {
    arch::shrink_registers<256 - kStateRegisters>();
    Preparer<Shared>(params, shared, item).run(warp - kStateWarps);
  }
}

template <class Shared>
void launch_kernel(const Params& params, void* stream) {
  static_assert(sizeof(Shared) <= 227 * 1024, "more shared memory than a Hopper block may have");
  const int blocks = params.problem.sequences * params.problem.value_heads * params.head_blocks;
  arch::launch<chunked_kernel<Shared>>({.blocks = blocks,
                                        .threads = kThreads,
                                        .shared_bytes = sizeof(Shared),
                                        .overlap_previous = params.pass == Pass::closing},
                                       stream, params);
}

template <bool PerChannel>
void launch_pass(const Params& params, void* stream) {
  const auto with_type = [&]<class T>(T) {
    if (params.problem.key_dim <= 64)
      return launch_kernel<Storage<T, 64, PerChannel>>(params, stream);
    launch_kernel<Storage<T, kMaxKeyDim, PerChannel>>(params, stream);
  };
  params.problem.q.dtype == DType::float16 ? with_type(Half{}) : with_type(BFloat16{});
}

}  // namespace foveal::gpu::delta::chunked
