// The lightning indexer's scores on Hopper's FP8 tensor cores.
//
// A product has 64 keys as its rows, and the heads of 2 or 4 tokens as its 128 columns. The columns
// are ordered so that a lane holds 32 heads of one token, and sums them without its neighbours.
// Each consumer takes its own tokens of the group. If one can hold them all, as in decode, the two
// split the tiles instead.
//
//   warp 0             loader     tiles of keys, and their scales
//   warp 1             audits the indices                                  audit/tokens.cuh
//   warpgroups 1, 2    consumers  their own queries, products and scores   consumer.cuh
//
//   barrier            arrivals               waiters         protects
//   ring.full          loader and its bytes   consumers       keys[slot], scales[slot]
//   ring.empty         consumer warps         loader
//   named 1 and 2      a consumer             that consumer   its new queries
//   named 3            consumers              consumers       the last item's queries and tiles
#include <algorithm>

#include "arch/launch.cuh"
#include "arch/sm80/overlap.cuh"
#include "arch/sm80/thread.cuh"
#include "arch/sm90/barrier.cuh"
#include "arch/sm90/streaming.cuh"
#include "arch/sm90/tensor_map.h"
#include "arch/sm90/thread.cuh"
#include "arch/sm90/tma.cuh"
#include "core/token_problem.h"
#include "kernels/common/audit/team.cuh"
#include "kernels/common/audit/tokens.cuh"
#include "kernels/common/route.h"
#include "kernels/indexer/tokens/params.h"
#include "kernels/indexer/tokens/plan.cuh"
#include "kernels/indexer/tokens/sm90/consumer.cuh"
#include "kernels/indexer/tokens/sm90/storage.cuh"
#include "tile/ring.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::indexer::tokens::sm90 {
namespace {

constexpr int kProducerRegisters = 56;
constexpr int kConsumerRegisters = 224;
constexpr int kSmsForASpare = 32;

struct Maps {
  arch::TensorMap key_map{};
  arch::TensorMap scale_map{};  // if each key has a scale
};

struct MappedParams : Maps, Params {};

class Loader {
 public:
  FOVEAL_DEVICE Loader(const MappedParams& params, Storage& shared)
      : params_(params), shared_(shared), box_keys_(box_keys(params.problem)) {}

  // Each lane looks up the page of one box, a round ahead.
  FOVEAL_DEVICE void load(const Item& item, bool reads_once) {
    const TokenProblem& problem = params_.problem;
    const int end = item.tiles.end * kTileKeys;
    const int round_keys = tile::kWarpThreads * box_keys_;
    const auto look_up = [&](int first) {
      const int key = first + tile::lane_index() * box_keys_;
      return key < std::min(end, item.end_key) ? problem.page_of(item.request_idx, key) : -1;
    };
    int next_pages = look_up(item.tiles.begin * kTileKeys);
#pragma unroll 1
    for (int first = item.tiles.begin * kTileKeys; first < end; first += round_keys) {
      const int pages = next_pages;
      next_pages = look_up(first + round_keys);
#pragma unroll 1
      for (int box = 0, key = first; box < tile::kWarpThreads && key < end;
           ++box, key += box_keys_) {
        load_box(key, arch::shuffle(pages, box), reads_once);
      }
    }
  }

 private:
  // Page -1 lands as zeros.
  FOVEAL_DEVICE void load_box(int key, int page, bool reads_once) {
    const int row = key % kTileKeys;
    const bool has_scales = params_.problem.cache.scale.vary();
    if (row == 0) {
      at_ = cursor_.take();
      shared_.ring.wait_empty(at_);
    }
    if (arch::elect_one()) {
      arch::Barrier& full = shared_.ring.full[at_.slot];
      if (row == 0) {
        arch::arrive_expecting(
            full, sizeof(shared_.keys[0]) + (has_scales ? sizeof(shared_.scales[0]) : 0));
      }
      const int slot = params_.problem.keys.batch.slot_of(key);
      void* const rows = shared_.keys[at_.slot].panel_row(0, row);
      if (reads_once) {
        arch::stream_box(rows, params_.key_map, {{0, slot, page}}, full);
      } else {
        arch::load_box(rows, params_.key_map, {{0, slot, page}}, full);
      }
      if (has_scales) {
        arch::load_box(shared_.scales[at_.slot] + row, params_.scale_map, {{slot, page}}, full);
      }
    }
    arch::sync_warp();
  }

