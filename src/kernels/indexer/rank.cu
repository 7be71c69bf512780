// Writes each row's best blocks in order, from its scores or from its portions' lists.
//
// A row has one warp, or a whole thread block if rows are few and long. A round finds the next
// kListLength entries: each warp searches its chunks of the row, and their finds are then merged.
//
// Blocks that start beside the scoring kernel rehearse on made-up candidates while they wait. Their
// code would otherwise come from DRAM, a line at a time, when all else is done.
#include <algorithm>
#include <cstdint>

#include "arch/launch.cuh"
#include "arch/sm80/overlap.cuh"
#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "core/block_scores.h"
#include "core/paged_problem.h"
#include "kernels/common/audit/paged.cuh"
#include "kernels/common/token_owner.cuh"
#include "kernels/indexer/candidate.cuh"
#include "kernels/indexer/params.h"
#include "kernels/indexer/shortlist.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::indexer {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * tile::kWarpThreads;
constexpr int kBlocksPerMultiprocessor = 4;

struct RankParams {
  Selection selection;
  bool shares_rows;
  bool rehearses;
  int row_blocks;  // one more audits the requests, unless a scoring kernel has
};

struct RankStorage {
  List best[kWarps];
  Shortlist::Pool pools[kWarps];
  Candidate ceilings[kWarps];  // the last entry of a row's previous round
};

class RowRanker {
 public:
  // This warp is number `member` of the row's.
  FOVEAL_DEVICE RowRanker(const Selection& selection, int row, int warp, int member)
      : selection_(selection),
        shared_(arch::shared_storage<RankStorage>()),
        row_(row),
        token_(row / selection.heads),
        head_(row % selection.heads),
        visible_(blocks_before(owner_of(selection.problem.batch, token_).key_end)),
        warp_(warp),
        member_(member) {}

  FOVEAL_DEVICE void run(int warps, bool rehearses) {
#pragma unroll 1
    for (int runs = rehearses ? 2 : 1; runs > 0; --runs) {
      real_ = runs == 1;
      if (real_) arch::wait_for_previous_kernel();
      rank(warps);
      if (!real_ && warps > 1) arch::sync_block();
    }
  }

 private:
  static constexpr int kRehearsedLists = 4;

  FOVEAL_DEVICE void rank(int warps) {
    const SelectProblem& problem = selection_.problem;
    const int live = std::min(visible_, problem.topk);
    if (member_ == 0) {
#pragma unroll 1
      for (int entry = live + tile::lane_index(); entry < problem.topk; entry += tile::kWarpThreads)
        write(entry, -1);
    }
    if (live == 0) return;

    count_ = visible_;
    if (selection_.keeps_lists()) {
      const LaterLists later =
          real_ ? selection_.lists.later[row_] : LaterLists{0, kRehearsedLists};
      if (member_ == 0 && real_) {
        inherited_ = selection_.lists.lists[row_].entries[tile::lane_index() % kListLength];
      }
      first_list_ = later.first;
      count_ = later.count * kListLength;
    }
    members_ = std::clamp(ceil_div(count_, int{kChunkCandidates}), 1, warps);
    if (member_ >= members_) return;
    Candidate ceiling = ~Candidate{0};
#pragma unroll 1
    for (int done = 0; done < live; done += kListLength) {
      search(ceiling);
      ceiling = write_round(done, live);
    }
  }

  FOVEAL_DEVICE void write(int entry, int block) const {
    const SelectProblem& problem = selection_.problem;
    if (!real_) return;
    problem.blocks[problem.blocks_strides.offset(0, token_, head_) + entry * problem.entry_stride] =
        block;
  }

  FOVEAL_DEVICE void meet() const {
    if (members_ > 1) {
      arch::named_barrier_sync(1, members_ * tile::kWarpThreads);
    } else {
      arch::sync_warp();
    }
  }

