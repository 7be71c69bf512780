// The one-pass consumers' schedule. With wide heads its limit is shared memory's bandwidth, and
// with narrow ones the latency of a warpgroup's own instructions.
//
// They take turns on the tensor cores. A turn is the step before's d_q, this step's d_v and d_k,
// and the next step's scores. d_q needs both warpgroups' dS, which is why it is late: a turn writes
// one buffer of dS, and reads the other.
#pragma once

#include "arch/sm80/thread.cuh"
#include "arch/sm90/memory.cuh"
#include "arch/sm90/wgmma.cuh"
#include "kernels/backward/sm90/geometry.h"
#include "kernels/backward/sm90/key_rows.cuh"
#include "kernels/backward/sm90/one_pass_storage.cuh"
#include "kernels/backward/sm90/pair_address.cuh"
#include "kernels/backward/sm90/params.h"
#include "kernels/backward/sm90/query_share.cuh"
#include "kernels/backward/sm90/scores.cuh"
#include "kernels/backward/sm90/step_bias.cuh"
#include "tile/products.cuh"
#include "tile/ring.cuh"
#include "tile/turns.cuh"

namespace foveal::gpu::backward::sm90 {

template <class Shared>
class TurnSchedule {
 public:
  FOVEAL_DEVICE TurnSchedule(const OnePassParams& params, Shared& shared, QueryShare<Shared>& d_q)
      : params_(params), shared_(shared), d_q_(d_q), turns_(d_q.warpgroup(), true) {}

  // Takes the item's steps, releases its keys and stores their gradients.
  FOVEAL_DEVICE void take(const KeyItem& item, tile::RingCursor<Shared::kOwnSlots> own_at) {
    own_slot_ = Shared::kOwnSlots > 1 ? own_at.slot : 0;
    const OwnTile& own = item.tiles[d_q_.warpgroup()];
    Keys keys(shared_.own[own_slot_][d_q_.warpgroup()]);
    Products products;
    Sums spare{};
    Sums& sums = sums_in(products, spare);
    take_steps(keys, products, sums, own);

    const Source place = item.place;
    const OwnRows rows = own.rows;
    // The store fills the wait for the last turn, unless the next keys are waiting for room.
    if constexpr (Shared::kOwnSlots > 1) keys.store(params_, place, rows, true);
    await_turn_for_d_q(sums);
    tile::await_product<0>(sums);
    turns_.pass();
    shared_.own_ring.release(own_at);
    d_q_.deliver(sums);
    if constexpr (Shared::kOwnSlots == 1) keys.store(params_, place, rows, true);
  }

 private:
  using T = typename Shared::Element;
  using Keys = KeyRows<T, Shared::kHeadDim, Shared::kGeneral>;
  using Bias = StepBias<T, Shared::kGeneral && Shared::kNarrow>;
  using Share = QueryShare<Shared>;
  using Sums = typename Share::Sums;
  using Cursor = tile::RingCursor<Shared::kSlots>;

  [[nodiscard]] FOVEAL_DEVICE PairAddress step_at(Cursor at) const {
    return PairAddress(shared_.slots[at.slot]);
  }

  // The widest d_q needs the scores' registers, which ptxas does not see while products run.
  FOVEAL_DEVICE static Sums& sums_in(Products& products, Sums& spare) {
    if constexpr (Share::kResumes) {
      return spare;
    } else {
      return products.scores;
    }
  }

  // Leaves the last step's d_q to do.
  FOVEAL_DEVICE void take_steps(Keys& keys, Products& products, Sums& sums, const OwnTile& own) {
    Cursor at = cursor_.take();
    shared_.ring.wait_full(at);
    keys.start_scores(products, step_at(at));
    keys.start_d_weights(products, step_at(at));
    const StepView first{shared_.notes[at.slot], own, d_q_.warpgroup()};
    keys.weigh(products, params_, first, Bias(params_.meetings, first));
    bool has_d_q = false;  // the first turn's is of no step
    for (bool last = first.is(Note::kLast); !last; has_d_q = true) {
      const Cursor next = cursor_.take();
      const PairAddress next_step = step_at(next);
      keys.locate(next.slot);
      shared_.ring.wait_full(next);
      start_turn(keys, sums, at);
      if constexpr (!Share::kResumes) {
        tile::await_product<1>(sums);
        if (has_d_q) d_q_.deliver(sums);
      }
      keys.start_scores(products, next_step);
      // The turn's fence would wait for the bias, so that comes after it.
      const StepView view{shared_.notes[next.slot], own, d_q_.warpgroup()};
      const Bias bias(params_.meetings, view);
      arch::wgmma_wait<1>();
      turns_.pass();
      keys.pin();
      keys.start_d_weights(products, next_step);
      shared_.ring.release(at);
      at = next;
      if constexpr (Share::kResumes) {
        tile::pin(sums);
        if (has_d_q) d_q_.deliver(sums);
        d_q_.resume(sums);
      }
      keys.weigh(products, params_, view, bias);
      last = view.is(Note::kLast);
    }
    start_turn(keys, sums, at);
    tile::await_product<1>(sums);
    turns_.pass();
    if (has_d_q) d_q_.deliver(sums);
    arch::wgmma_wait<0>();
    keys.pin();
    shared_.ring.release(at);
    d_q_.resume(sums);
  }

  // Leaves d_q, and then d_k and d_v, running.
  FOVEAL_DEVICE void start_turn(Keys& keys, Sums& sums, Cursor at) {
    const PairAddress step = step_at(at);
    await_turn_for_d_q(sums);
    written_ ^= 1;
    d_q_.write_d_scores(written_, keys.d_scores());
    keys.start_sums(step);
    arch::fence_async_proxy();
  }

  FOVEAL_DEVICE void await_turn_for_d_q(Sums& sums) {
    const auto operands = d_q_.operands(written_, own_slot_);
    turns_.await();
    if constexpr (Share::kResumes) tile::pin(sums);
    arch::wgmma_fence();
    Share::multiply(sums, operands);
    arch::wgmma_commit();
  }

  const OnePassParams& params_;
  Shared& shared_;
  Share& d_q_;
  tile::Turns<kItemTiles> turns_;
  Cursor cursor_;
  int own_slot_ = 0;
  int written_ = 0;  // the dS that the last turn wrote
};

}  // namespace foveal::gpu::backward::sm90
