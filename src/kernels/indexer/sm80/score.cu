// The indexer's scores on every GPU: for each row and block, the largest product of its query with
// a visible key.
//
//   warp 0         planner    cuts this block's share of the work into portions   planner.cuh
//   warps 1 to 3   loaders    each fills its own slot with a page, or a half
//   warps 4...     consumers  one or two sets of 16 rows each                   row_set.cuh
//
//   barrier           arrivals                  waiters             protects
//   portion_ring.full   planner                   loaders, consumers  portions[slot]
//   portion_ring.empty  loaders, consumers        planner
//   key_ring.full     the slot's loader         consumers           stages[slot], notes[slot]
//   key_ring.empty    consumers                 the slot's loader
#include <cstdint>

#include "arch/launch.cuh"
#include "arch/sm80/async_copy.cuh"
#include "arch/sm80/barrier.cuh"
#include "arch/sm80/memory.cuh"
#include "arch/sm80/mma.cuh"
#include "arch/sm80/overlap.cuh"
#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "core/half.h"
#include "core/paged_problem.h"
#include "foveal/tensor.h"
#include "kernels/common/audit/paged.cuh"
#include "kernels/common/audit/team.cuh"
#include "kernels/indexer/early_page.cuh"
#include "kernels/indexer/fp8_keys.cuh"
#include "kernels/indexer/params.h"
#include "kernels/indexer/planner.cuh"
#include "kernels/indexer/portions.cuh"
#include "kernels/indexer/row_scores.cuh"
#include "kernels/indexer/row_set.cuh"
#include "kernels/indexer/storage.cuh"
#include "tile/copy_rows.cuh"
#include "tile/fragment_place.cuh"
#include "tile/fragments.cuh"
#include "tile/key_scales.cuh"
#include "tile/ring.cuh"
#include "tile/shared_tile.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::indexer::sm80 {

namespace {

constexpr int kSlots = tile::kWarpgroupWarps - 1;

template <class T, int HeadDim, int RowSets>
struct Storage {
  using Element = T;
  static constexpr int kHeadDim = HeadDim;
  static constexpr int kRowSets = RowSets;
  static constexpr int kResident = resident_blocks(HeadDim, RowSets);
  static constexpr int kThreads = score_threads(kResident > 1 ? 1 : kMostWarpgroups);
  static constexpr int kStageKeys = kListBlockKeys * kNarrowHead / HeadDim / kResident;
  static constexpr int kPortionSlots = kResident > 1 ? 3 : 4;  // as many as there is room for

  using Stage = tile::SharedTile<T, kStageKeys, HeadDim>;

  union {
    Costs<kThreads> costs;  // until the first portion is posted
    Stage stages[kSlots];
  };
  float scales[kSlots][kStageKeys];
  Portion portions[kPortionSlots];
  PageNote notes[kSlots];
  tile::Ring<kSlots> key_ring;
  tile::Ring<kPortionSlots> portion_ring;
};

template <class Shared>
FOVEAL_DEVICE void load_fp8_keys(typename Shared::Stage& stage, float* scales,
                                 const SelectProblem& problem, int page, int first_key) {
  constexpr int kRowChunks = kFirstStoredChunk<Shared::kHeadDim>;
  const Rows& keys = problem.keys;
  const int chunk = tile::lane_index() % kRowChunks;
  const char* const source = static_cast<const char*>(keys.data) +
                             keys.strides.offset(page, first_key, 0) + chunk * tile::kChunkBytes;
#pragma unroll 4
  for (int first = 0; first < Shared::kStageKeys; first += tile::kWarpThreads / kRowChunks) {
    const int key = first + tile::lane_index() / kRowChunks;
    arch::copy_async(stage.chunk(key, kRowChunks + chunk), source + key * keys.strides.token,
                     chunk * tile::kChunkBytes < problem.head_dim);
  }
  arch::commit_copies();
  copy_scales<Shared::kStageKeys>(scales, problem.key_scale, page, first_key);
  arch::wait_for_copies<0>();
  arch::sync_warp();
  widen<Shared::kStageKeys>(stage, 0, keys.dtype);
}

template <class Shared>
FOVEAL_DEVICE void load_keys(const Selection& selection, Shared& shared, int own_slot) {
  const Rows& keys = selection.problem.keys;
  tile::RingCursor<kSlots> cursor;
  for_each_page(selection, shared, [&](int page, PageNote note) {
#pragma unroll 1
    for (int key = 0; key < kListBlockKeys; key += Shared::kStageKeys) {
      const auto at = cursor.take();
      if (at.slot != own_slot) continue;
      shared.key_ring.wait_empty(at);
      if (page >= 0 && is_fp8(keys.dtype)) {
        load_fp8_keys<Shared>(shared.stages[own_slot], shared.scales[own_slot], selection.problem,
                              page, key);
      } else if (page >= 0) {
        tile::copy_rows_in_warp<Shared::kStageKeys>(
            shared.stages[own_slot], 0,
            static_cast<const typename Shared::Element*>(keys.data) +
                keys.strides.offset(page, key, 0),
            keys.strides.token, Shared::kStageKeys, selection.problem.head_dim);
      }
      arch::commit_copies();
      arch::wait_for_copies<0>();
      arch::sync_warp();
      if (tile::lane_index() != 0) continue;
      shared.notes[own_slot] = page < 0 ? PageNote::absent : note;
      arch::arrive(shared.key_ring.full[own_slot]);
    }
  });
}

template <class Shared>
class Consumer {
 public:
  FOVEAL_DEVICE Consumer(const Selection& selection, Shared& shared, int consumer_warp)
      : selection_(selection),
        shared_(shared),
        first_place_(consumer_warp * kSets * tile::kWarpRows) {}

