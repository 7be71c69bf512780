#pragma once

#include "core/attention_problem.h"
#include "foveal/context.h"
#include "kernels/common/audit/sequences.h"
#include "kernels/forward/sm90/dense/pages.h"
#include "kernels/forward/sm90/dense/params.h"

namespace foveal::gpu::dense {

// Queues the attention kernel on the current device, with the small kernels before and after it.
void launch(const AttentionProblem& problem, const Plan& plan, const Context& context,
            const Pages& pages = {}, const audit::Sequences& audited = {});

}  // namespace foveal::gpu::dense
