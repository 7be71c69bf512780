#include <array>
#include <span>

#include "core/attention_problem.h"
#include "kernels/backward/launch.h"
#include "kernels/common/route.h"
#include "kernels/delta/backward/launch.h"
#include "kernels/delta/launch.h"
#include "kernels/dispatch/routes.h"
#include "kernels/forward/short_keys/launch.h"
#include "kernels/forward/sm80/launch.h"
#include "kernels/forward/sm90/block_sparse/launch.h"
#include "kernels/forward/sm90/dense/launch.h"
#include "kernels/forward/sm90/medium/launch.h"
#include "kernels/indexer/launch.h"
#include "kernels/indexer/tokens/launch.h"
#include "kernels/paged/launch.h"

namespace foveal::gpu {
namespace {

// The portable kernel gathers what the block-sparse one cannot, such as inner masks. But here it
// must beat a dense kernel that is about this many times as fast as its own.
constexpr double kDenseSpeed = 2.1;

bool gather_fits(const AttentionProblem& problem, const Target& target) {
  if (!problem.blocks.present()) return false;
  if (!dense::kRoute.fits(problem, target)) return forward::sm80::kGather.fits(problem, target);
  return forward::sm80::gathers_faster(problem, dense::masked_tiles(problem, target), kDenseSpeed);
}

const Route<AttentionProblem> kGather = forward::sm80::kGather.with(gather_fits);

// With more rows for each KV head, the decode kernel's products are too slow for Hopper's memory.
bool few_queries_fit(const AttentionProblem& problem, const Target& target) {
  constexpr int kMostRows = 32;
  return problem.q_tokens <= kMostRows / (problem.heads / problem.kv_heads) &&
         paged::decode::sm80::kDenseCache.fits(problem, target);
}

const Route<AttentionProblem> kFewQueries = paged::decode::sm80::kDenseCache.with(few_queries_fit);

// The host cannot see whether a packed batch has long sequences too, so each kernel takes its own.
void launch_short_and_long(const AttentionProblem& problem, const Call& call) {
  using forward::short_keys::kMostPackedRows;
  forward::short_keys::launch_short_ones(problem, call);
  if (problem.cu_seqlens_q.present() && problem.q_tokens > kMostPackedRows)
    dense::launch_long_ones(problem, kMostPackedRows, call.unaudited());
}

const Route<AttentionProblem> kShortKeys{forward::short_keys::kRoute.name,
                                         forward::short_keys::kRoute.covers,
                                         forward::short_keys::kRoute.fits, launch_short_and_long};

constexpr int kSpecialRoutes = 3;  // they come first
constexpr std::array kAttention{&kFewQueries,          &medium::kRoute, &kShortKeys,
                                &block_sparse::kRoute, &kGather,        &dense::kRoute,
                                &forward::sm80::kDense};
constexpr std::array kFineStage{&block_sparse::kFineStage, &forward::sm80::kFineStage};
constexpr std::array kBackward{&backward::sm90::kOneTile, &backward::sm90::kOnePass,
                               &backward::sm90::kTwoPass, &backward::sm80::kRoute};
constexpr std::array kPaged{&paged::decode::sm90::kRoute, &paged::topk_prefill::kUnions,
                            &paged::topk_prefill::kSm90,  &paged::topk_prefill::kSm80,
                            &paged::prefill::kSm90,       &paged::batch::kSm90,
                            &paged::prefill::kSm80,       &paged::decode::sm80::kRoute};
constexpr std::array kIndexer{&indexer::kRank, &indexer::kFp32, &indexer::kSm90};
constexpr std::array kTokens{&indexer::tokens::kSm90, &indexer::tokens::kSm80};
constexpr std::array kDelta{&delta::chunked::kSm90, &delta::kRecurrent};
constexpr std::array kDeltaBackward{&delta::backward::chunked::kSm90, &delta::backward::kRecurrent};

constexpr Routes routes_with(Table<AttentionProblem> attention) {
  return {attention, kFineStage, kBackward, kPaged, kIndexer, kDelta, kDeltaBackward};
}

constexpr Routes kRoutes = routes_with(kAttention);
constexpr Routes kGeneralRoutes = routes_with(std::span(kAttention).subspan(kSpecialRoutes));

}  // namespace

const Routes& hopper_routes(bool general) { return general ? kGeneralRoutes : kRoutes; }

Table<indexer::tokens::Problem> hopper_token_routes() { return kTokens; }

latent::LauncherChoice hopper_latent_choice() { return latent::hopper_launcher; }

}  // namespace foveal::gpu
