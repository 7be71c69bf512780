#include "kernels/forward/sm90/dense/plan.h"

#include <algorithm>

#include "core/arithmetic.h"
#include "core/attention_problem.h"
#include "core/block_pattern.h"
#include "core/geometry.h"
#include "core/half.h"
#include "core/views.h"
#include "kernels/common/audit/sequences.h"
#include "kernels/common/block_count.h"
#include "kernels/common/route.h"
#include "kernels/forward/sm90/dense/config.h"
#include "kernels/forward/sm90/dense/instances.h"
#include "kernels/forward/sm90/dense/params.h"
#include "kernels/plan/work.h"
#include "tile/logit_scale.h"

namespace foveal::gpu::dense {
namespace {

using plan::Count;

constexpr int kMaxSplits = 128;
constexpr int kMaxSplitWaves = 4;  // with more work than this, the last wave matters little

// Microseconds on an H100.
ItemShape item_shape(const Config& config, int block_tokens) {
  const double width = (config.head_dim + config.value_dim) / 2.0;
  const double square_time = std::max(0.225, width * (width == 96 ? 0.0031 : 0.0025));  // 64 by 64
  const double tile_time =
      square_time * config.warpgroups * config.tile_keys / 64 * (config.fp8 ? 0.8 : 1);
  return {block_tokens, block_tokens, config.tile_keys, tile_time,
          1 + (config.head_dim > 128 ? config.head_dim / 100.0 : 0)};
}

void choose_splits(Plan& plan, const AttentionProblem& problem, int blocks) {
  constexpr double kMergeLaunchTime = 5.5;
  constexpr double kPartialBytesPerMicrosecond = 2.5e6;
  const Workload work(problem, plan.packed_heads);
  const ItemShape shape = item_shape(kConfigs.at(plan.config_idx), plan.block_tokens);
  const Count items = work.items(plan.block_tokens);
  plan.time = work.time(shape, 1, blocks);
  if (items >= Count{kMaxSplitWaves} * blocks || problem.batch_invariant) return;

  const plan::Splitting splitting{items, ceil_div<Count>(work.lengths.keys, shape.tile_keys),
                                  std::min<Count>(plan::most_splits(problem), kMaxSplits)};
  for (Count waves = 1; waves <= kMaxSplitWaves; ++waves) {
    const int splits = splitting.to_fill(waves * blocks);
    const double time = work.time(shape, splits, blocks) + kMergeLaunchTime +
                        2.0 * static_cast<double>(plan::state_bytes(problem)) * splits /
                            kPartialBytesPerMicrosecond;
    if (time >= plan.time) continue;
    plan.time = time;
    plan.splits = splits;
  }
  if (plan::has_ragged_keys(problem)) {
    const int splits = splitting.to_fill(Count{kMaxSplitWaves} * blocks, 8);
    if (splits > 1 && splits * items >= blocks) plan.splits = splits;
  }
}

// Whether only the device knows what an item costs.
bool has_hidden_costs(const AttentionProblem& problem) {
  return problem.mask.data != nullptr || problem.blocks.present() || problem.is_ragged();
}

// A guess: an element mask is usually padding or a triangle.
bool cuts_most_tiles(const AttentionProblem& problem) {
  constexpr int kUsualTile = 128;
  constexpr int kBlocksPerRareMask = 8;
  const BlockPattern& blocks = problem.blocks;
  if (!blocks.present()) return false;
  if (blocks.block_rows % kUsualTile != 0 || blocks.block_keys % kUsualTile != 0) return true;
  if (blocks.indptr.present()) return blocks.inner != nullptr;
  const double entries = static_cast<double>(blocks.rows) * blocks.list_length *
                         (blocks.varies_by_batch() ? problem.batch : 1) *
                         (blocks.varies_by_head() ? problem.heads : 1);
  return blocks.inner_count > entries / kBlocksPerRareMask;
}

}  // namespace

int choose_config(const AttentionProblem& problem) {
  const bool biased = problem.mask.is_additive();
  const bool alibi = problem.options.alibi.present();
  // Under ALiBi, the next instance with code for cut tiles is twice as wide.
  const bool adjusts_scores =
      problem.options.softcap > 0 || biased || (!alibi && cuts_most_tiles(problem));
  const auto* const found = std::ranges::find_if(kConfigs, [&](const Config& config) {
    // Its tiles would straddle a pattern's blocks, and the next instance's do not.
    const bool straddles =
        config.fp8 && config.head_dim == 128 && config.tile_keys != 128 && problem.blocks.present();
    return config.fp8 == is_fp8(problem.q.dtype) && config.alibi == alibi &&
           problem.head_dim <= config.head_dim && problem.value_dim <= config.value_dim &&
           !(config.plain_scores && adjusts_scores) && !straddles;
  });
  return static_cast<int>(found - kConfigs.begin());
}

Plan make_plan(const AttentionProblem& problem, int num_sms) {
  const int config_idx = choose_config(problem);
  const Config& config = kConfigs.at(config_idx);
  const Lengths lengths(problem);
  Plan plan{.config_idx = config_idx};
  // Heads with patterns of their own would visit each other's tiles.
  const bool own_patterns = problem.blocks.varies_by_head() && lengths.queries > kWarpgroupRows;
  const int group = problem.heads / problem.kv_heads;
  plan.packed_heads = plan::packed_heads(group, own_patterns ? 1 : kWarpgroupRows, [&](int packed) {
    return group / packed *
           ceil_div(lengths.queries, Count{config.warpgroups} * (kWarpgroupRows / packed));
  });
  if (plan::hides_decodes(problem))
    plan.packed_heads = plan::most_packed_heads(group, kWarpgroupRows);
  plan.warpgroup_tokens = kWarpgroupRows / plan.packed_heads;
  plan.block_tokens = plan.warpgroup_tokens * config.warpgroups;
  choose_splits(plan, problem, num_sms);
  count_items(plan, problem, plan.packed_heads, num_sms);
  return plan;
}

void count_items(Plan& plan, const AttentionProblem& problem, int ticket_heads, int num_sms) {
  plan.uneven = has_hidden_costs(problem) || Lengths(problem).are_uneven(problem);
  // Each packed sequence may end in a partial tile.
  const Count most_tiles =
      problem.cu_seqlens_q.present()
          ? problem.q_tokens / plan.block_tokens +
                std::min(problem.sequence_count(), problem.q_tokens)
          : problem.batch * ceil_div<Count>(problem.q_tokens, plan.block_tokens);
  const Count most_items = most_tiles * (problem.heads / ticket_heads) * plan.splits;
  plan.most_items = block_count(most_items);
  plan.blocks = static_cast<int>(std::min<Count>(most_items, num_sms));
  // The counter costs a launch. A few waves of known lengths are dealt out almost as well.
  plan.dynamic =
      plan.uneven && most_items > Count{has_hidden_costs(problem) ? 1 : kTailWaves} * plan.blocks;
}

Plan plan_mixed_batch(AttentionProblem problem, int short_rows, bool may_split, int num_sms) {
  const int long_requests = std::min(problem.sequence_count(), problem.q_tokens / (short_rows + 1));
  problem.batch = 1;
  Plan plan = make_plan(problem, num_sms);
  if (!may_split) plan.splits = 1;
  const int most_tiles = problem.q_tokens / plan.block_tokens + long_requests;
  plan.most_items = most_tiles * (problem.heads / plan.packed_heads) * plan.splits;
  plan.blocks = std::min(plan.most_items, num_sms);
  plan.dynamic = plan.most_items > plan.blocks;
  return plan;
}

Params params_for(const AttentionProblem& problem, const Plan& plan, int ticket_heads,
                  const Pages& pages, const Call& call) {
  const SoftmaxOutputs& outputs = problem.outputs;
  const int head_groups = problem.heads / ticket_heads;
  const int query_tiles = ceil_div(problem.q_tokens, plan.block_tokens);
  return {.q_map = {},
          .k_map = {},
          .v_map = {},
          .out_map = {},
          .problem = problem,
          .plan = plan,
          .group_heads = Divisor(problem.heads / problem.kv_heads),
          .head_groups = Divisor(head_groups),
          .splits = Divisor(plan.splits),
          .query_tiles = Divisor(query_tiles),
          .tail_units = Divisor(count_tail_units(
              plan, std::max(problem.batch, 1) * head_groups * plan.splits, query_tiles)),
          .ragged_batch = problem.is_ragged() || pages.present(),
          .scale = tile::LogitScale::of(problem.options),
          .has_row_outputs = outputs.lse.data != nullptr || !outputs.normalized(),
          .packed_sequences = pages.present() ? problem.batch : problem.sequence_count(),
          .pages = pages,
          .audited = audit::sequences_of(problem, call.log),
          .pattern_log = problem.blocks.present() ? call.log : audit::Log{}};
}

}  // namespace foveal::gpu::dense
