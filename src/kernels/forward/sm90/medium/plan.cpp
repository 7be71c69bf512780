#include "kernels/forward/sm90/medium/plan.h"

#include <algorithm>

#include "core/arithmetic.h"
#include "core/attention_problem.h"
#include "core/geometry.h"
#include "foveal/tensor.h"
#include "kernels/forward/sm90/dense/config.h"
#include "kernels/forward/sm90/dense/plan.h"
#include "kernels/forward/sm90/medium/instances.h"
#include "kernels/forward/sm90/medium/params.h"
#include "kernels/plan/work.h"

namespace foveal::gpu::medium {
namespace {

using dense::kWarpgroupRows;
using plan::Count;

constexpr int kPanelChannels = 64;

// Microseconds on an H100: for one tile of keys, with this many warpgroups at work.
double turn_time(int width, double warpgroups) {
  return 0.22 + 0.0026 * width + (warpgroups - 1) * (0.1 + 0.0014 * width);
}

bool has_room_to_merge(const Config& config, int item_tiles, int splits) {
  const int letters = ceil_div(item_tiles * kWarpgroupRows / 16, splits) * (splits - 1);
  const int tile_bytes = kTileKeys * round_up(config.width, kPanelChannels) * 2;
  return letters * letter_bytes(config.width) <= 2 * config.stages * tile_bytes;
}

double time_of(const dense::Workload& work, const Plan& plan, int item_tiles, int splits,
               int num_sms) {
  constexpr double kMergeTime = 1.5;
  constexpr double kLoadedBytesPerMicrosecond = 4e6;
  // SMs come in groups of uneven size that no cluster can span.
  const int places = splits <= 2 ? num_sms : std::max(num_sms * 3 / 4, 1);
  const int tokens = item_tiles * plan.warpgroup_tokens;
  const Count row_tiles = ceil_div<Count>(work.lengths.queries, plan.warpgroup_tokens);
  // With several items each, blocks have their share of those that are not full.
  const double seated = work.items(tokens) * splits <= places
                            ? item_tiles
                            : static_cast<double>(row_tiles) /
                                  static_cast<double>(ceil_div<Count>(row_tiles, item_tiles));
  const int width = kConfigs.at(plan.config_idx).width;
  const double turn = turn_time(width, seated);
  // A block of a cluster starts anew for each item.
  const double restart = splits > 1 ? dense::kStartTime : 0;
  const dense::ItemShape shape{.tokens = tokens,
                               .together_tokens = 2 * plan.warpgroup_tokens,
                               .tile_keys = kTileKeys,
                               .tile_time = turn,
                               .item_time = turn + restart + (splits > 1 ? kMergeTime : 0)};
  const double time = work.time(shape, splits, places) - restart;
  if (splits == 1 || width % kPanelChannels == 0) return time;
  // Rows that straddle L2's lines load slowly when several items want them at the same time.
  const auto bytes = static_cast<double>(work.items(tokens) * work.lengths.keys * 4 *
                                         round_up(width, kPanelChannels));
  return std::max(time, dense::kStartTime + kMergeTime + bytes / kLoadedBytesPerMicrosecond);
}

// Such a batch's time is all latency. It ends soonest if a block works on two small items at a
// time, and does not wait for a counter.
bool has_few_short_sequences(const AttentionProblem& problem, const Plan& plan, int num_sms) {
  const dense::Workload work(problem, plan.packed_heads);
  return problem.cu_seqlens_q.present() && work.lengths.keys <= 2 * kTileKeys &&
         work.items(2 * plan.warpgroup_tokens) < Count{6} * num_sms;
}

// Items of fewer rows, and splits, can pay only if there are few items.
void choose_items(Plan& plan, const AttentionProblem& problem, int num_sms) {
  const Config& config = kConfigs.at(plan.config_idx);
  const dense::Workload work(problem, plan.packed_heads);
  const bool packed = problem.cu_seqlens_q.present();
  const Count row_tiles = ceil_div<Count>(work.lengths.queries, plan.warpgroup_tokens);
  const int most =
      packed ? (has_few_short_sequences(problem, plan, num_sms) ? 2 : config.warpgroups)
             : static_cast<int>(ceil_div(row_tiles, ceil_div<Count>(row_tiles, config.warpgroups)));
  plan.time = kInfinity;
  const auto consider = [&](int item_tiles, int splits) {
    const double time = time_of(work, plan, item_tiles, splits, num_sms);
    if (time >= plan.time) return;
    plan.block_tokens = item_tiles * plan.warpgroup_tokens;
    plan.splits = splits;
    plan.time = time;
  };
  consider(most, 1);
  if (packed || work.items(plan.block_tokens) >= Count{4} * num_sms) return;
  // TMA needs a tile of the bias to start on 16 bytes, and a split may not.
  const Count most_splits = config.biased ? 1 : work.lengths.keys / (2 * kTileKeys);
  for (int item_tiles = most; item_tiles > 0; --item_tiles) {
    if (item_tiles < most) consider(item_tiles, 1);
    for (const int splits : {2, 4, 8}) {
      if (splits <= most_splits && has_room_to_merge(config, item_tiles, splits))
        consider(item_tiles, splits);
    }
  }
}

// The planner takes longer over a ticket than the others do over a short item.
int choose_ticket_items(const Plan& plan, const AttentionProblem& problem, int num_sms) {
  constexpr Count kTicketTiles = 8;
  constexpr Count kLeastBlockTickets = 6;
  const dense::Workload work(problem, plan.packed_heads);
  const Count tiles = ceil_div<Count>(std::min<Count>(work.lengths.queries, plan.block_tokens),
                                      plan.warpgroup_tokens) *
                      ceil_div<Count>(work.lengths.keys, kTileKeys);
  if (plan.splits > 1 || (tiles > 1 && !problem.is_ragged())) return 1;
  const Count wanted = std::min(ceil_div(kTicketTiles, std::max<Count>(tiles, 1)),
                                work.items(plan.block_tokens) / (kLeastBlockTickets * num_sms));
  int count = static_cast<int>(std::max<Count>(wanted, 1));
  while (problem.heads / plan.packed_heads % count != 0) --count;
  return count;
}

}  // namespace

int choose_config(const AttentionProblem& problem) {
  const bool biased = problem.mask.is_additive();
  const auto [narrower, wider] = std::minmax(problem.head_dim, problem.value_dim);
  // A box of a clipping map must not be empty, so each panel needs some channels.
  const auto* const found = std::ranges::find_if(kConfigs, [&](const Config& config) {
    return config.biased == biased && config.dropout == problem.dropout.present() &&
           wider <= config.width &&
           ceil_div(narrower, kPanelChannels) == ceil_div(config.width, kPanelChannels);
  });
  return static_cast<int>(found - kConfigs.begin());
}

Plan make_plan(const AttentionProblem& problem, int num_sms) {
  Plan plan{{.config_idx = choose_config(problem)}};
  const bool biased = kConfigs.at(plan.config_idx).biased;
  const Count queries = dense::Lengths(problem).queries;
  const int group = problem.heads / problem.kv_heads;
  plan.packed_heads = plan::packed_heads(group, biased ? 1 : kWarpgroupRows, [&](int packed) {
    return group / packed * ceil_div(queries, Count{kWarpgroupRows / packed});
  });
  plan.warpgroup_tokens = kWarpgroupRows / plan.packed_heads;
  choose_items(plan, problem, num_sms);
  plan.ticket_items = choose_ticket_items(plan, problem, num_sms);
  dense::count_items(plan, problem, plan.packed_heads * plan.ticket_items, num_sms);
  if (has_few_short_sequences(problem, plan, num_sms)) plan.dynamic = false;
  // A bias seldom hides whole tiles.
  if (plan.splits > 1 || (biased && !problem.is_ragged() && !has_window(problem)))
    plan.uneven = plan.dynamic = false;
  if (plan.splits > 1) plan.blocks = plan.most_items;
  return plan;
}

}  // namespace foveal::gpu::medium
