// The backward pass in seven products and no atomics, for block patterns and for results that
// repeat. A block owns a tile of keys and finds d_k and d_v, or a tile of queries and finds d_q.
// Each has its own list of the other side's tiles, and two blocks share an SM's tensor cores.
// With heads over 128 a block fills its SM, and d_v has a second warpgroup: eight products.
//
//   warp 0       loader    follows the pattern, packs short tiles  two_pass_loader.cuh
//   warpgroup 1  consumer  products, weights and the result        key_rows.cuh, query_rows.cuh
//
//   barrier     arrivals                       waiters   protects
//   ring.full   loader, twice, and its bytes   consumer  slots, notes
//   ring.empty  consumer warps                 loader
//   landed      loader and its bytes           loader    a slot that must be scrubbed
#pragma once

#include "arch/launch.cuh"
#include "arch/sm80/thread.cuh"
#include "arch/sm90/barrier.cuh"
#include "arch/sm90/memory.cuh"
#include "arch/sm90/thread.cuh"
#include "arch/sm90/wgmma.cuh"
#include "core/half.h"
#include "foveal/tensor.h"
#include "kernels/backward/sm90/key_rows.cuh"
#include "kernels/backward/sm90/pair_address.cuh"
#include "kernels/backward/sm90/params.h"
#include "kernels/backward/sm90/query_rows.cuh"
#include "kernels/backward/sm90/scores.cuh"
#include "kernels/backward/sm90/steps.cuh"
#include "kernels/backward/sm90/two_pass_loader.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::backward::sm90 {

// A step's sums and the next step's products go to the tensor cores together.
template <class Cursor, class Shared, class Own>
FOVEAL_DEVICE void consume(const Params& params, Shared& shared, Own own) {
  Cursor cursor;
  auto at = cursor.take();
  Products products;
  const auto weigh = [&] {
    const StepView view{shared.notes[at.slot], shared.own, 0};
    own.weigh(products, params, view);
    return view.is(Note::kLast);
  };

  PairAddress step(shared.slots[at.slot]);
  shared.ring.wait_full(at);
  own.start_scores(products, step);
  own.start_d_weights(products, step);
  for (bool last = weigh(); !last; last = weigh()) {
    const auto next = cursor.take();
    const PairAddress next_step(shared.slots[next.slot]);
    own.locate(next.slot);
    own.start_sums(step);
    shared.ring.wait_full(next);
    own.start_scores(products, next_step);
    arch::wgmma_wait<1>();
    own.pin();
    own.start_d_weights(products, next_step);
    shared.ring.release(at);
    at = next;
    step = next_step;
  }
  own.start_sums(step);
  arch::wgmma_wait<0>();
  own.pin();
  own.store(params, Source{shared.place}, shared.own.rows, false);
}

template <class Shared>
FOVEAL_KERNEL(Shared::kThreads, Shared::kWide ? 1 : 2)
void two_pass_kernel(const FOVEAL_GRID_CONSTANT TwoPassParams params) {
  using T = typename Shared::Element;
  auto& shared = arch::shared_storage<Shared>();
  const int query_item = arch::block_index() - params.key_items;
  const int consumers = Shared::kWide && query_item < 0 ? 2 : 1;
  if (arch::thread_index() == 0) {
    shared.ring.init(consumers * tile::kWarpgroupWarps, 2);
    arch::init_barrier(shared.landed, 1);
    arch::publish_barriers();
  }
  arch::sync_block();
  arch::wait_for_previous_kernel();

  const int warp = tile::warp_index();
  if (warp < tile::kWarpgroupWarps) {
    arch::shrink_registers<24>();
    if (warp > 0) return;
    if (query_item < 0) {
      TwoPassLoader<Shared, true>(params, shared).run(arch::block_index());
    } else {
      TwoPassLoader<Shared, false>(params, shared).run(query_item);
    }
    return;
  }

  arch::grow_registers<232>();
  const bool first_consumer = warp < 2 * tile::kWarpgroupWarps;
  if (!first_consumer && consumers == 1) return;
  const typename StepCursor<Shared, true>::Place own_at{Shared::kSlots - 1, 0};
  auto& own = shared.slots[own_at.slot];
  shared.ring.wait_full(own_at);
  constexpr int kHeadDim = Shared::kHeadDim;
  using KeyCursor = StepCursor<Shared, true>;
  if (query_item >= 0) {
    const QueryRows<T, kHeadDim, Shared::kGeneral> rows(own, shared.notes[own_at.slot]);
    // Otherwise the next copy can overtake those loads.
    arch::fence_async_proxy();
    shared.ring.release(own_at);
    consume<StepCursor<Shared, false>>(params, shared, rows);
  } else if constexpr (!Shared::kWide) {
    consume<KeyCursor>(params, shared, KeyRows<T, kHeadDim, Shared::kGeneral>(own));
  } else if (first_consumer) {
    consume<KeyCursor>(params, shared, KeyRows<T, kHeadDim, Shared::kGeneral, true, false>(own));
  } else {
    consume<KeyCursor>(params, shared, KeyRows<T, kHeadDim, Shared::kGeneral, false, true>(own));
  }
}

template <class Shared>
void launch_two_pass_kernel(const TwoPassParams& params, void* stream) {
  static_assert(sizeof(Shared) <= (Shared::kWide ? 227 : 113) * 1024);
  arch::launch<two_pass_kernel<Shared>>({.blocks = params.key_items + params.query_items,
                                         .threads = Shared::kThreads,
                                         .shared_bytes = sizeof(Shared),
                                         .overlap_previous = true},
                                        stream, params);
}

template <int HeadDim, bool General>
void launch_two_passes(const TwoPassParams& params, void* stream) {
  params.problem.q.dtype == DType::bfloat16
      ? launch_two_pass_kernel<TwoPassStorage<BFloat16, HeadDim, General>>(params, stream)
      : launch_two_pass_kernel<TwoPassStorage<Half, HeadDim, General>>(params, stream);
}

}  // namespace foveal::gpu::backward::sm90
