// A one-pass consumer's half of each step's d_q: its product, and where it goes.
#pragma once

#include "arch/sm80/thread.cuh"
#include "arch/sm90/memory.cuh"
#include "arch/sm90/reduce.cuh"
#include "arch/sm90/tma.cuh"
#include "arch/sm90/wgmma.cuh"
#include "core/views.h"
#include "kernels/backward/sm90/geometry.h"
#include "kernels/backward/sm90/one_pass_storage.cuh"
#include "kernels/backward/sm90/pair_address.cuh"
#include "kernels/backward/sm90/params.h"
#include "kernels/backward/sm90/results.cuh"
#include "kernels/backward/sm90/scores.cuh"
#include "tile/elements.cuh"
#include "tile/fragments.cuh"
#include "tile/ring.cuh"
#include "tile/shared_tile.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::backward::sm90 {

template <class Shared>
class QueryShare {
 public:
  using T = typename Shared::Element;
  using Sums = tile::Accumulator<Shared::kSumChannels>;

  // The widest d_q has no registers of its own to resume in, so its chains have only one item.
  static constexpr bool kResumes = Shared::kHeadDim < kMostPairedHead;

  struct Operands {
    TileAddress<kItemKeys> d_scores;
    TileAddress<> k;
  };

  FOVEAL_DEVICE QueryShare(const OnePassParams& params, Shared& shared, int consumer_warp)
      : params_(params), shared_(shared), warp_(consumer_warp) {}

  FOVEAL_DEVICE void start_item(const KeyItem& item) {
    link_ = static_cast<Link>(tile::uniform(static_cast<int>(item.link)));
  }

  // The caller fences.
  FOVEAL_DEVICE void write_d_scores(int buffer, const tile::Operand<T, kTileTokens>& own) const {
    sm90::write_d_scores(shared_.d_scores[buffer], warp_, own);
  }

  [[nodiscard]] FOVEAL_DEVICE Operands operands(int buffer, int own_slot) const {
    using Tile = typename Shared::Pair::Tile;
    // The second half of the channels is the next panel, or further on in the row.
    constexpr int kHalfBytes =
        Tile::kPanels > 1 ? sizeof(Tile) / 2 : Shared::kSumChannels * sizeof(T);
    return {TileAddress(shared_.d_scores[buffer]),
            TileAddress(shared_.own[own_slot][0].scored,
                        warpgroup() * kHalfBytes + varying_zero(buffer))};
  }

  // The caller fences and commits.
  FOVEAL_DEVICE static void multiply(Sums& sums, const Operands& from) {
#pragma unroll
    for (int step = 0; step < kItemTiles * kTilePieces; ++step) {
      arch::wgmma<T, Shared::kSumChannels, arch::Major::mn, arch::Major::mn>(
          sums.values, from.d_scores.row_step(step),
          from.k.after(step / kTilePieces * sizeof(typename Shared::Pair))
              .row_step(step % kTilePieces),
          step > 0 || kResumes);
    }
  }

  // Gives the next d_q its first value.
  FOVEAL_DEVICE void resume(Sums& sums) const {
    if constexpr (!kResumes) return;
    sums = {};
    if (link_ == Link::kNone || !arch::any_lane(errand().resumes)) return;
    const auto* const kept = own_sums(errand().sums);
#pragma unroll
    for (int group = 0; group < Sums::kGroups; ++group) {
      const tile::Vector<float, 4> four = kept[group * tile::kWarpThreads];
#pragma unroll
      for (int i = 0; i < 4; ++i) sums.values[4 * group + i] = four.elements[i];
    }
  }

  FOVEAL_DEVICE void deliver(Sums& sums) {
    if (link_ == Link::kNone) [[likely]] {
      staged_ring().wait_empty(staged_at_.take());
      write(sums, &shared_.staged);
      hand_over(static_cast<int>(delivered_ % Shared::kErrands));
    } else if (kResumes && link_ == Link::kInner) {
      write(sums, errand().sums);
    } else {
      finish(sums, errand());
    }
    ++delivered_;
  }

  FOVEAL_DEVICE void dismiss_sender() {
    staged_ring().wait_empty(staged_at_);
    hand_over(-1);
  }

  [[nodiscard]] FOVEAL_DEVICE int warpgroup() const { return warp_ / tile::kWarpgroupWarps; }

 private:
  using Link = KeyItem::Link;

  [[nodiscard]] FOVEAL_DEVICE auto& staged_ring() const {
    return shared_.staged_rings[warpgroup()];
  }

  [[nodiscard]] FOVEAL_DEVICE const Errand& errand() const {
    return shared_.errands[delivered_ % Shared::kErrands];
  }

  // This thread's first four numbers in a tile of sums. The next are a warp's further on.
  [[nodiscard]] FOVEAL_DEVICE auto* own_sums(void* sum_tile) const {
    return static_cast<tile::Vector<float, 4>*>(sum_tile) +
           (warp_ * Sums::kGroups * tile::kWarpThreads + tile::lane_index());
  }

  FOVEAL_DEVICE void write(const Sums& sums, void* sum_tile) const {
    auto* const target = own_sums(sum_tile);
#pragma unroll
    for (int group = 0; group < Sums::kGroups; ++group) {
      const float* const values = sums.values + 4 * group;
      target[group * tile::kWarpThreads] = {{values[0], values[1], values[2], values[3]}};
    }
  }

  FOVEAL_DEVICE void finish(Sums& sums, const Errand& task) const {
    const Rows& d_q = params_.gradients.q;
    const int first_channel = warpgroup() * Shared::kSumChannels;
    sums.update([&](float sum) { return sum * params_.problem.options.scale; });
#pragma unroll
    for (int row = 0; row < tile::kThreadRows; ++row) {
      const int own = own_row(row);
      const bool real = own >= task.rows.begin && own < task.rows.end;
      store_own_row<T>(d_q, task.offset + own * d_q.strides.token + first_channel,
                       real ? params_.problem.head_dim - first_channel : 0, sums, row);
    }
  }

  FOVEAL_DEVICE void hand_over(int errand_idx) {
    arch::sync_warp();
    if (!arch::elect_one()) return;
    if (warp_ % tile::kWarpgroupWarps == 0) shared_.staged_errands[warpgroup()] = errand_idx;
    arch::arrive(staged_ring().full[0]);
  }

  const OnePassParams& params_;
  Shared& shared_;
  int warp_;
  Link link_ = Link::kNone;
  tile::RingCursor<1> staged_at_;
  unsigned delivered_ = 0;
};

// One thread. Its fence stands in for the consumers', which would hold up their turn.
template <class Shared>
FOVEAL_DEVICE void send_sums(Shared& shared, int warpgroup) {
  auto& ring = shared.staged_rings[warpgroup];
  auto& staged = shared.staged[warpgroup];
  for (tile::RingCursor<1> cursor;;) {
    ring.wait_full(cursor.take());
    const int errand_idx = shared.staged_errands[warpgroup];
    if (errand_idx < 0) return;
    float* const sums = shared.errands[errand_idx].sums;
    arch::fence_async_proxy();
    arch::add_floats(sums + warpgroup * (sizeof(staged) / sizeof(float)), &staged, sizeof(staged));
    arch::commit_stores();
    arch::wait_for_store_sources();
    arch::arrive(ring.empty[0]);
  }
}

}  // namespace foveal::gpu::backward::sm90
