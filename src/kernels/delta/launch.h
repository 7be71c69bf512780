// The routes of `delta_rule`.
#pragma once

#include "core/delta_problem.h"
#include "kernels/common/route.h"

namespace foveal::gpu::delta {

namespace chunked {
extern const Route<DeltaProblem> kSm80;
extern const Route<DeltaProblem> kSm90;
}  // namespace chunked

// Token by token. It needs no scratch memory.
extern const Route<DeltaProblem> kRecurrent;

}  // namespace foveal::gpu::delta
