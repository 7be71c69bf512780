#pragma once

#include "core/latent_problem.h"
#include "foveal/context.h"
#include "kernels/common/audit/log.h"
#include "kernels/common/target.h"

namespace foveal::gpu::latent {

void launch_append(const AppendLatentProblem& problem, const audit::Log& log,
                   const Context& context);

namespace sm80 {

// It takes every call.
void launch(const LatentProblem& problem, const Target& target, const audit::Log& log,
            const Context& context);

}  // namespace sm80
}  // namespace foveal::gpu::latent
