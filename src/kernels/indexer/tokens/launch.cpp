#include "kernels/indexer/tokens/launch.h"

#include <algorithm>
#include <cstdint>

#include "core/arithmetic.h"
#include "core/half.h"
#include "core/token_problem.h"
#include "kernels/common/alignment.h"
#include "kernels/common/needs.h"
#include "kernels/common/route.h"
#include "kernels/common/scratch.h"
#include "kernels/indexer/tokens/params.h"

namespace foveal::gpu::indexer::tokens {
namespace {

using Count = std::int64_t;
using enum Needs;

// A slice has more only if one token does.
constexpr Count kMostSliceScores = Count{1} << 26;

// The slices are equal, and hold whole groups if they can.
int slice_tokens(int tokens, Count token_scores, int group_tokens) {
  const auto most = static_cast<int>(
      std::clamp<Count>(kMostSliceScores / std::max<Count>(token_scores, 1), 1, kMostSliceTokens));
  const int even = ceil_div(tokens, ceil_div(tokens, most));
  return std::min({round_up(even, group_tokens), most, tokens});
}

void launch_sm80(const Problem& problem, const Call& call) {
  run_slices(problem, call, sm80::group_tokens(problem.heads), sm80::launch_score);
}

}  // namespace

Needs needs_of(const Problem& problem) {
  const auto when = [](bool condition, Needs needs) { return condition ? needs : none; };
  return when(problem.keys.batch.cu_seqlens_q.present(), varlen) |
         when(is_fp8(problem.q.dtype) || is_fp8(problem.cache.rows.dtype), fp8) |
         when(problem.spans.present(), scores);
}

const Route<Problem> kSm80{"indexer/tokens/sm80", varlen | fp8 | scores, nullptr, launch_sm80};

void run_slices(const TokenProblem& problem, const Call& call, int group_tokens,
                LaunchScore launch_score) {
  const int tokens = problem.keys.batch.tokens;
  const bool ranks = problem.lists != nullptr;
  Params params{.problem = problem, .log = call.log};
  params.problem.q = mappable(problem.q, {1, tokens, problem.heads, kIndexChannels}, call.context);
  if (ranks) params.pitch = round_up(problem.keys.batch.most_keys(), kPaddedKeys);
  const int step = slice_tokens(tokens, params.pitch, group_tokens);
  if (ranks) {
    params.ranks =
        scratch<std::uint32_t>(call.context, step * (params.pitch + params.pitch / kRunKeys));
    params.maxima = params.ranks + step * params.pitch;
  }
  for (int first = 0; first < tokens; first += step) {
    params.slice = {first, std::min(step, tokens - first)};
    launch_score(params, call);
    if (ranks) launch_rank(params, call);
    params.log = {};
  }
}

}  // namespace foveal::gpu::indexer::tokens
