#pragma once

#include "core/attention_problem.h"
#include "core/video_problem.h"
#include "foveal/context.h"

namespace foveal::gpu::sparse {

// Whether this kernel can serve a problem with a block pattern, and should be faster than the dense
// kernel, whose tiles have this many tokens and keys.
bool suits(const AttentionProblem& problem, int dense_tokens, int dense_keys, int multiprocessors);

void launch(const AttentionProblem& problem, int multiprocessors, const Context& context);
void launch_video(const VideoProblem& problem, int multiprocessors, const Context& context);

}  // namespace foveal::gpu::sparse
