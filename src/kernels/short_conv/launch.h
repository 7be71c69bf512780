#pragma once

#include "core/short_conv_problem.h"
#include "foveal/context.h"
#include "kernels/common/audit/log.h"
#include "kernels/common/target.h"

namespace foveal::gpu::conv {

// Each queues its kernels on the current device, and audits the indices if the log is present.
void launch(const ShortConvProblem& problem, const Target& target, const audit::Log& log,
            const Context& context);
void launch(const ShortConvBackwardProblem& problem, const Target& target, const audit::Log& log,
            const Context& context);

}  // namespace foveal::gpu::conv
