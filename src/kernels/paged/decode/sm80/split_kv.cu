// Cuts requests whose lengths only the device knows into items of about one size. Block 0 does
// that, with a thread for each request, block 1 audits the requests, and any others write the
// padding rows.
#include <algorithm>
#include <cstdint>

#include "arch/launch.cuh"
#include "arch/sm80/overlap.cuh"
#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "core/paged_problem.h"
#include "core/views.h"
#include "kernels/common/audit/paged.cuh"
#include "kernels/paged/decode/sm80/kernels.h"
#include "kernels/paged/decode/sm80/params.h"
#include "kernels/paged/padding.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::paged::decode::sm80 {
namespace {

constexpr int kCutWarps = 8;
constexpr int kCutThreads = kCutWarps * tile::kWarpThreads;

// They are wide because offsets that fall can give every request all the rows.
struct Counts {
  std::int64_t items = 0;
  int partials = 0;
  int split_tiles = 0;

  FOVEAL_DEVICE Counts operator+(const Counts& other) const {
    return {items + other.items, partials + other.partials, split_tiles + other.split_tiles};
  }
};

struct Cut {
  Request request;
  int splits;
  Counts before;
};

struct SplitStorage {
  Cut cuts[kCutThreads];
  Counts warp_counts[kCutWarps];
  std::int64_t warp_stages[kCutWarps];
};

struct Workload {
  Request request{};
  int tiles = 0;
  int stages = 0;  // of each tile, roughly
};

FOVEAL_DEVICE Workload workload_of(const Params& params, int index) {
  const Plan& plan = params.plan;
  if (index >= params.problem.batch.requests) return {};
  const Request request = params.problem.batch.request(index);
  if (request.rows.count > plan.short_rows) return {};
  return {request, ceil_div(request.rows.count, plan.tile_tokens),
          std::min(ceil_div(request.keys, plan.stage_keys), plan.most_stages)};
}

// The fewest stages in a split. No more partial results come of it than there is room for.
FOVEAL_DEVICE int find_split_stages(const Params& params, SplitStorage& storage) {
  const Plan& plan = params.plan;
  if (plan.partials == 0) return kMaxTokens;
  std::int64_t stages = 0;
  for (int index = arch::thread_index(); index < params.problem.batch.requests;
       index += kCutThreads) {
    const Workload workload = workload_of(params, index);
    stages += std::int64_t{workload.tiles} * workload.stages;
  }
  stages = tile::running_sum(stages);
  if (tile::lane_index() == tile::kWarpThreads - 1)
    storage.warp_stages[arch::thread_index() / tile::kWarpThreads] = stages;
  arch::sync_block();
  stages = 0;
#pragma unroll
  for (int warp = 0; warp < kCutWarps; ++warp) stages += storage.warp_stages[warp];
  if (stages >= kMaxTokens) return std::min<std::int64_t>(stages / plan.partials + 1, +kMaxTokens);
  const int all = static_cast<int>(stages);
  const int wanted = std::min(ceil_div(all, plan.wave_items), int{kSplitStages});
  return std::max(std::max(wanted, 1), ceil_div(all, plan.partials));
}

// Fills `storage.cuts` for the requests from `first`, and returns `counts` with theirs added.
FOVEAL_DEVICE Counts cut_requests(const Params& params, SplitStorage& storage, int first,
                                  int split_stages, Counts counts) {
  const int own_warp = arch::thread_index() / tile::kWarpThreads;
  const Workload workload = workload_of(params, first + arch::thread_index());
  const int splits = std::max(workload.stages / split_stages, 1);
  const int split_tiles = splits > 1 ? workload.tiles : 0;
  const Counts own{std::int64_t{workload.tiles} * splits, split_tiles * splits, split_tiles};
  const Counts through{tile::running_sum(own.items), tile::running_sum(own.partials),
                       tile::running_sum(own.split_tiles)};
  if (tile::lane_index() == tile::kWarpThreads - 1) storage.warp_counts[own_warp] = through;
  arch::sync_block();
  const Counts within{through.items - own.items, through.partials - own.partials,
                      through.split_tiles - own.split_tiles};
  Counts before{};
#pragma unroll
  for (int warp = 0; warp < kCutWarps; ++warp) {
    if (warp == own_warp) before = counts + within;
    counts = counts + storage.warp_counts[warp];
  }
  storage.cuts[arch::thread_index()] = {workload.request, splits, before};
  arch::sync_block();
  return counts;
}

FOVEAL_DEVICE void write_item(const Params& params, const SplitStorage& storage, int first_request,
                              int index) {
  int place = 0;
#pragma unroll
  for (int stride = kCutThreads / 2; stride > 0; stride /= 2) {
    if (storage.cuts[place + stride].before.items <= index) place += stride;
  }
  const Cut cut = storage.cuts[place];
  const int tile_idx = static_cast<int>(index - cut.before.items) / cut.splits;
  const int skipped = tile_idx * params.plan.tile_tokens;
  const TokenRange rows{cut.request.rows.first + skipped,
                        std::min(params.plan.tile_tokens, cut.request.rows.count - skipped)};
  const Item item{.tile = {rows, cut.request.keys, cut.request.first_position + skipped},
                  .request = first_request + place,
                  .split = static_cast<int>(index - cut.before.items) % cut.splits,
                  .splits = cut.splits,
                  .first_partial = cut.before.partials + tile_idx * cut.splits,
                  .split_share = Item::share_of(cut.splits)};
  params.items[index] = item;
  const int split_tile = cut.before.split_tiles + tile_idx;
  if (item.splits > 1 && item.split == 0 && split_tile < params.plan.split_tiles)
    params.split_tiles[split_tile] = item;
}

FOVEAL_DEVICE void cut_batch(const Params& params) {
  auto& storage = arch::shared_storage<SplitStorage>();
  const Plan& plan = params.plan;
  const int thread = arch::thread_index();
  for (int i = thread; i < plan.items; i += kCutThreads) params.items[i] = {};
  for (int i = thread; i < plan.split_tiles; i += kCutThreads) params.split_tiles[i] = {};

  const int split_stages = find_split_stages(params, storage);
  Counts counts{};
  for (int first = 0; first < params.problem.batch.requests; first += kCutThreads) {
    const std::int64_t begin = counts.items;
    counts = cut_requests(params, storage, first, split_stages, counts);
    const std::int64_t end = std::min<std::int64_t>(counts.items, plan.items);
    for (std::int64_t index = begin + thread; index < end; index += kCutThreads)
      write_item(params, storage, first, static_cast<int>(index));
  }
}

FOVEAL_KERNEL(kCutThreads, 1) void split_kv_kernel(const FOVEAL_GRID_CONSTANT Params params) {
  arch::wait_for_previous_kernel();
  arch::allow_next_kernel();
  if (arch::block_index() == 0) {
    cut_batch(params);
  } else if (arch::block_index() == 1) {
    audit::check_requests(params.problem.batch, params.log, {tile::warp_index(), kCutWarps},
                          params.length_fault);
  } else {
    write_padding<kCutWarps>(params.problem, arch::block_index() - 2, arch::block_count() - 2);
  }
}

}  // namespace

void launch_split_kv(const Params& params, int num_sms, void* stream) {
  arch::launch<split_kv_kernel>({.blocks = 2 + padding_blocks(params.problem, num_sms),
                                 .threads = kCutThreads,
                                 .shared_bytes = sizeof(SplitStorage),
                                 .overlap_previous = true},
                                stream, params);
}

}  // namespace foveal::gpu::paged::decode::sm80
