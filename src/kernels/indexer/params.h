// What the indexer's kernels are told. A row is a token and a head: token * heads + head.
//
// A score.cu leaves either every block's score or, in place of those, a few short lists for each
// row. rank.cu turns whichever it is into the result.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/arithmetic.h"
#include "core/paged_problem.h"
#include "core/views.h"
#include "kernels/common/audit/log.h"

namespace foveal::gpu {
struct Call;
}

namespace foveal::gpu::indexer {

// A block and its score, as a number that is larger for the better one. 0 stands for no block.
using Candidate = std::uint64_t;

// The largest top-k that needs no scores in memory.
inline constexpr int kListLength = 16;

struct alignas(16) List {
  Candidate entries[kListLength];  // best first
};

// A row's keys may be split among thread blocks. These are the lists of all but its first portion.
struct alignas(8) LaterLists {
  int first;
  int count;
};

struct RowLists {
  List* lists = nullptr;        // one for each row, and then `stride` for each thread block
  LaterLists* later = nullptr;  // for each row
  int stride = 0;
};

struct Selection {
  SelectProblem problem{};
  TokenRange slice{};  // the tokens of this launch; `problem.scores` starts at the first
  Divisor heads{};
  RowLists lists{};  // present if `problem.scores` is not
  audit::Log log{};

  [[nodiscard]] constexpr bool keeps_lists() const { return lists.lists != nullptr; }

  [[nodiscard]] constexpr std::int64_t score_offset(int token, int head) const {
    return problem.scores_strides.offset(0, token - slice.first, head);
  }

  // The part of a request that is in the slice.
  [[nodiscard]] constexpr Request request(int index) const {
    const Request whole = problem.batch.request(index);
    const int first = std::max(whole.rows.first, slice.first);
    const int end = std::min(whole.rows.first + whole.rows.count, slice.first + slice.count);
    if (end <= first) return {};
    return {{first, end - first}, whole.keys, whole.first_position + (first - whole.rows.first)};
  }
};

constexpr int blocks_before(int key_end) {
  return static_cast<int>(ceil_div<unsigned>(key_end, kListBlockKeys));
}

inline constexpr int kNarrowHead = 128;
inline constexpr int kWideHead = 256;

struct ScoreParams {
  Selection selection{};
  int warpgroups = 0;  // of consumers: 1, or as many as the kernel has room for
  Divisor tile_rows{};
  int tile_tokens = 0;  // to the nearest whole number
  Divisor requests{};
  int thread_requests = 0;   // how many requests each thread weighs
  float share_fraction = 0;  // a little over 1 / thread blocks, whichever way it is rounded
};

constexpr int score_threads(int warpgroups) { return (warpgroups + 1) * 128; }

namespace sm90 {

// Wide heads leave registers for only two.
constexpr int most_warpgroups(int head_dim) { return head_dim <= kNarrowHead ? 3 : 2; }

void launch_score(const ScoreParams& params, int thread_blocks, void* stream);

}  // namespace sm90

namespace sm80 {

inline constexpr int kMostWarpgroups = 2;

// Of 16 rows, in each warp. With one, loading the keys into registers takes longer than using them.
constexpr int row_sets(int head_dim, int warpgroups) {
  return head_dim <= kNarrowHead && warpgroups > 1 ? 2 : 1;
}

// On an SM. With few rows, one warp scores all of a block's pages, and holds each for
// most of the time that memory takes to bring the next. Two blocks, with slots of half the size,
// keep memory busy.
constexpr int resident_blocks(int head_dim, int sets) {
  return head_dim <= kNarrowHead && sets == 1 ? 2 : 1;
}

void launch_score(const ScoreParams& params, int thread_blocks, void* stream);

}  // namespace sm80

// Scores on the tensor cores with `launch_score`, which is Hopper's if the target is, and ranks.
void select(const SelectProblem& problem, const Call& call,
            void (*launch_score)(const ScoreParams&, int, void*));

// It leaves scores, never lists.
void launch_score_fp32(const Selection& selection, int num_sms, void* stream);

// `most_candidates` bounds a row's scores, or the entries of its later lists.
void launch_rank(const Selection& selection, int most_candidates, int num_sms, void* stream);

}  // namespace foveal::gpu::indexer