  FOVEAL_DEVICE void run() {
    for_each_portion(shared_, [&](const Portion& portion, int rows) {
      if (first_place_ < rows) {
        score_portion(portion);
      } else {
        skip_stages(tile::uniform(portion.end - portion.begin) *
                    (kListBlockKeys / Shared::kStageKeys));
      }
    });
  }

 private:
  using T = typename Shared::Element;
  static constexpr int kSets = Shared::kRowSets;
  // Eight products are then independent, which keeps a tensor core busy.
  static constexpr int kStepKeys = 64 / kSets;
  using Products = tile::Accumulator<kStepKeys>;

  FOVEAL_DEVICE void skip_stages(int count) {
#pragma unroll 1
    for (int done = 0; done < count; ++done) {
      const auto at = cursor_.take();
      shared_.key_ring.wait_full(at);
      shared_.key_ring.release(at);
    }
  }

  FOVEAL_DEVICE void score_portion(const Portion& portion) {
#pragma unroll
    for (int set = 0; set < kSets; ++set)
      sets_[set].begin(selection_, portion, first_place_ + set * tile::kWarpRows);
    const int end = tile::uniform(portion.end);
#pragma unroll 1
    for (int block = tile::uniform(portion.begin); block < end; ++block) score_block(block);
#pragma unroll
    for (int set = 0; set < kSets; ++set)
      sets_[set].end(selection_, portion, first_place_ + set * tile::kWarpRows);
  }

  FOVEAL_DEVICE void score_block(int block) {
    LaneMaxima maxima[kSets];
#pragma unroll
    for (int i = 0; i < 4 * kSets; ++i) maxima[i / 4].values[i % 4] = -kInfinity;
    bool at_edge = false;
#pragma unroll 1
    for (int first = 0; first < kListBlockKeys; first += Shared::kStageKeys) {
      const auto at = cursor_.take();
      shared_.key_ring.wait_full(at);
      const PageNote note = shared_.notes[at.slot];
      at_edge = arch::any_lane(note != PageNote::plain);
#pragma unroll 1
      for (int key = 0; key < Shared::kStageKeys; key += kStepKeys) {
        Products products[kSets] = {};
        multiply(products, shared_.stages[at.slot], key);
        if (selection_.problem.key_scale.data != nullptr) [[unlikely]]
          tile::scale_keys<kSets>(products, KeyScales{shared_.scales[at.slot] + key});
        if (at_edge) [[unlikely]] {
#pragma unroll
          for (int set = 0; set < kSets; ++set)
            hide(products[set], sets_[set].keys_in(block, note) - first - key);
        }
#pragma unroll
        for (int set = 0; set < kSets; ++set) maxima[set].include(products[set]);
      }
      shared_.key_ring.release(at);
    }
    const SelectProblem& problem = selection_.problem;
#pragma unroll
    for (int set = 0; set < kSets; ++set) {
      auto& rows = sets_[set];
      rows.record(selection_, maxima[set], block, at_edge, [&](float score) {
        if (is_first_owner() && block < rows.visible())
          problem.scores[rows.row_offset + block * problem.score_stride] = score;
      });
    }
  }

