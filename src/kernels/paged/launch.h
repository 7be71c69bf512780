#pragma once

#include "core/paged_problem.h"
#include "foveal/context.h"
#include "kernels/common/audit/log.h"
#include "kernels/common/target.h"

namespace foveal::gpu::paged {

// Each request goes to the decode kernel or to a prefill kernel, by its number of rows.
void launch(const PagedProblem& problem, const Target& target, const audit::Log& log,
            const Context& context);

}  // namespace foveal::gpu::paged
