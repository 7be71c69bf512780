#pragma once

#include "core/attention_problem.h"
#include "core/video_problem.h"
#include "foveal/context.h"

namespace foveal::gpu::block_sparse {

// Whether this kernel can serve a problem with a block pattern, and should be faster than the dense
// kernel, whose tiles have this many tokens and keys.
bool suits(const AttentionProblem& problem, int dense_tokens, int dense_keys, int num_sms);

void launch(const AttentionProblem& problem, int num_sms, const Context& context);
void launch_video(const VideoProblem& problem, int num_sms, const Context& context);

}  // namespace foveal::gpu::block_sparse
