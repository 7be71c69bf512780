#pragma once

#include "core/attention_problem.h"
#include "kernels/common/route.h"

namespace foveal::gpu::medium {

extern const Route<AttentionProblem> kRoute;

}  // namespace foveal::gpu::medium
