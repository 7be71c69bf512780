// Dequantizes FP8 keys and values once, for calls in which many rows share each key.
#pragma once

#include "core/attention_problem.h"
#include "foveal/context.h"

namespace foveal::gpu::forward::sm80 {

// Whether that should be faster than to dequantize them in the loop.
bool dequantizes_first(const AttentionProblem& problem);

// Queues a kernel that writes K and V to scratch memory, and returns the problem with those. K is
// fp16 and V bf16, both exactly. Each head's tokens are adjacent, and padded with zeros to the
// instance's width. With `inputs_ready`, it runs beside the previous kernel, which must have waited
// for the inputs.
AttentionProblem with_dequantized_keys(AttentionProblem problem, bool inputs_ready,
                                       const Context& context);

}  // namespace foveal::gpu::forward::sm80
