#include "kernels/forward/sm90/dense/plan.h"

#include <algorithm>
#include <cstdint>
#include <limits>
#include <string>

#include "core/arithmetic.h"
#include "core/attention_problem.h"
#include "core/block_pattern.h"
#include "core/half.h"
#include "foveal/error.h"
#include "kernels/forward/sm90/dense/config.h"
#include "kernels/forward/sm90/dense/instances.h"
#include "kernels/forward/sm90/dense/params.h"

namespace foveal::gpu::dense {
namespace {

using Count = std::int64_t;

constexpr int kWarpgroupRows = 64;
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
  const Count sequences = std::max(problem.batch, 1);
  const auto typical = [&](const IndexVector& offsets, Count tokens) {
    return offsets.present() ? ceil_div(tokens, sequences) : tokens;
  };
  const Count queries = typical(problem.cu_seqlens_q, problem.q_tokens);
  const Count window =
      problem.options.window_left + problem.options.window_right + std::min<Count>(queries, 128);
  return {queries, std::min(typical(problem.cu_seqlens_k, problem.kv_tokens), window)};
}

// The divisor of the group that needs the fewest tiles; the largest of equals.
int choose_packed_heads(int group_heads, Count queries, int warpgroups) {
  int best = 1;
  Count fewest = std::numeric_limits<Count>::max();
  for (int packed = 1; packed <= std::min(group_heads, kWarpgroupRows); ++packed) {
    if (group_heads % packed != 0) continue;
    const Count tiles =
        group_heads / packed * ceil_div(queries, Count{warpgroups} * (kWarpgroupRows / packed));
    if (tiles <= fewest) {
      best = packed;
      fewest = tiles;
    }
  }
  return best;
}

int choose_splits(const AttentionProblem& problem, Count items, Count key_tiles, int blocks) {
  const Count batch = problem.cu_seqlens_q.present() ? 1 : problem.batch;
  const auto state_bytes =
      static_cast<double>(batch * problem.q_tokens * problem.heads) * problem.value_dim * 4;
  const Count kv_batch = problem.cu_seqlens_k.present() ? 1 : problem.batch;
  const auto kv_bytes = static_cast<double>(kv_batch * problem.kv_tokens * problem.kv_heads) *
                        (problem.head_dim + problem.value_dim) * size_of(problem.k.dtype);
  // The partial states take no more memory than the keys and values.
  const Count most =
      std::min({key_tiles, Count{kMaxSplits}, static_cast<Count>(kv_bytes / state_bytes)});

  // Lengths that only the device knows may be far from equal, and then small items balance better.
  if (problem.kv_lens.present() || problem.cu_seqlens_k.present()) {
    const Count splits = std::min({kMaxSplitWaves * blocks / items, key_tiles / 8, most});
    if (splits > 1 && splits * items >= blocks) return static_cast<int>(splits);
  }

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
    const Count splits = std::min(waves * blocks / items, most);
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
  const BlockPattern& blocks = problem.blocks;
  return blocks.present() && (blocks.block_rows % kUsualTile != 0 ||
                              blocks.block_keys % kUsualTile != 0 || blocks.inner != nullptr);
}

}  // namespace

int choose_config(const AttentionProblem& problem) {
  const bool biased = problem.mask.data != nullptr && problem.mask.dtype != DType::boolean;
  const bool adjusts_scores = problem.options.softcap > 0 || biased || cuts_most_tiles(problem);
  const auto* const found = std::ranges::find_if(kConfigs, [&](const Config& config) {
    // Its tiles would straddle a pattern's blocks, and the next instance's do not.
    const bool straddles =
        config.fp8 && config.head_dim == 128 && config.tile_keys != 128 && problem.blocks.present();
    return config.fp8 == is_fp8(problem.q.dtype) && problem.head_dim <= config.head_dim &&
           problem.value_dim <= config.value_dim && !(config.plain_scores && adjusts_scores) &&
           !straddles;
  });
  return static_cast<int>(found - kConfigs.begin());
}

Plan make_plan(const AttentionProblem& problem, int config_idx, int num_sms) {
  const Config& config = kConfigs.at(config_idx);
  const Lengths lengths = typical_lengths(problem);
  Plan plan{.config_idx = config_idx,
            .uneven = has_hidden_costs(problem) || problem.options.window_left < kUnbounded ||
                      problem.options.window_right < kUnbounded};
  // Heads with patterns of their own would visit each other's tiles.
  const bool own_patterns = problem.blocks.varies_by_head() && lengths.queries > kWarpgroupRows;
  plan.packed_heads = own_patterns ? 1
                                   : choose_packed_heads(problem.heads / problem.kv_heads,
                                                         lengths.queries, config.warpgroups);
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
  if (most_items > std::numeric_limits<int>::max()) {
    throw Error(ErrorKind::not_implemented,
                "q has " + std::to_string(most_items) +
                    " tiles; the GPU takes fewer than 2^31 in one call");
  }
  plan.most_items = static_cast<int>(most_items);
  plan.blocks = static_cast<int>(std::min<Count>(most_items, num_sms));
  // The counter costs a launch. A few waves of known lengths are dealt out almost as well.
  plan.dynamic =
      plan.uneven && most_items > Count{has_hidden_costs(problem) ? 1 : kTailWaves} * plan.blocks;
  return plan;
}

}  // namespace foveal::gpu::dense
