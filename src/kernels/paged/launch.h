// The routes of `paged_attention`.
#pragma once

#include "core/attention_problem.h"
#include "core/paged_problem.h"
#include "kernels/common/route.h"

namespace foveal::gpu::paged {

// The decode kernel shares a block among a few tokens, and prefill among all that see it. So a
// prefill route leaves the requests of up to this many rows to decode.
inline constexpr int kShortRows = 16;

// Each route's queries and output are as `mappable` leaves them.
void launch(const PagedProblem& problem, const Call& call);

namespace decode::sm80 {
extern const Route<PagedProblem> kRoute;
// The short requests of a varlen batch, and its rows of padding. With any other it does nothing.
extern const Route<PagedProblem> kShortRequests;
// A few queries of `attention`, whose keys are not paged.
extern const Route<AttentionProblem> kDenseCache;
}  // namespace decode::sm80

namespace decode::sm90 {
extern const Route<PagedProblem> kRoute;
}

namespace batch {
extern const Route<PagedProblem> kSm90;
}

namespace prefill {
extern const Route<PagedProblem> kSm80;
extern const Route<PagedProblem> kSm90;
}  // namespace prefill

namespace topk_prefill {
extern const Route<PagedProblem> kSm80;
extern const Route<PagedProblem> kSm90;
extern const Route<PagedProblem> kUnions;
}  // namespace topk_prefill

// Whether the batch may hold a request that is worth a prefill route's launches.
bool may_need_prefill(const PagedBatch& batch);

// The decode kernels audit what they read; prefill has time for a launch that does.
void audit_prefill(const PagedProblem& problem, const Call& call);

}  // namespace foveal::gpu::paged
