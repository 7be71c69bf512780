// The dense backward pass in five products. A block owns 128 keys and keeps d_k and d_v in
// registers, while queries stream past. Each step's d_q is added to fp32 sums in global memory.
//
//   warp 0              loader     draws work; loads keys and steps        one_pass_loader.cuh
//   warps 1 and 2       senders    add a warpgroup's staged d_q to the sums
//   warpgroups 1 and 2  consumers  64 keys each, and half of d_q's channels
//
// The consumers take turns on the tensor cores. A turn is the step before's d_q, this step's d_v
// and d_k, and the next step's scores. d_q needs both warpgroups' dS, which is why it is late.
// Shared memory's bandwidth is the limit.
//
//   barrier             arrivals                      waiters    protects
//   own_ring.full       loader and its bytes          consumers  own, item
//   own_ring.empty      consumer warps                loader
//   ring.full           loader, twice, and its bytes  consumers  slots, notes
//   ring.empty          consumer warps                loader
//   staged_rings.full   a warpgroup's warps           a sender   staged, errands
//   staged_rings.empty  a sender                      its warpgroup
//   turns               the other warpgroup           consumers  d_scores: a turn writes one, and
//                                                                reads the other
#pragma once

#include <cstdint>

#include "arch/launch.cuh"
#include "arch/sm80/thread.cuh"
#include "arch/sm90/barrier.cuh"
#include "arch/sm90/memory.cuh"
#include "arch/sm90/reduce.cuh"
#include "arch/sm90/thread.cuh"
#include "arch/sm90/tma.cuh"
#include "arch/sm90/wgmma.cuh"
#include "core/half.h"
#include "foveal/tensor.h"
#include "kernels/backward/sm90/geometry.h"
#include "kernels/backward/sm90/key_rows.cuh"
#include "kernels/backward/sm90/one_pass_loader.cuh"
#include "kernels/backward/sm90/one_pass_storage.cuh"
#include "kernels/backward/sm90/pair_address.cuh"
#include "kernels/backward/sm90/params.h"
#include "kernels/backward/sm90/scores.cuh"
#include "kernels/backward/sm90/steps.cuh"
#include "tile/fragments.cuh"
#include "tile/products.cuh"
#include "tile/ring.cuh"
#include "tile/shared_tile.cuh"
#include "tile/turns.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::backward::sm90 {

inline constexpr int kOnePassThreads = (1 + OnePassParams::kWarpgroups) * tile::kWarpgroupThreads;

template <class Shared>
class OnePassConsumer {
 public:
  FOVEAL_DEVICE OnePassConsumer(const OnePassParams& params, Shared& shared, int consumer_warp)
      : params_(params), shared_(shared), warp_(consumer_warp), turns_(warpgroup(), true) {}

  FOVEAL_DEVICE void run() {
    for (tile::RingCursor<1> cursor;;) {
      const auto own_at = cursor.take();
      shared_.own_ring.wait_full(own_at);
      if (tile::uniform(shared_.item.place.head) < 0) break;
      Keys keys(shared_.own[warpgroup()]);
      take_steps(keys);
      const Source place = shared_.item.place;
      const OwnRows rows = shared_.item.rows[warpgroup()];
      shared_.own_ring.release(own_at);
      keys.store(params_, place, rows);
    }
    staged_ring().wait_empty(staged_at_);
    hand_over();
  }

 private:
  using T = typename Shared::Element;
  using Keys = KeyRows<T, Shared::kHeadDim>;
  using Sums = tile::Accumulator<Shared::kSumChannels>;
  using Cursor = tile::RingCursor<Shared::kSlots>;

  [[nodiscard]] FOVEAL_DEVICE int warpgroup() const { return warp_ / tile::kWarpgroupWarps; }
  [[nodiscard]] FOVEAL_DEVICE auto& staged_ring() const {
    return shared_.staged_rings[warpgroup()];
  }

  [[nodiscard]] FOVEAL_DEVICE PairAddress step_at(Cursor at) const {
    return PairAddress(shared_.slots[at.slot]);
  }

  // A wide d_q needs the scores' registers, which ptxas does not see while products run.
  FOVEAL_DEVICE static Sums& sums_in(Products& products, Sums& spare) {
    if constexpr (Shared::kSumChannels == kTileTokens) {
      return products.scores;
    } else {
      return spare;
    }
  }

  FOVEAL_DEVICE void take_steps(Keys& keys) {
    Cursor at = cursor_.take();
    Products products;
    Sums spare;
    Sums& sums = sums_in(products, spare);
    shared_.ring.wait_full(at);
    keys.start_scores(products, step_at(at));
    keys.start_d_weights(products, step_at(at));
    const auto weigh = [&] {
      return weigh_step(keys, products, params_, shared_.notes[at.slot], warpgroup(),
                        shared_.item.rows[warpgroup()], shared_.item.band);
    };
    for (bool last = weigh(); !last; last = weigh()) {
      const Cursor next = cursor_.take();
      const PairAddress next_step = step_at(next);
      keys.locate(next.slot);
      shared_.ring.wait_full(next);
      start_turn(keys, sums, at);
      keys.start_scores(products, next_step);
      arch::wgmma_wait<1>();
      turns_.pass();
      keys.pin();
      keys.start_d_weights(products, next_step);
      shared_.ring.release(at);
      at = next;
    }
    start_turn(keys, sums, at);
    turns_.pass();
    arch::wgmma_wait<0>();
    keys.pin();
    shared_.ring.release(at);

    await_turn_for_d_q(sums);
    tile::await_product<0>(sums);
    turns_.pass();
    stage(sums);
  }

