// The CPU back end, as dispatch sees it. A problem has at least one output row.
#pragma once

#include "core/attention_problem.h"
#include "core/merge_problem.h"

namespace foveal::cpu {

void attention(const AttentionProblem& problem);
void merge(const MergeProblem& problem);

// The name of the one that calls use.
const char* instruction_set();

}  // namespace foveal::cpu
