#pragma once

#include "core/latent_problem.h"
#include "foveal/context.h"
#include "kernels/common/audit/log.h"
#include "kernels/common/target.h"

namespace foveal::gpu::latent {

void launch_append(const AppendLatentProblem& problem, const audit::Log& log,
                   const Context& context);

struct Params;
using PieceLauncher = void (*)(const Params& params, void* stream);

// Hopper's kernel for tiles of so many rows, or null if the portable one is to take them. Only a
// 16-bit cache may have tiles of 64.
PieceLauncher hopper_launcher(const LatentCache& cache, int rows);
using LauncherChoice = decltype(&hopper_launcher);

// It takes every call. `hopper` is null if the device cannot run those kernels.
void launch(const LatentProblem& problem, const Target& target, LauncherChoice hopper,
            const audit::Log& log, const Context& context);

}  // namespace foveal::gpu::latent