  // Loads past the end repeat the last, so that none waits behind a branch.
  template <int Count>
  FOVEAL_DEVICE void load_chunk(Candidate (&chunk)[Count], int own_first) const {
    const SelectProblem& problem = selection_.problem;
    const auto index = [&](int i) {
      return std::min(own_first + i * tile::kWarpThreads, count_ - 1);
    };
    if (selection_.keeps_lists()) {
#pragma unroll
      for (int i = 0; i < Count; ++i) {
        const unsigned place = index(i);
        const List& list =
            selection_.lists
                .lists[first_list_ + (real_ ? place / kListLength * selection_.lists.stride : 0)];
        chunk[i] = real_ ? list.entries[place % kListLength] : place + 1;
      }
      return;
    }
    const float* const row = problem.scores + selection_.score_offset(token_, head_);
    float scores[Count];
#pragma unroll
    for (int i = 0; i < Count; ++i) scores[i] = real_ ? row[index(i) * problem.score_stride] : 0;
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      chunk[i] = candidate(rank_of(forced_score(problem, scores[i], index(i), visible_)),
                           tag_of(index(i)));
    }
  }

  template <int Count>
  FOVEAL_DEVICE void offer_chunk(int first, Candidate ceiling) const {
    const int own_first = first + tile::lane_index();
    Candidate chunk[Count];
    load_chunk(chunk, own_first);
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      if (own_first + i * tile::kWarpThreads >= count_ || chunk[i] >= ceiling) chunk[i] = 0;
    }
    Shortlist(shared_.best[warp_], shared_.pools[warp_]).offer(chunk);
  }

  // Leaves this warp's best candidates under `ceiling` in shared memory.
  FOVEAL_DEVICE void search(Candidate ceiling) const {
    const int lane = tile::lane_index();
    if (lane < kListLength) shared_.best[warp_].entries[lane] = inherited_;
    arch::sync_warp();
#pragma unroll 1
    for (int first = member_ * kChunkCandidates; first < count_;
         first += members_ * kChunkCandidates) {
      if (count_ - first <= tile::kWarpThreads) {
        offer_chunk<1>(first, ceiling);
      } else {
        offer_chunk<kLaneCandidates>(first, ceiling);
      }
    }
  }

  // Returns the round's last candidate, if it is a full one.
  [[nodiscard]] FOVEAL_DEVICE Candidate write_round(int done, int live) const {
    const int lane = tile::lane_index();
    const int leader = warp_ - member_;
    meet();
    if (lane < kListLength) {
      const Candidate own = shared_.best[warp_].entries[lane];
      const int place =
          members_ == 1 ? lane
                        : count_better(reinterpret_cast<const Candidate*>(shared_.best + leader),
                                       members_ * kListLength, own);
      if (place < std::min(live - done, int{kListLength})) write(done + place, block_of(own));
      if (place == kListLength - 1 && own != 0) shared_.ceilings[leader] = own;
    }
    meet();
    return shared_.ceilings[leader];
  }

  const Selection& selection_;
  RankStorage& shared_;
  int row_;
  int token_;
  int head_;
  int visible_;
  int warp_;
  int member_;
  bool real_ = true;         // or else it is the rehearsal, which touches no global memory
  int members_ = 1;          // the warps that have chunks
  int count_ = 0;            // of scores, or of entries in the later lists
  int first_list_ = 0;       // of those
  Candidate inherited_ = 0;  // this lane's entry in the list of the row's first portion
};

FOVEAL_KERNEL(kThreads, kBlocksPerMultiprocessor)
void rank_kernel(const FOVEAL_GRID_CONSTANT RankParams params) {
  const Selection& selection = params.selection;
  const int heads = selection.heads.value();
  const int warp = tile::warp_index();
  const int index = params.shares_rows ? arch::block_index() : arch::block_index() * kWarps + warp;
  if (index >= selection.slice.count * heads) [[unlikely]] {
    if (arch::block_index() == params.row_blocks)
      audit::check_requests(selection.problem.batch, selection.log, {warp, kWarps});
    return;
  }
  RowRanker(selection, selection.slice.first * heads + index, warp, params.shares_rows ? warp : 0)
      .run(params.shares_rows ? kWarps : 1, params.rehearses);
}

}  // namespace

void launch_rank(const Selection& selection, int most_candidates, int num_sms, void* stream) {
  const int rows = selection.slice.count * selection.heads.value();
  const bool shares_rows =
      most_candidates > kChunkCandidates && rows <= kBlocksPerMultiprocessor * num_sms;
  // It reads lengths before it waits, so it may overlap only the kernel that makes its scores.
  const bool overlaps = selection.problem.q.data != nullptr;
  const int blocks = shares_rows ? rows : ceil_div(rows, kWarps);
  arch::launch<rank_kernel>(
      {.blocks = overlaps ? blocks : blocks + 1,
       .threads = kThreads,
       .shared_bytes = sizeof(RankStorage),
       .overlap_previous = overlaps},
      stream, RankParams{selection, shares_rows, overlaps && blocks <= num_sms, blocks});
}

}  // namespace foveal::gpu::indexer
