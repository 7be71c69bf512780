#pragma once

#include "core/attention_problem.h"

namespace foveal::cpu {

// For a problem that has a block pattern.
void block_attention(const AttentionProblem& problem);

}  // namespace foveal::cpu
