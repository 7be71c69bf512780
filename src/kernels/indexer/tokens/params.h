// What the kernels of `select_tokens` are told.
//
// A call takes its tokens in slices, whose scores fit a bounded scratch. A score.cu leaves each
// score there as a rank, and the largest rank of each run of 8 keys. rank.cu turns those into
// lists.
#pragma once

#include <cstdint>

#include "core/arithmetic.h"
#include "core/token_problem.h"
#include "core/views.h"
#include "kernels/common/audit/log.h"

namespace foveal::gpu {
struct Call;
}

namespace foveal::gpu::indexer::tokens {

inline constexpr int kMostSliceTokens = 1024;
inline constexpr int kTileKeys = 64;
inline constexpr int kRunKeys = 8;

// A token's ranks are written up to a multiple of this, with 0 for the keys that it does not see.
// Its maxima can then be read four at a time.
inline constexpr int kPaddedKeys = 4 * kRunKeys;

struct Params {
  TokenProblem problem{};
  TokenRange slice{};
  std::uint32_t* ranks = nullptr;   // `pitch` for each of the slice's tokens; null without lists
  std::uint32_t* maxima = nullptr;  // `pitch / kRunKeys` for each
  std::int64_t pitch = 0;
  audit::Log log{};  // only for the first slice, which audits the whole call
};

using LaunchScore = void (*)(const Params& params, const Call& call);

// `group_tokens` neighbours share their reading of keys.
void run_slices(const TokenProblem& problem, const Call& call, int group_tokens,
                LaunchScore launch_score);

void launch_rank(const Params& params, const Call& call);

namespace sm80 {

inline constexpr int kColumns = 128;  // the heads of a group's tokens
inline constexpr int kHeadStep = 8;

constexpr int group_tokens(int heads) { return kColumns / round_up(heads, kHeadStep); }

void launch_score(const Params& params, const Call& call);

}  // namespace sm80

namespace sm90 {

inline constexpr int kWarpgroups = 2;  // of consumers
inline constexpr int kLaneHeads = 32;
inline constexpr int kMostHeads = 2 * kLaneHeads;

constexpr int warpgroup_tokens(int heads) { return heads <= kLaneHeads ? 4 : 2; }

// That one copy takes, and that lie in one page.
constexpr int box_keys(const TokenProblem& problem) {
  const int keys =
      problem.keys.has_table() ? problem.keys.batch.page_size() | kTileKeys : kTileKeys;
  return keys & -keys;
}

void launch_score(const Params& params, const Call& call);

}  // namespace sm90

}  // namespace foveal::gpu::indexer::tokens
