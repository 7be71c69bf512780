#pragma once

#include "core/paged_problem.h"
#include "foveal/context.h"
#include "kernels/common/audit/log.h"
#include "kernels/common/target.h"

namespace foveal::gpu::indexer {

// The problem is as gpu.h describes, and its pages hold kListBlockKeys keys.
void launch(const SelectProblem& problem, const Target& target, const audit::Log& log,
            const Context& context);

}  // namespace foveal::gpu::indexer
