#include "kernels/forward/sm80/plan.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <limits>

#include "core/arithmetic.h"
#include "core/attention_problem.h"
#include "core/block_pattern.h"
#include "core/geometry.h"
#include "core/half.h"
#include "core/views.h"
#include "kernels/common/block_count.h"
#include "kernels/common/target.h"
#include "kernels/forward/sm80/launch.h"
#include "kernels/forward/sm80/params.h"
#include "kernels/masks/piece_lists.h"
#include "kernels/plan/density.h"
#include "kernels/plan/work.h"

namespace foveal::gpu::forward::sm80 {
namespace {

using plan::Count;

constexpr int kTailWaves = 3;
constexpr int kRaggedWaves = 4;
constexpr int kMaxSplits = 256;
constexpr int kLeastSplitTiles = 4;

// An estimate of a tile's time, by the number of warps that share it. Alone, a warp waits for L2.
constexpr std::array<double, kMostWarps + 1> kTileCost{0, 0.45, 0.6, 0.85, 1};

// Registers allow fewer blocks of wide heads, and shared memory may allow fewer still.
int resident_blocks(const AttentionProblem& problem, int warps, const Target& target) {
  const Widths widths = kWidths.at(widths_index(problem));
  const int most = widths.head > 128
                       ? 2
                       : std::min((widths.head > 64 ? 8 : 12) / warps, widths.head > 64 ? 4 : 8);
  return target.resident_blocks(widths.most_shared_bytes(size_of(problem.k.dtype), warps), most);
}

// The tokens that can share an item, if it has room.
int sharing_tokens(const AttentionProblem& problem, Walk walk) {
  if (walk == Walk::kLists) return std::min(problem.blocks.block_rows, problem.q_tokens);
  if (!problem.cu_seqlens_q.present()) return problem.q_tokens;
  // One long sequence may hide among many short ones, and the paged kernel gets only long ones.
  const Count mean = plan::typical_tokens(problem, problem.cu_seqlens_q, problem.q_tokens);
  const bool even = mean * problem.batch == problem.q_tokens && walk != Walk::kPages;
  return even ? static_cast<int>(mean) : problem.q_tokens;
}

struct Cut {
  int warps = 0;
  int packed_heads = 0;
  int item_tokens = 0;
  double cost = std::numeric_limits<double>::infinity();  // of a tile of keys, for a KV head
};

// The cheapest; of equals, the one that packs most heads.
Cut cut_rows(const AttentionProblem& problem, Walk walk, Packing packing = Packing::kIfCheaper) {
  const int group = problem.heads / problem.kv_heads;
  const int warp_rows = kWidths.at(widths_index(problem)).warp_rows();
  const int tokens = std::max(sharing_tokens(problem, walk), 1);
  // Heads with patterns of their own have their own lists, or would visit each other's tiles.
  const bool apart = packing == Packing::kNever || (problem.blocks.varies_by_head() &&
                                                    (walk == Walk::kLists || tokens > warp_rows));
  Cut best;
  for (int warps = 1; warps <= kMostWarps; ++warps) {
    const auto cost = [&](int packed) {
      return kTileCost.at(warps) * ceil_div(tokens, warps * warp_rows / packed) * group / packed;
    };
    const int most = apart ? 1 : warps * warp_rows;
    const int packed = plan::hides_decodes(problem) ? plan::most_packed_heads(group, most)
                                                    : plan::packed_heads(group, most, cost);
    if (cost(packed) <= best.cost) best = {warps, packed, warps * warp_rows / packed, cost(packed)};
  }
  return best;
}

int choose_splits(const AttentionProblem& problem, Walk walk, Count items, Count slots) {
  Count keys = std::min(plan::typical_tokens(problem, problem.cu_seqlens_k, problem.kv_tokens),
                        most_keys_seen(problem.options, kTileKeys));
  if (walk == Walk::kLists)
    keys = std::llround(problem.kv_tokens * plan::density_of(problem.blocks));
  const plan::Splitting splitting{items, keys / kTileKeys,
                                  std::min<Count>(plan::most_splits(problem), kMaxSplits)};
  return std::max(splitting.to_fill(slots, kLeastSplitTiles),
                  plan::has_ragged_keys(problem) ? splitting.to_fill(kRaggedWaves * slots, 16) : 1);
}

}  // namespace

Plan make_plan(const AttentionProblem& problem, Walk walk, Splitting splitting, Packing packing,
               const Target& target) {
  const Cut cut = cut_rows(problem, walk, packing);
  const int head_groups = problem.heads / cut.packed_heads;
  const bool packed = problem.cu_seqlens_q.present();
  const int row_items = ceil_div(std::max(sharing_tokens(problem, walk), 1), cut.item_tokens);
  Count unit_items = Count{row_items} * (walk == Walk::kLists ? problem.blocks.rows : 1);
  Count units = Count{problem.batch} * head_groups;
  // A cache's packed batch is planned as one request with all the rows.
  const Count typical_items =
      packed ? head_groups * std::max<Count>(ceil_div(problem.q_tokens, cut.item_tokens),
                                             walk == Walk::kPages ? 1 : problem.batch)
             : units * unit_items;
  if (packed) {
    unit_items = Count{problem.q_tokens} / cut.item_tokens + problem.sequence_count();
    units = head_groups;
  }

  const Count slots = Count{target.num_sms} * resident_blocks(problem, cut.warps, target);
  const int splits =
      splitting == Splitting::kNever ? 1 : choose_splits(problem, walk, typical_items, slots);
  units *= splits;
  block_count(units * unit_items);
  const bool uneven = walk == Walk::kMask || problem.is_ragged() || has_window(problem);
  return {.warps = cut.warps,
          .packed_heads = Divisor(cut.packed_heads),
          .item_tokens = Divisor(cut.item_tokens),
          .head_groups = Divisor(head_groups),
          .row_items = Divisor(row_items),
          .splits = Divisor(splits),
          .units = static_cast<int>(units),
          .unit_items = Divisor(static_cast<int>(unit_items)),
          .tail_units = Divisor(plan::tail_units(uneven, kTailWaves * slots, units, unit_items))};
}

plan::MaskedTiles masked_tiles(const AttentionProblem& problem) {
  return {cut_rows(problem, Walk::kMask).item_tokens, kTileKeys};
}

bool gathers_faster(const AttentionProblem& problem, const plan::MaskedTiles& rival, double speed) {
  const BlockPattern& blocks = problem.blocks;
  if (!blocks.present() || !piece_lists::can_list(problem)) return false;
  const int block_keys = std::min(blocks.block_keys, problem.kv_tokens);
  const double row_keys =
      plan::density_of(blocks) * blocks.columns * round_up(block_keys, kPieceKeys);
  const double gathered = cut_rows(problem, Walk::kLists).cost * blocks.rows * row_keys *
                          (blocks.inner != nullptr ? plan::kMaskedCost : 1);
  const double masked =
      cut_rows(problem, Walk::kMask).cost * problem.kv_tokens * rival.cost(problem);
  return gathered * speed <= masked * (1 + 1e-6);
}

}  // namespace foveal::gpu::forward::sm80
