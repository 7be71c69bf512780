// Each function queues the portable kernel on the current device, with the small kernels before and
// after it.
#pragma once

#include "core/attention_problem.h"
#include "core/paged_problem.h"
#include "core/video_problem.h"
#include "foveal/context.h"
#include "kernels/common/audit/sequences.h"
#include "kernels/forward/sm80/plan.h"

namespace foveal::gpu::forward::sm80 {

// A problem with a block pattern has nothing in `audited`.
void launch(const AttentionProblem& problem, const audit::Sequences& audited, int num_sms,
            const Context& context);

// For a problem of which `gathers_faster` holds.
void launch_gathered(const AttentionProblem& problem, int num_sms, const Context& context);

void launch_video(const VideoProblem& problem, int num_sms, const Context& context);

// The problem's K and V are a cache's, and its sequences are the batch's requests. If those are
// packed, the ones of at most `short_rows` rows are not served.
void launch_paged(const AttentionProblem& problem, const PagedBatch& batch, int short_rows,
                  Splitting splitting, int num_sms, const Context& context);

}  // namespace foveal::gpu::forward::sm80
