#include "kernels/forward/sm90/dense/plan.h"

#include <algorithm>

#include "core/arithmetic.h"
#include "core/attention_problem.h"
#include "core/block_pattern.h"
#include "core/geometry.h"
#include "core/half.h"
#include "kernels/common/block_count.h"
#include "kernels/forward/sm90/dense/config.h"
#include "kernels/forward/sm90/dense/instances.h"
#include "kernels/forward/sm90/dense/params.h"
#include "kernels/plan/work.h"

namespace foveal::gpu::dense {
namespace {

using plan::Count;

constexpr int kMaxSplits = 128;
constexpr int kMaxSplitWaves = 4;  // with more work than this, the last wave matters little

// Costs, in the time that a block takes over one tile of keys.
constexpr double kItemCost = 0.7;
constexpr double kMergeLaunchCost = 2.5;
constexpr double kPartialBytesPerTile = 3e6;

// A typical sequence: exact for a plain batch, the mean for a packed one.
struct Lengths {
  Count queries;
  Count keys;  // that one tile of queries can see, at most
};

Lengths typical_lengths(const AttentionProblem& problem) {
  const Count queries = plan::typical_tokens(problem, problem.cu_seqlens_q, problem.q_tokens);
  const Count window = most_keys_seen(problem.options, std::min<Count>(queries, 128));
  return {queries,
          std::min(plan::typical_tokens(problem, problem.cu_seqlens_k, problem.kv_tokens), window)};
}

int choose_splits(const AttentionProblem& problem, Count items, Count key_tiles, int blocks) {
  const plan::Splitting splitting{items, key_tiles,
                                  std::min<Count>(plan::most_splits(problem), kMaxSplits)};
  if (plan::has_ragged_keys(problem)) {
    const int splits = splitting.to_fill(Count{kMaxSplitWaves} * blocks, 8);
    if (splits > 1 && splits * items >= blocks) return splits;
  }

  const auto state_bytes = static_cast<double>(plan::state_bytes(problem));
  const auto cost = [&](Count splits) {
    const double merge = splits == 1
                             ? 0
                             : kMergeLaunchCost + 2 * state_bytes * static_cast<double>(splits) /
                                                      kPartialBytesPerTile;
    return merge + static_cast<double>(ceil_div<Count>(items * splits, blocks)) *
                       (static_cast<double>(ceil_div(key_tiles, splits)) + kItemCost);
  };
  Count best = 1;
  for (Count waves = 1; waves <= kMaxSplitWaves; ++waves) {
    const Count splits = splitting.to_fill(waves * blocks);
    if (splits > best && cost(splits) < cost(best)) best = splits;
  }
  return static_cast<int>(best);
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
  const bool biased = problem.mask.data != nullptr && problem.mask.dtype != DType::boolean;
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
  const Lengths lengths = typical_lengths(problem);
  Plan plan{.config_idx = config_idx, .uneven = has_hidden_costs(problem) || has_window(problem)};
  // Heads with patterns of their own would visit each other's tiles.
  const bool own_patterns = problem.blocks.varies_by_head() && lengths.queries > kWarpgroupRows;
  const int group = problem.heads / problem.kv_heads;
  plan.packed_heads = plan::packed_heads(group, own_patterns ? 1 : kWarpgroupRows, [&](int packed) {
    return group / packed *
           ceil_div(lengths.queries, Count{config.warpgroups} * (kWarpgroupRows / packed));
  });
  plan.warpgroup_tokens = kWarpgroupRows / plan.packed_heads;
  plan.block_tokens = plan.warpgroup_tokens * config.warpgroups;

  const Count head_groups = problem.heads / plan.packed_heads;
  const Count query_tiles = ceil_div<Count>(lengths.queries, plan.block_tokens);
  const Count items = std::max<Count>(problem.batch * head_groups * query_tiles, 1);
  if (items < Count{kMaxSplitWaves} * num_sms) {
    plan.splits =
        choose_splits(problem, items, ceil_div<Count>(lengths.keys, config.tile_keys), num_sms);
  }

  // Each packed sequence may end in a partial tile.
  const Count most_tiles =
      problem.cu_seqlens_q.present()
          ? problem.q_tokens / plan.block_tokens +
                std::min(problem.sequence_count(), problem.q_tokens)
          : problem.batch * ceil_div<Count>(problem.q_tokens, plan.block_tokens);
  const Count most_items = most_tiles * head_groups * plan.splits;
  plan.most_items = block_count(most_items);
  plan.blocks = static_cast<int>(std::min<Count>(most_items, num_sms));
  // The counter costs a launch. A few waves of known lengths are dealt out almost as well.
  plan.dynamic =
      plan.uneven && most_items > Count{has_hidden_costs(problem) ? 1 : kTailWaves} * plan.blocks;
  return plan;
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

}  // namespace foveal::gpu::dense
