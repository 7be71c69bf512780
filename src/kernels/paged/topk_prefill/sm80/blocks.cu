// Attention of each edge's queries to its one block of keys, for every GPU from Ampere on.
//
// As on Hopper, a run's K and V stay in shared memory while its queries stream past. There is room
// for only one block, so the four warps load it together, between two barriers, and then take its
// rows in turns of 32 without meeting. The SM's other thread block fills the gaps.
#include "arch/launch.cuh"
#include "arch/sm80/overlap.cuh"
#include "arch/sm80/thread.cuh"
#include "core/half.h"
#include "core/paged_problem.h"
#include "foveal/tensor.h"
#include "kernels/paged/topk_prefill/block_reader.cuh"
#include "kernels/paged/topk_prefill/block_scales.cuh"
#include "kernels/paged/topk_prefill/block_softmax.cuh"
#include "kernels/paged/topk_prefill/params.h"
#include "kernels/paged/topk_prefill/partials.h"
#include "kernels/paged/topk_prefill/share.cuh"
#include "kernels/paged/topk_prefill/sm80/products.cuh"
#include "kernels/paged/topk_prefill/sm80/queries.cuh"
#include "kernels/paged/topk_prefill/store_partials.cuh"
#include "tile/fragments.cuh"
#include "tile/shared_tile.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::paged::topk_prefill::sm80 {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * tile::kWarpThreads;
constexpr int kRoundRows = kWarps * kWarpRows;
constexpr int kKeys = 0;
constexpr int kValues = 1;

template <class T, int HeadDim>
struct Storage {
  tile::SharedTile<T, kListBlockKeys, HeadDim> sides[2];
  BlockScales scales[2];
  int first_run;
};

// Each warp reads half of K or of V. The run is whole.
template <class T, int HeadDim>
FOVEAL_DEVICE void replace_block(const Pass& pass, Storage<T, HeadDim>& shared, const Run& run,
                                 int warp) {
  constexpr int kWarpKeys = kListBlockKeys / 2;
  using Reader = BlockReader<T, HeadDim, kWarpKeys>;
  const int side = warp / 2;
  const int first_key = warp % 2 * kWarpKeys;
  const Reader reader(pass, side == kKeys);
  typename Reader::LaneScales scales;
  const typename Reader::Source source = reader.open(run, scales);

  arch::sync_block();
  reader.read(shared.sides[side], source, run, first_key);
  if (first_key == 0) reader.post_scales(shared.scales[side], scales);
  arch::sync_block();
}

// Stores the partial results of the warp's rows from `first_row`, and moves `queries` on to its
// next rows. Those load into the registers that the weights have left, while the results are
// rounded.
template <class T, int HeadDim>
FOVEAL_DEVICE void take_rows(const BlockParams& params, Storage<T, HeadDim>& shared,
                             const RunRows& rows, int first_row, Queries<HeadDim>& queries) {
  BlockScores scores[kBands];
  score(scores, queries, shared.sides[kKeys], params.pass.plan.problem.head_dim);
  const LaneRow next = rows.find(first_row + kRoundRows);

  const BlockSoftmax fresh(shared.scales[kKeys], shared.scales[kValues]);
  BlockSoftmax softmax[kBands] = {fresh, fresh};
  tile::Operand<T, kListBlockKeys> weights[kBands];
#pragma unroll
  for (int band = 0; band < kBands; ++band) {
    const KeySpan spans[] = {queries.visible(2 * band), queries.visible(2 * band + 1)};
    softmax[band].weigh(weights[band], scores[band], params.scale, [&] {
      hide_later_keys(scores[band], {spans[0].end(), spans[1].end()});
      hide_earlier_keys(scores[band], {spans[0].first(), spans[1].first()});
    });
  }

  tile::Accumulator<HeadDim> output[kBands];
  weigh_values(output, weights, shared.sides[kValues]);
  queries.load(params.pass.plan.problem, next);
  store_partials<T, HeadDim, kBands>(softmax, output, params.pass.partials, first_row, rows.end());
}

template <class T, int HeadDim>
FOVEAL_KERNEL(kThreads, kResidentBlocks)
void block_kernel(const FOVEAL_GRID_CONSTANT BlockParams params) {
  auto& shared = arch::shared_storage<Storage<T, HeadDim>>();
  arch::allow_next_kernel();
  if (arch::thread_index() == 0) shared.first_run = -1;
  arch::sync_block();
  arch::wait_for_previous_kernel();
  Share share(params);
  share.find_first_run<kThreads>(shared.first_run);
  arch::sync_block();
  share.start_at(tile::uniform(shared.first_run));

  const int warp = tile::warp_index();
  while (true) {
    const Run whole = share.next_whole_run();
    const Run run = share.take();
    if (run.edges == 0) return;
    const RunRows rows(params.pass, run);
    int first_row = rows.first() + warp * kWarpRows;
    Queries<HeadDim> queries;
    queries.load(params.pass.plan.problem, rows.find(first_row));
    replace_block(params.pass, shared, whole, warp);
#pragma unroll 1
    for (; first_row < rows.end(); first_row += kRoundRows) {
      take_rows(params, shared, rows, first_row, queries);
    }
  }
}

template <class T, int HeadDim>
void launch_kernel(const BlockParams& params, void* stream) {
  static_assert(sizeof(Storage<T, HeadDim>) <= kMostSharedBytes);
  arch::launch<block_kernel<T, HeadDim>>({.blocks = params.blocks.value(),
                                          .threads = kThreads,
                                          .shared_bytes = sizeof(Storage<T, HeadDim>),
                                          .overlap_previous = true},
                                         stream, params);
}

}  // namespace

void launch_blocks(const BlockParams& params, int head_dim, void* stream) {
  const bool small = head_dim == kSmallHead;
  if (params.pass.plan.problem.q.dtype == DType::float16) {
    return (small ? launch_kernel<Half, kSmallHead> : launch_kernel<Half, kLargeHead>)(params,
                                                                                       stream);
  }
  (small ? launch_kernel<BFloat16, kSmallHead> : launch_kernel<BFloat16, kLargeHead>)(params,
                                                                                      stream);
}

}  // namespace foveal::gpu::paged::topk_prefill::sm80
