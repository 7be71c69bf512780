// The host's choices for the one-pass kernel, from shapes alone.
#pragma once

#include "core/attention_problem.h"
#include "core/tile_slots.h"
#include "kernels/backward/sm90/params.h"

namespace foveal::gpu::backward::sm90 {

bool has_score_options(const AttentionProblem& problem);

// Whether it needs a general instance of the one-pass kernel.
bool is_general(const AttentionProblem& problem);

// Of the instance that takes the problem's heads, which have up to kMostPairedHead channels.
int one_pass_channels(const AttentionProblem& problem);

TileSlots query_slots(const AttentionProblem& problem);
TileSlots key_slots(const AttentionProblem& problem, int tile_keys);

struct OnePassPlan {
  Chains chains{};
  int chain_tiles = 0;  // of sums, for each block
  bool all_chained = false;
  int parts = 1;
  double microseconds = 0;  // an estimate
};

OnePassPlan plan_one_pass(const AttentionProblem& problem, int num_sms);

// Sets `key_slots`, and all that says which block takes which item.
void order_items(OnePassParams& params, const OnePassPlan& plan, int num_sms);

// They have more products, but smaller items and no sums.
bool two_passes_are_faster(const AttentionProblem& problem, const OnePassPlan& plan, int num_sms);

}  // namespace foveal::gpu::backward::sm90