  // Leaves d_k and d_v running.
  FOVEAL_DEVICE void start_turn(Keys& keys, Sums& sums, Cursor at) {
    const PairAddress step = step_at(at);
    await_turn_for_d_q(sums);
    written_ ^= 1;
#pragma unroll
    for (int piece = 0; piece < kTilePieces; ++piece) {
      arch::store_matrices(shared_.d_scores[written_].fragment(warp_ * tile::kWarpRows, piece),
                           keys.weights().d_scores.steps[piece]);
    }
    keys.start_sums(step);
    arch::fence_async_proxy();
    tile::await_product<1>(sums);
    stage(sums);
  }

  FOVEAL_DEVICE void await_turn_for_d_q(Sums& sums) {
    using Pair = typename Shared::Pair;
    using Tile = typename Pair::Tile;
    // The second half of the channels is the next panel, or half a panel's row on.
    constexpr int kHalfBytes = (Tile::kPanels > 1 ? sizeof(Tile) : tile::kPanelBytes) / 2;
    const TileAddress d_scores(shared_.d_scores[written_]);
    const TileAddress k(shared_.own[0].scored,
                        warpgroup() * kHalfBytes + varying_zero(cursor_.slot));
    turns_.await();
    arch::wgmma_fence();
#pragma unroll
    for (int step = 0; step < Shared::kWarpgroups * kTilePieces; ++step) {
      arch::wgmma<T, Shared::kSumChannels, arch::Major::mn, arch::Major::mn>(
          sums.values, d_scores.row_step(step),
          k.after(step / kTilePieces * sizeof(Pair)).row_step(step % kTilePieces), step > 0);
    }
    arch::wgmma_commit();
  }

  FOVEAL_DEVICE void stage(const Sums& sums) {
    staged_ring().wait_empty(staged_at_.take());
    auto& staged = shared_.staged[warpgroup()][warp_ % tile::kWarpgroupWarps];
#pragma unroll
    for (int group = 0; group < Sums::kGroups; ++group) {
      const float* const values = sums.values + 4 * group;
      staged[group][tile::lane_index()] = {{values[0], values[1], values[2], values[3]}};
    }
    hand_over();
  }

  FOVEAL_DEVICE void hand_over() {
    arch::sync_warp();
    if (arch::elect_one()) arch::arrive(staged_ring().full[0]);
  }

  const OnePassParams& params_;
  Shared& shared_;
  int warp_;
  tile::Turns<Shared::kWarpgroups> turns_;
  Cursor cursor_;
  tile::RingCursor<1> staged_at_;
  int written_ = 0;  // the dS that the last turn wrote
};

// One thread. Its fence stands in for the consumers', which would hold up their turn.
template <class Shared>
FOVEAL_DEVICE void send_sums(Shared& shared, int warpgroup) {
  auto& ring = shared.staged_rings[warpgroup];
  auto& staged = shared.staged[warpgroup];
  for (unsigned done = 0;; ++done) {
    ring.wait_full({0, static_cast<int>(done % 2)});
    const Errand errand = shared.errands[done % Shared::kErrands];
    if (errand.is_end) return;
    if (errand.sums != nullptr) {
      arch::fence_async_proxy();
      arch::add_floats(errand.sums + warpgroup * (sizeof(staged) / sizeof(float)), &staged,
                       sizeof(staged));
      arch::commit_stores();
      arch::wait_for_store_sources();
    }
    arch::arrive(ring.empty[0]);
  }
}

template <class Shared>
FOVEAL_KERNEL(kOnePassThreads, 1)
void one_pass_kernel(const FOVEAL_GRID_CONSTANT OnePassParams params) {
  auto& shared = arch::shared_storage<Shared>();
  if (arch::thread_index() == 0) {
    shared.own_ring.init(Shared::kConsumerWarps);
    shared.ring.init(Shared::kConsumerWarps, 2);
    for (auto& ring : shared.staged_rings) ring.init(1, tile::kWarpgroupWarps);
    arch::publish_barriers();
  }
  arch::sync_block();
  arch::wait_for_previous_kernel();

  const int warp = tile::warp_index();
  if (warp < tile::kWarpgroupWarps) {
    arch::shrink_registers<40>();
    if (warp == 0) {
      OnePassLoader<Shared>(params, shared).run();
    } else if (warp <= Shared::kWarpgroups && arch::elect_one()) {
      send_sums(shared, warp - 1);
    }
  } else {
    arch::grow_registers<232>();
    OnePassConsumer<Shared>(params, shared, warp - tile::kWarpgroupWarps).run();
  }
}

template <class Shared>
void launch_one_pass_kernel(const OnePassParams& params, void* stream) {
  static_assert(sizeof(Shared) <= 227 * 1024, "more shared memory than a Hopper block may have");
  arch::launch<one_pass_kernel<Shared>>({.blocks = params.blocks,
                                         .threads = kOnePassThreads,
                                         .shared_bytes = sizeof(Shared),
                                         .overlap_previous = true},
                                        stream, params);
}

template <int HeadDim>
void launch_one_pass(const OnePassParams& params, void* stream) {
  params.problem.q.dtype == DType::bfloat16
      ? launch_one_pass_kernel<OnePassStorage<BFloat16, HeadDim>>(params, stream)
      : launch_one_pass_kernel<OnePassStorage<Half, HeadDim>>(params, stream);
}

}  // namespace foveal::gpu::backward::sm90
