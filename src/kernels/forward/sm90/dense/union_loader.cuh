// The loader warp for unions of lists. Each step is a whole page, and a whole tile.
#pragma once

#include <algorithm>
#include <cstdint>

#include "arch/sm80/math.cuh"
#include "arch/sm80/thread.cuh"
#include "arch/sm90/barrier.cuh"
#include "arch/sm90/thread.cuh"
#include "arch/sm90/tma.cuh"
#include "core/paged_problem.h"
#include "kernels/common/unions.h"
#include "kernels/forward/sm90/dense/page_tiles.cuh"
#include "kernels/forward/sm90/dense/params.h"
#include "kernels/forward/sm90/dense/storage.cuh"
#include "tile/ring.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::dense {

template <class Shared>
class UnionLoader {
 public:
  FOVEAL_DEVICE UnionLoader(const Params& params, Shared& shared)
      : params_(params), shared_(shared) {}

  FOVEAL_DEVICE void run() {
    arch::wait_for_previous_kernel();  // which writes the steps
    for_each_work(shared_, [&](const Work& work) { load_item(work); });
    shared_.kv_ring.pass_empty(cursor_.take());  // see Consumer::run
  }

 private:
  static_assert(Shared::kTileKeys == kListBlockKeys);
  // Long enough for the planner to draw a ticket, and to read an item and its request.
  static constexpr int kNoticeSteps = 3;

  FOVEAL_DEVICE void load_item(const Work& work) {
    const int last = work.steps - 1;
    UnionStep own{};  // each lane holds one of the next 32
#pragma unroll 1
    for (int index = 0; index <= last; ++index) {
      const int lane = index % tile::kWarpThreads;
      if (lane == 0)
        own = params_.pages.unions
                  .steps[work.first_step + std::min(index + tile::lane_index(), last)];
      if (index == std::max(last - kNoticeSteps, 0) && tile::lane_index() == 0)
        arch::arrive(shared_.work_wanted);
      load_step(work,
                {arch::shuffle(own.first_key, lane), arch::shuffle(own.page, lane),
                 arch::shuffle(own.choosers, lane)},
                index == last);
    }
  }

  FOVEAL_DEVICE void load_step(const Work& work, const UnionStep& step, bool last) {
    const bool edge = step.first_key + kListBlockKeys > std::min(work.window_end, work.key_end);
    // Keys that no chooser sees may hold NaN, and must not decide which way the softmax goes.
    const int flags =
        (last ? TileNote::kLast : 0) | (edge ? TileNote::kEdge | TileNote::kExact : 0);
    const auto from = [&](const arch::TensorMap& map) {
      return [&](typename Shared::KTile& target, arch::Barrier& landed) {
        if (arch::elect_one())
          load_panels(target, 0, map, {{0, 0, 0, work.kv_head, step.page}}, landed);
      };
    };
    const auto k_at = cursor_.take();
    const auto annotate = [&] {
      shared_.notes[k_at.slot] = {step.first_key, flags};
      shared_.choosers[k_at.slot] = step.choosers;
    };
    filler_.fill(shared_, k_at, kListBlockKeys, annotate, from(params_.k_map));
    filler_.fill(
        shared_, cursor_.take(), edge ? seen_keys(work, step) : kListBlockKeys, [] {},
        from(params_.v_map));
  }

  // How many of the block's keys its last chooser sees.
  FOVEAL_DEVICE static int seen_keys(const Work& work, const UnionStep& step) {
    const int last = arch::count_bits(arch::ballot(step.choosers >> tile::lane_index() != 0)) - 1;
    return std::max(std::min(work.window_end + last, work.key_end) - step.first_key, 0);
  }

  const Params& params_;
  Shared& shared_;
  tile::RingCursor<Shared::kSlots> cursor_;
  SlotFiller<Shared> filler_;
};

}  // namespace foveal::gpu::dense
