// A warp that loads each run's keys, or its values.
#pragma once

#include "arch/sm80/thread.cuh"
#include "arch/sm90/barrier.cuh"
#include "arch/sm90/memory.cuh"
#include "core/paged_problem.h"
#include "kernels/paged/topk_prefill/block_reader.cuh"
#include "kernels/paged/topk_prefill/params.h"
#include "kernels/paged/topk_prefill/share.cuh"
#include "kernels/paged/topk_prefill/sm90/storage.cuh"
#include "tile/ring.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::paged::topk_prefill::sm90 {

template <class Shared>
class BlockLoader {
 public:
  // `side` is Shared::kKeys or Shared::kValues.
  FOVEAL_DEVICE BlockLoader(const BlockParams& params, Shared& shared, int side)
      : shared_(shared), reader_(params.pass, side == Shared::kKeys), side_(side) {}

  FOVEAL_DEVICE void run(Share share) {
    tile::RingCursor<kBlockSlots> cursor;
    while (true) {
      const Run whole = share.next_whole_run();
      const Run run = share.take();
      const auto at = cursor.take();
      if (run.edges > 0) {
        load(whole, at);
      } else {
        shared_.block_ring.wait_empty(at);
      }
      arch::sync_warp();
      if (tile::lane_index() == 0) {
        if (side_ == Shared::kKeys) shared_.runs[at.slot] = run;
        arch::arrive(shared_.block_ring.full[at.slot]);
      }
      if (run.edges == 0) return;
    }
  }

 private:
  using Reader = BlockReader<typename Shared::Element, Shared::kHeadDim, kListBlockKeys>;

  FOVEAL_DEVICE void load(const Run& run, tile::RingCursor<kBlockSlots> at) {
    typename Reader::LaneScales scales;
    const typename Reader::Source source = reader_.open(run, scales);
    shared_.block_ring.wait_empty(at);
    reader_.read(shared_.blocks[at.slot][side_], source, run, 0);
    arch::fence_async_proxy();
    reader_.post_scales(shared_.scales[at.slot][side_], scales);
  }

  Shared& shared_;
  Reader reader_;
  int side_;
};

}  // namespace foveal::gpu::paged::topk_prefill::sm90
