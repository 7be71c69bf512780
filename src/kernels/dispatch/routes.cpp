#include <array>

#include "kernels/backward/launch.h"
#include "kernels/common/route.h"
#include "kernels/delta/backward/launch.h"
#include "kernels/delta/launch.h"
#include "kernels/dispatch/routes.h"
#include "kernels/forward/short_keys/launch.h"
#include "kernels/forward/sm80/launch.h"
#include "kernels/indexer/launch.h"
#include "kernels/indexer/tokens/launch.h"
#include "kernels/paged/launch.h"

namespace foveal::gpu {
namespace {

constexpr std::array kAttention{&paged::decode::sm80::kDenseCache, &forward::short_keys::kRoute,
                                &forward::sm80::kGather, &forward::sm80::kDense};
constexpr std::array kFineStage{&forward::sm80::kFineStage};
constexpr std::array kBackward{&backward::sm80::kSinglePass, &backward::sm80::kRoute};
constexpr std::array kPaged{&paged::topk_prefill::kSm80, &paged::prefill::kSm80,
                            &paged::decode::sm80::kRoute};
constexpr std::array kIndexer{&indexer::kRank, &indexer::kFp32, &indexer::kSm80};
constexpr std::array kTokens{&indexer::tokens::kSm80};
constexpr std::array kDelta{&delta::chunked::kSm80, &delta::kRecurrent};
constexpr std::array kDeltaBackward{&delta::backward::chunked::kSm80, &delta::backward::kRecurrent};

constexpr Routes kRoutes{kAttention, kFineStage, kBackward,     kPaged,
                         kIndexer,   kDelta,     kDeltaBackward};

}  // namespace

const Routes& portable_routes() { return kRoutes; }

Table<indexer::tokens::Problem> portable_token_routes() { return kTokens; }

}  // namespace foveal::gpu
