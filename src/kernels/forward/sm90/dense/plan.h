// Chooses how to cut a call into work items, from its shapes alone: lengths stay on the device.
#pragma once

#include "core/attention_problem.h"
#include "kernels/common/route.h"
#include "kernels/forward/sm90/dense/pages.h"
#include "kernels/forward/sm90/dense/params.h"
#include "kernels/forward/sm90/dense/workload.h"

namespace foveal::gpu::dense {

// The first entry of kConfigs that can serve the problem.
int choose_config(const AttentionProblem& problem);

Plan make_plan(const AttentionProblem& problem, int num_sms);

// The rest of a plan that has the shape of an item. A ticket stands for `ticket_heads` heads.
void count_items(Plan& plan, const AttentionProblem& problem, int ticket_heads, int num_sms);

// Most of a varlen batch's requests may be short, so it is planned as one that has all the rows.
Plan plan_mixed_batch(AttentionProblem problem, int short_rows, bool may_split, int num_sms);

// All but the maps and what needs scratch memory.
Params params_for(const AttentionProblem& problem, const Plan& plan, int ticket_heads,
                  const Pages& pages, const Call& call);

}  // namespace foveal::gpu::dense
