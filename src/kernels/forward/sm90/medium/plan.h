// Chooses how to cut a call into work items, from its shapes alone.
#pragma once

#include "core/attention_problem.h"
#include "kernels/forward/sm90/dense/params.h"

namespace foveal::gpu::medium {

// With splits, each block has one item, and a cluster has the splits of one.
struct Plan : dense::Plan {
  int ticket_items = 1;
};

// The first entry of kConfigs that can serve the problem.
int choose_config(const AttentionProblem& problem);

Plan make_plan(const AttentionProblem& problem, int num_sms);

}  // namespace foveal::gpu::medium
