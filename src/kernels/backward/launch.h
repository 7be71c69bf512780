#pragma once

#include "core/backward_problem.h"
#include "foveal/context.h"
#include "kernels/common/row_terms.h"
#include "kernels/common/target.h"

namespace foveal::gpu::backward {

void launch(const BackwardProblem& problem, const Target& target, const Context& context);

// Queues the kernels that write d_q of the live queries, and d_k and d_v of the sequences' keys.
// There are queries and keys, a tensor map can describe all rows, and d_out has the inputs' type.
// `terms` stands in for out and the LSE, which are not read. A row whose LSE is large gets new
// terms, and a new share of d_sinks; see core/large_lse.h.
void run_passes(const BackwardProblem& problem, const RowTerms& terms, const Target& target,
                const Context& context);

// The same with scores that are rounded to the inputs' type, as video attention's coarse stage
// does.
void run_rounded_passes(const BackwardProblem& problem, const RowTerms& terms, const Target& target,
                        const Context& context);

}  // namespace foveal::gpu::backward