  FOVEAL_DEVICE void multiply(Products (&products)[kSets], typename Shared::Stage& stage,
                              int first_key) const {
#pragma unroll
    for (int step = 0; step < Shared::kHeadDim / 16; ++step) {
#pragma unroll
      for (int key = 0; key < kStepKeys; key += 16) {
        std::uint32_t words[4];
        arch::load_matrices(words, place_.in(stage, first_key + key, step));
#pragma unroll
        for (int set = 0; set < kSets; ++set) {
          float* const sums = products[set].values + key / 2;
          arch::mma<T>(sums, sets_[set].queries.steps[step], words[0], words[1]);
          arch::mma<T>(sums + 4, sets_[set].queries.steps[step], words[2], words[3]);
        }
      }
    }
  }

  const Selection& selection_;
  Shared& shared_;
  int first_place_;
  tile::FragmentPlace place_ = tile::FragmentPlace::rows_first();
  tile::RingCursor<kSlots> cursor_;
  RowSet<T, Shared::kHeadDim> sets_[kSets]{};
};

template <class Shared>
FOVEAL_KERNEL(Shared::kThreads, Shared::kResident)
void score_kernel(const FOVEAL_GRID_CONSTANT ScoreParams params) {
  auto& shared = arch::shared_storage<Shared>();
  arch::allow_next_kernel();
  // The last thread is the least likely to have requests to weigh.
  if (arch::thread_index() == score_threads(params.warpgroups) - 1) {
    const int consumer_warps = params.warpgroups * tile::kWarpgroupWarps;
    shared.portion_ring.init(consumer_warps + kSlots);
    shared.key_ring.init(consumer_warps);
    arch::publish_barriers();
  }
  const int warp = tile::warp_index();
  // Where memory is the limit, each of the two blocks takes an early page.
  const bool prefetches = Shared::kResident > 1 && warp == kSlots;
  if (prefetches) prefetch_table(params);
  weigh_requests(params, shared.costs);
  arch::sync_block();

  if (prefetches)
    prefetch_page<Shared::kHeadDim>(params.selection.problem, find_early_page(params, 0, 1));
  if (warp == 0) {
    Planner<Shared>(params, shared).run();
    // The others still have its last portions to do.
    audit::check(params.selection.problem, params.selection.log, audit::Team::across_blocks());
  } else if (warp <= kSlots) {
    load_keys(params.selection, shared, warp - 1);
  } else {
    Consumer<Shared>(params.selection, shared, warp - tile::kWarpgroupWarps).run();
  }
}

template <class Shared>
void launch_instance(const ScoreParams& params, int thread_blocks, void* stream) {
  static_assert(sizeof(Shared) <= 100 * 1024 / Shared::kResident - 1024,
                "more shared memory than every GPU has");
  arch::launch<score_kernel<Shared>>({.blocks = thread_blocks,
                                      .threads = score_threads(params.warpgroups),
                                      .shared_bytes = sizeof(Shared)},
                                     stream, params);
}

template <class T>
auto launcher_for(int head_dim, int warpgroups) {
  if (head_dim > kNarrowHead) return &launch_instance<Storage<T, kWideHead, 1>>;
  if (row_sets(head_dim, warpgroups) == 1) return &launch_instance<Storage<T, kNarrowHead, 1>>;
  return &launch_instance<Storage<T, kNarrowHead, 2>>;
}

}  // namespace

void launch_score(const ScoreParams& params, int thread_blocks, void* stream) {
  const SelectProblem& problem = params.selection.problem;
  const auto launch = problem.q.dtype == DType::float16
                          ? launcher_for<Half>(problem.head_dim, params.warpgroups)
                          : launcher_for<BFloat16>(problem.head_dim, params.warpgroups);
  launch(params, thread_blocks, stream);
}

}  // namespace foveal::gpu::indexer::sm80
