#include "kernels/forward/sm80/plan.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <limits>
#include <string>

#include "core/arithmetic.h"
#include "core/attention_problem.h"
#include "core/block_pattern.h"
#include "core/views.h"
#include "foveal/error.h"
#include "foveal/tensor.h"
#include "kernels/forward/sm80/params.h"
#include "kernels/forward/sm90/block_sparse/layout.h"
#include "kernels/masks/piece_lists.h"

namespace foveal::gpu::forward::sm80 {
namespace {

using Count = std::int64_t;

constexpr int kTailWaves = 3;
constexpr int kRaggedWaves = 4;
constexpr int kMaxSplits = 256;
constexpr int kLeastSplitTiles = 4;

// An estimate of a tile's time, by the number of warps that share it. Alone, a warp waits for L2.
constexpr std::array<double, kMostWarps + 1> kTileCost{0, 0.45, 0.6, 0.85, 1};
constexpr double kMaskedCost = 1.25;  // of a tile that a mask cuts

// The blocks that an SM of the larger GPUs runs at once.
int resident_blocks(int width, int warps) {
  if (width > 128) return 2;
  return std::min((width > 64 ? 8 : 12) / warps, width > 64 ? 4 : 8);
}

// Exact for a plain batch, and the mean for a packed one.
Count typical(const AttentionProblem& problem, const IndexVector& offsets, Count tokens) {
  return offsets.present() ? ceil_div<Count>(tokens, std::max(problem.batch, 1)) : tokens;
}

// The tokens that can share an item, if it has room.
int sharing_tokens(const AttentionProblem& problem, Walk walk) {
  if (walk == Walk::kLists) return std::min(problem.blocks.block_rows, problem.q_tokens);
  if (!problem.cu_seqlens_q.present()) return problem.q_tokens;
  // One long sequence may hide among many short ones, and the paged kernel gets only long ones.
  const Count mean = typical(problem, problem.cu_seqlens_q, problem.q_tokens);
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
    for (int packed = 1; packed <= (apart ? 1 : std::min(group, warps * warp_rows)); ++packed) {
      if (group % packed != 0) continue;
      const int item_tokens = warps * warp_rows / packed;
      const double cost = kTileCost.at(warps) * ceil_div(tokens, item_tokens) * group / packed;
      if (cost <= best.cost) best = {warps, packed, item_tokens, cost};
    }
  }
  return best;
}

int choose_splits(const AttentionProblem& problem, Walk walk, Count items, Count slots) {
  // Lengths that only the device knows may be far from equal, and then small items balance better.
  const bool ragged = problem.kv_lens.present() || problem.cu_seqlens_k.present();
  Count keys = std::min(typical(problem, problem.cu_seqlens_k, problem.kv_tokens),
                        problem.options.window_left + problem.options.window_right + kTileKeys);
  if (walk == Walk::kLists)
    keys = std::llround(problem.kv_tokens * block_sparse::density_of(problem.blocks));
  const Count tiles = keys / kTileKeys;
  Count splits = std::min(slots / items, tiles / kLeastSplitTiles);
  if (ragged) splits = std::max(splits, std::min(kRaggedWaves * slots / items, tiles / 16));
  // The partial states take no more memory than the keys and values.
  const Count kv_bytes =
      problem.k_shape().rows() * 2 * problem.value_dim * size_of(problem.k.dtype);
  const Count state_bytes = problem.out_shape().rows() * problem.value_dim * 4;
  return static_cast<int>(
      std::clamp<Count>(std::min(splits, kv_bytes / state_bytes), 1, kMaxSplits));
}

}  // namespace

Plan make_plan(const AttentionProblem& problem, Walk walk, Splitting splitting, Packing packing,
               int num_sms) {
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

  const Count slots =
      Count{num_sms} * resident_blocks(kWidths.at(widths_index(problem)).head, cut.warps);
  const int splits =
      splitting == Splitting::kNever ? 1 : choose_splits(problem, walk, typical_items, slots);
  units *= splits;
  if (units * unit_items > std::numeric_limits<int>::max()) {
    throw Error(ErrorKind::not_implemented,
                "q has " + std::to_string(units * unit_items) +
                    " tiles; the GPU takes fewer than 2^31 in one call");
  }
  const bool uneven = walk == Walk::kMask || problem.is_ragged() ||
                      problem.options.window_left < kUnbounded ||
                      problem.options.window_right < kUnbounded;
  const Count tail_units = uneven ? std::min(ceil_div(kTailWaves * slots, unit_items), units) : 1;
  return {.warps = cut.warps,
          .packed_heads = Divisor(cut.packed_heads),
          .item_tokens = Divisor(cut.item_tokens),
          .head_groups = Divisor(head_groups),
          .row_items = Divisor(row_items),
          .splits = Divisor(splits),
          .units = static_cast<int>(units),
          .unit_items = Divisor(static_cast<int>(unit_items)),
          .tail_units = Divisor(static_cast<int>(tail_units))};
}

Plan band_of(Plan plan, int first, int count) {
  plan.first_item = first;
  plan.unit_items = Divisor(count);
  return plan;
}

bool gathers_faster(const AttentionProblem& problem, const MaskedTiles& rival) {
  if (!piece_lists::can_list(problem)) return false;
  const BlockPattern& blocks = problem.blocks;
  const double density = block_sparse::density_of(blocks);
  const int block_keys = std::min(blocks.block_keys, problem.kv_tokens);
  const double row_keys = density * blocks.columns * round_up(block_keys, kPieceKeys);
  const bool cut = blocks.inner != nullptr;
  const double gathered =
      cut_rows(problem, Walk::kLists).cost * blocks.rows * row_keys * (cut ? kMaskedCost : 1);

  const double tile_blocks =
      block_sparse::blocks_met(std::min(rival.tokens, problem.q_tokens), blocks.block_rows) *
      block_sparse::blocks_met(rival.keys, blocks.block_keys);
  const double masked = cut_rows(problem, Walk::kMask).cost * problem.kv_tokens * kMaskedCost *
                        (1 - std::pow(1 - density, tile_blocks));
  return gathered * rival.speed <= masked * (1 + 1e-6);
}

}  // namespace foveal::gpu::forward::sm80
