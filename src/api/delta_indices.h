#pragma once

#include "api/dispatch.h"
#include "core/delta_problem.h"
#include "foveal/context.h"
#include "foveal/delta_rule.h"

namespace foveal::api {

// Checks the sequences' lengths and slots. On a GPU, what needs the values of an index tensor is
// checked only if `checks_index_values` says so.
void check_delta_indices(const DeltaProblem& problem, const DeltaRuleArgs& args, Backend backend,
                         const Context& context);

}  // namespace foveal::api
