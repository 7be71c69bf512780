// The pre-pass of every backward kernel.
#pragma once

#include "core/backward_problem.h"
#include "foveal/context.h"
#include "kernels/common/audit/sequences.h"
#include "kernels/common/row_terms.h"

namespace foveal::gpu::backward {

// Queues the kernel that finds the terms and the sinks' shares, and audits the offsets and lengths.
// It also zeroes the gradients of queries that are not live, and of keys outside every sequence, so
// that later kernels write only the rest. Without queries or without keys, that is every gradient.
// Rows are aligned, and d_out has 16 bits.
RowTerms find_row_terms(const BackwardProblem& problem, const audit::Sequences& audited,
                        const Context& context);

}  // namespace foveal::gpu::backward
