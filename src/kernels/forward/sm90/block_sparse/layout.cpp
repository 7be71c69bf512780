#include "kernels/forward/sm90/block_sparse/layout.h"

#include <algorithm>
#include <array>
#include <cstddef>
#include <limits>
#include <span>
#include <utility>

#include "core/arithmetic.h"
#include "core/attention_problem.h"
#include "core/block_pattern.h"
#include "core/tiling.h"
#include "core/views.h"
#include "kernels/plan/density.h"
#include "kernels/plan/work.h"

namespace foveal::gpu::block_sparse {
namespace {

using plan::Count;

// A tile's start and end, and its steps that are not full, cost as much as this many keys.
constexpr double kOverheadKeys = 200;

// Along one axis of a raster: the whole tiles, or the clipped one.
struct TileRun {
  int first;
  int count;
  int tokens;
};

TileRun run_of(const TiledAxis& axis, bool clipped) {
  const int whole = axis.length / axis.tile;
  if (!clipped) return {.first = 0, .count = whole, .tokens = axis.tile};
  return {.first = whole, .count = axis.tiles.value() - whole, .tokens = axis.length % axis.tile};
}

void find_groups(Layout& layout) {
  const Tiling& raster = layout.raster;
  if (raster.volume == 0) {
    const AttentionProblem& problem = layout.problem;
    layout.groups.at(layout.group_count++) = {
        .block_rows = problem.blocks.rows,
        .row_tokens = std::min(problem.blocks.block_rows, problem.q_tokens)};
    return;
  }
  for (int shape = 0; shape < kMaxGroups; ++shape) {
    const TileRun time = run_of(raster.time, (shape & 4) != 0);
    const TileRun height = run_of(raster.height, (shape & 2) != 0);
    const TileRun width = run_of(raster.width, (shape & 1) != 0);
    if (time.count * height.count * width.count == 0) continue;
    layout.groups.at(layout.group_count++) = {
        .block_rows = time.count * height.count * width.count,
        .row_tokens = time.tokens * height.tokens * width.tokens,
        .first_row = layout.raster_row(time.first, height.first, width.first),
        .height = Divisor(height.count),
        .width = Divisor(width.count)};
  }
}

RowGroup cut(const Layout& layout, RowGroup group, int tile_parts) {
  group.tile_parts = tile_parts;
  group.part_tokens = kTileRows / tile_parts / layout.packed_heads;
  group.row_parts =
      Divisor(layout.head_groups.value() * ceil_div(group.row_tokens, group.part_tokens));
  return group;
}

int tiles_of(const RowGroup& group) {
  return ceil_div(group.block_rows * group.row_parts.value(), group.tile_parts);
}

// In keys.
double tile_cost(const Layout& layout, const RowGroup& group) {
  return tile_density(layout, group) * layout.problem.kv_tokens + kOverheadKeys;
}

double cost_of(const Layout& layout, const RowGroup& group) {
  return tiles_of(group) * tile_cost(layout, group);
}

// Cuts each group in the cheapest way, and returns an estimate of the time.
double cut_groups(const Layout& layout, std::span<RowGroup> groups, int most_parts, int num_sms) {
  double total = 0;
  double longest = 0;
  for (RowGroup& group : groups) {
    group = cut(layout, group, 1);
    for (int parts = 2; parts <= most_parts; parts *= 2) {
      const RowGroup finer = cut(layout, group, parts);
      if (tiles_of(finer) < tiles_of(group) && cost_of(layout, finer) < cost_of(layout, group)) {
        group = finer;
      }
    }
    total += cost_of(layout, group);
    longest = std::max(longest, tile_cost(layout, group));
  }
  const double units = static_cast<double>(layout.problem.batch) * layout.problem.kv_heads;
  // At the end, an SM is idle for about half an item.
  return std::max(total * units / (kItemTiles * num_sms) + longest / 2, longest);
}

}  // namespace

int choose_packed_heads(const AttentionProblem& problem) {
  if (problem.blocks.varies_by_head()) return 1;
  const int group_heads = problem.heads / problem.kv_heads;
  const int tokens = std::min(problem.blocks.block_rows, problem.q_tokens);
  // Of equals, the fewest heads.
  return plan::packed_heads(group_heads, kTileRows, [&](int packed) {
    return std::pair(Count{group_heads / packed} * ceil_div(tokens, kTileRows / packed), packed);
  });
}

double tile_density(const Layout& layout, const RowGroup& group) {
  const BlockPattern& blocks = layout.problem.blocks;
  if (group.tile_parts == 1) return plan::density_of(blocks);
  const bool heads_differ = blocks.varies_by_head() && layout.head_groups.value() > 1;
  const double lists =
      plan::blocks_met(group.tile_parts, heads_differ ? 1 : group.row_parts.value());
  return plan::chance_of_any(blocks, lists);
}

bool has_layout(const AttentionProblem& problem, int packed_heads) {
  const int tokens = std::min(problem.blocks.block_rows, problem.q_tokens);
  const Count tiles = Count{problem.batch} * (problem.heads / packed_heads) * problem.blocks.rows *
                      ceil_div(tokens, kTileRows / packed_heads);
  return tiles < std::numeric_limits<int>::max() / kItemWarps;
}

Layout make_layout(const AttentionProblem& problem, int packed_heads, const Tiling& raster,
                   int num_sms) {
  Layout layout{.problem = problem,
                .raster = raster,
                .packed_heads = Divisor(packed_heads),
                .head_groups = Divisor(problem.heads / problem.kv_heads / packed_heads),
                .kv_heads = Divisor(problem.kv_heads)};
  find_groups(layout);

  // Parts make fewer and longer items, which may leave SMs without any.
  const auto count = static_cast<std::size_t>(layout.group_count);
  double best = cut_groups(layout, {layout.groups.data(), count}, 1, num_sms);
  for (int parts = 2; parts <= std::min(kTileWarps, kTileRows / packed_heads); parts *= 2) {
    std::array groups = layout.groups;
    const double time = cut_groups(layout, {groups.data(), count}, parts, num_sms);
    if (time >= best) continue;
    best = time;
    layout.groups = groups;
  }

  const std::span groups(layout.groups.data(), count);
  std::ranges::sort(groups, {}, [](const RowGroup& group) {
    return std::pair(-group.tile_parts, group.first_row);
  });
  int tiles = 0;
  for (RowGroup& group : groups) {
    group.first_tile = tiles;
    tiles += tiles_of(group);
    if (group.tile_parts > 1) layout.parted_items = ceil_div(tiles, kItemTiles);
  }
  layout.head_items = Divisor(ceil_div(tiles, kItemTiles));
  return layout;
}

}  // namespace foveal::gpu::block_sparse
