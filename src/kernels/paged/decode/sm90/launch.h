// Decode with lists on Hopper, for requests of a single token: one launch, and no scratch memory.
#pragma once

#include "core/paged_problem.h"
#include "kernels/common/audit/log.h"

namespace foveal::gpu::paged::decode::sm90 {

// It looks only at shapes and types.
bool suits(const PagedProblem& problem);

// The rows of q and of the output are aligned to 16 bytes.
void launch(const PagedProblem& problem, int num_sms, const audit::Log& log, void* stream);

}  // namespace foveal::gpu::paged::decode::sm90