  const MappedParams& params_;
  Storage& shared_;
  int box_keys_;
  tile::RingCursor<kSlots> cursor_;
  tile::RingCursor<kSlots> at_;
};

template <int Lanes, bool Ranks>
FOVEAL_KERNEL(kThreads, 1)
void score_tokens_kernel(const FOVEAL_GRID_CONSTANT MappedParams params) {
  constexpr int kTokens = Consumer<Lanes, Ranks>::kTokens;
  auto& shared = arch::shared_storage<Storage>();
  const int warp = tile::warp_index();
  arch::allow_next_kernel();
  if (arch::thread_index() == tile::kWarpgroupThreads - 1) {
    arch::prefetch_tensor_map(params.key_map);
    if (params.problem.cache.scale.vary()) arch::prefetch_tensor_map(params.scale_map);
    shared.ring.init(kWarpgroups * tile::kWarpgroupWarps);
    arch::publish_barriers();
  }
  if (warp == 2) prefetch_table(params.problem.keys.batch);
  shared.plan.make(params, kWarpgroups * kTokens);

  if (warp < tile::kWarpgroupWarps) {
    arch::shrink_registers<kProducerRegisters>();
    if (warp == 0) {
      Loader loader(params, shared);
      shared.plan.for_each_item(
          params, [&](const Item& item) { loader.load(item, item.tokens.count <= kTokens); });
    }
    if (warp == 1) audit::check(params.problem, params.log, audit::Team::across_blocks());
  } else {
    arch::grow_registers<kConsumerRegisters>();
    arch::wait_for_previous_kernel();
    Consumer<Lanes, Ranks> consumer(params, shared, warp - tile::kWarpgroupWarps);
    shared.plan.for_each_item(params, [&](const Item& item) { consumer.run(item); });
  }
}

template <int Lanes>
void launch_instance(const arch::LaunchShape& shape, void* stream, const MappedParams& params) {
  if (params.ranks != nullptr) {
    arch::launch<score_tokens_kernel<Lanes, true>>(shape, stream, params);
  } else {
    arch::launch<score_tokens_kernel<Lanes, false>>(shape, stream, params);
  }
}

Maps maps_of(const TokenProblem& problem) {
  constexpr int kScaleBytes = sizeof(float);
  const auto& [keys, scale] = problem.cache;
  const int pages = problem.keys.batch.pages;
  const int slots = problem.keys.batch.page_size();
  Maps maps;
  maps.key_map = arch::make_tensor_map({.data = keys.data,
                                        .element_bytes = 1,
                                        .extents = {kIndexChannels, slots, pages, 1, 1},
                                        .stride_bytes = {keys.strides.token, keys.strides.batch},
                                        .box = {kIndexChannels, box_keys(problem), 1, 1, 1}});
  if (!scale.vary()) return maps;
  maps.scale_map = arch::make_tensor_map({.data = scale.data,
                                          .element_bytes = kScaleBytes,
                                          .extents = {slots, pages, 1, 1, 1},
                                          .stride_bytes = {scale.strides.batch * kScaleBytes},
                                          .box = {box_keys(problem), 1, 1, 1, 1},
                                          .swizzle_bytes = 0});
  return maps;
}

}  // namespace

void launch_score(const Params& params, const Call& call) {
  static_assert(sizeof(Storage) <= 227 * 1024, "more shared memory than a Hopper block may have");
  const MappedParams mapped{maps_of(params.problem), params};
  // The ranking of a few tokens gets SMs to rehearse on.
  const int tokens = params.slice.count;
  const int spare =
      params.ranks != nullptr && tokens <= call.target.num_sms / kSmsForASpare ? tokens : 0;
  const arch::LaunchShape shape{.blocks = call.target.num_sms - spare,
                                .threads = kThreads,
                                .shared_bytes = sizeof(Storage),
                                .overlap_previous = params.slice.first > 0};
  const auto launch = params.problem.heads <= kLaneHeads ? launch_instance<1> : launch_instance<2>;
  launch(shape, call.context.stream, mapped);
}

}  // namespace foveal::gpu::indexer::tokens::sm90
