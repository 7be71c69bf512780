// Finds the requests whose tables begin alike, with a warp for each.
//
// A request looks for others with the same page at its 256th key, its 512th, and so on. At the
// deepest of those marks where there are some, the first of them all is its leader. That is only a
// guess, so it then compares every entry with the leader's. A group has one leader and one mark.
#include <algorithm>
#include <cstdint>

#include "arch/launch.cuh"
#include "arch/sm80/math.cuh"
#include "arch/sm80/overlap.cuh"
#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "core/paged_problem.h"
#include "kernels/common/stored_index.cuh"
#include "kernels/paged/batch/sm90/params.h"
#include "tile/warp.cuh"

namespace foveal::gpu::paged::batch {
namespace {

constexpr int kMatchWarps = 16;
constexpr int kMatchThreads = kMatchWarps * tile::kWarpThreads;
static_assert(kMatchThreads >= kMostRequests);

struct Candidates {
  int keys[kMostRequests];   // that all its rows see
  int pages[kMostRequests];  // at the first mark; -1 if it cannot be a member
};

FOVEAL_DEVICE StoredIndex entry_of(const PagedBatch& batch, int request, int column, bool wanted) {
  return StoredIndex::load(batch.table, request * batch.table_stride + column * batch.table.stride,
                           wanted);
}

// -1 if no other request has the same page at the mark of so many keys.
FOVEAL_DEVICE int leader_at(const PagedBatch& batch, const Candidates& candidates, int own,
                            int keys) {
  const int column = batch.column_of(keys - 1);
  const StoredIndex entry = entry_of(batch, own, column, true);
#pragma unroll 1
  for (int first = 0; first < batch.requests; first += tile::kWarpThreads) {
    const int other = first + tile::lane_index();
    const bool may = other < batch.requests && other != own &&
                     candidates.pages[other] == candidates.pages[own] &&
                     candidates.keys[other] >= keys;
    const int page = entry_of(batch, other, column, may).below(batch.pages);
    const std::uint32_t lanes = arch::ballot(page >= 0 && page == entry.below(batch.pages));
    if (lanes != 0) return std::min(first + arch::lowest_bit(lanes), own);
  }
  return -1;
}

// How many of the first `keys` lie in the same pages.
FOVEAL_DEVICE int common_keys(const PagedBatch& batch, int own, int leader, int keys) {
  constexpr int kAtOnce = 16;
  const int columns = own == leader ? 0 : batch.column_of(keys - 1) + 1;
#pragma unroll 1
  for (int first = 0; first < columns; first += kAtOnce * tile::kWarpThreads) {
    StoredIndex ours[kAtOnce];
    StoredIndex theirs[kAtOnce];
    const auto column = [&](int i) { return first + i * tile::kWarpThreads + tile::lane_index(); };
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      ours[i] = entry_of(batch, own, column(i), column(i) < columns);
      theirs[i] = entry_of(batch, leader, column(i), column(i) < columns);
    }
    int differs = columns;
#pragma unroll
    for (int i = kAtOnce - 1; i >= 0; --i)
      if (ours[i].low != theirs[i].low || ours[i].high != theirs[i].high) differs = column(i);
    if (!arch::any_lane(differs < columns)) continue;
#pragma unroll 1
    for (int distance = 1; distance < tile::kWarpThreads; distance *= 2)
      differs = std::min(differs, arch::shuffle_xor(differs, distance));
    return differs * batch.page_size();
  }
  return keys;
}

FOVEAL_DEVICE Match find_match(const PagedBatch& batch, const Candidates& candidates, int own) {
  bool has_company = false;
#pragma unroll 4
  for (int other = tile::lane_index(); other < batch.requests; other += tile::kWarpThreads)
    has_company |= other != own && candidates.pages[other] == candidates.pages[own];
  if (!arch::any_lane(has_company) || candidates.pages[own] < 0) return {};

  int mark = 0;
  while (kLeastSharedKeys << mark <= candidates.keys[own] / 2) ++mark;
#pragma unroll 1
  for (; mark >= 0; --mark) {
    const int leader = leader_at(batch, candidates, own, kLeastSharedKeys << mark);
    if (leader < 0) continue;
    const int keys =
        common_keys(batch, own, leader, std::min(candidates.keys[own], candidates.keys[leader]));
    if (keys >= kLeastSharedKeys << mark) return {mark * kMostRequests + leader, keys & -kGrain};
  }
  return {};
}

struct MatchParams {
  PagedBatch batch;
  ScoreOptions options;
  int group_heads;
  Match* matches;
  std::uint32_t* tickets_drawn;
};

FOVEAL_KERNEL(kMatchThreads, 1)
void match_prefixes_kernel(const FOVEAL_GRID_CONSTANT MatchParams params) {
  auto& candidates = arch::shared_storage<Candidates>();
  const PagedBatch& batch = params.batch;
  const int thread = arch::thread_index();
  arch::wait_for_previous_kernel();
  arch::allow_next_kernel();
  if (arch::block_index() == 0 && thread == 0) *params.tickets_drawn = 0;
  if (params.matches == nullptr) return;

  if (thread < batch.requests) {
    const StoredIndex entry = entry_of(batch, thread, batch.column_of(kLeastSharedKeys - 1), true);
    const Request request = batch.request(thread);
    const int rows = request.rows.count * params.group_heads;
    const int keys = request.visible_keys(params.options, 0).end;
    const bool may = rows > 0 && rows <= kMostMemberRows && keys >= kLeastSharedKeys;
    candidates.keys[thread] = keys;
    candidates.pages[thread] = may ? entry.below(batch.pages) : -1;
  }
  arch::sync_block();
  const int own = arch::block_index() * kMatchWarps + tile::warp_index();
  if (own >= batch.requests) return;
  const Match match = find_match(batch, candidates, own);
  if (tile::lane_index() == 0) params.matches[own] = match;
}

}  // namespace

void launch_matching(const Params& params, void* stream) {
  const PagedBatch& batch = params.problem.batch;
  arch::launch<match_prefixes_kernel>(
      {.blocks = params.matches != nullptr ? ceil_div(batch.requests, kMatchWarps) : 1,
       .threads = kMatchThreads,
       .shared_bytes = sizeof(Candidates),
       .overlap_previous = true},
      stream,
      MatchParams{batch, params.problem.options, params.group_heads.value(), params.matches,
                  params.tickets_drawn});
}

}  // namespace foveal::gpu::paged::batch
