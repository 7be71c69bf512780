// Chooses how to cut a call into work items, from its shapes alone: lengths stay on the device.
#pragma once

#include "core/attention_problem.h"
#include "kernels/forward/sm90/dense/params.h"

namespace foveal::gpu::dense {

// The first entry of kConfigs that can serve the problem.
int choose_config(const AttentionProblem& problem);

Plan make_plan(const AttentionProblem& problem, int config_idx, int num_sms);

}  // namespace foveal::gpu::dense
