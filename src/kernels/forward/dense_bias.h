#pragma once

#include <cstdint>

#include "core/attention_problem.h"
#include "foveal/context.h"

namespace foveal::gpu::forward {

inline constexpr int kBiasRunKeys = 8;

// The problem's mask, or a copy in scratch memory: a bias in fp32 or the inputs' type, whose rows
// are mappable, and can be read up to a multiple of kBiasRunKeys adjacent keys.
ElementMask as_dense_bias(const AttentionProblem& problem, const Context& context);

// The elements of that copy, or 0 if there is none.
std::int64_t copied_bias(const AttentionProblem& problem);

}  // namespace foveal::gpu::forward
