// A warp lists one row of blocks. It marks the chosen columns in a bitmap, a stretch at a time,
// which sorts them and drops repeats. A second kernel then joins the inner masks of their entries,
// and a third finds the keys that those leave in sight, since the others may hold NaN.
#include "kernels/masks/piece_lists.h"

#include <algorithm>
#include <cstdint>
#include <limits>

#include "arch/launch.cuh"
#include "arch/sm80/math.cuh"
#include "arch/sm80/overlap.cuh"
#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "core/attention_problem.h"
#include "core/block_pattern.h"
#include "core/geometry.h"
#include "core/tiling.h"
#include "core/views.h"
#include "foveal/context.h"
#include "foveal/tensor.h"
#include "kernels/common/alignment.h"
#include "kernels/common/scratch.h"
#include "kernels/masks/bit_range.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::piece_lists {
namespace {

using Count = std::int64_t;
using tile::kWarpThreads;

constexpr int kStretchWords = 512;
constexpr int kStretchColumns = 32 * kStretchWords;
constexpr int kLoadsInFlight = 4;
constexpr int kInnerThreads = 256;
constexpr int kSightThreads = 128;
constexpr Count kSmallScratchBytes = 1 << 20;

struct ListParams {
  BlockPattern blocks;
  Tiling raster;
  PieceLists plan;
  int keys;
  Divisor rows;
  Divisor heads;       // that have lists of their own
  int column_pieces;   // the most that one column can add
  int list_tiles;      // the room for a list, unless the pattern is BSR
  Divisor row_slices;  // blocks of threads that share a row's inner masks

  [[nodiscard]] constexpr TokenRange keys_of(int column) const {
    if (raster.volume == 0) return blocks.keys_of(column, keys);
    const TileBox box = raster.box(column);
    return {box.tokens_before, box.size};
  }

  [[nodiscard]] constexpr int batch_of(int list_idx) const { return list_idx / heads / rows; }
  [[nodiscard]] constexpr int row_idx_of(int list_idx) const { return list_idx / heads % rows; }

  [[nodiscard]] constexpr BlockRow row_of(int list_idx) const {
    return blocks.row(batch_of(list_idx), row_idx_of(list_idx), list_idx % heads);
  }
};

struct SightParams {
  ListParams lists;
  AttentionProblem problem;
  int sequences;  // that share each list, but have sights of their own
};

struct Stretch {
  std::uint32_t words[kStretchWords];
};

FOVEAL_DEVICE void mark_columns(Stretch& stretch, const BlockPattern& blocks, const BlockRow& row,
                                TokenRange columns) {
  const int lane = tile::lane_index();
  for (int word = lane; 32 * word < columns.count; word += kWarpThreads) stretch.words[word] = 0;
  arch::sync_warp();
  const bool is_map = blocks.keep != nullptr;
  const int end = is_map ? std::min(columns.first + columns.count, row.entries) : row.entries;
#pragma unroll 1
  for (int entry = (is_map ? columns.first : 0) + lane; entry < end;
       entry += kLoadsInFlight * kWarpThreads) {
    int named[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i)
      named[i] = blocks.column(row, std::min(entry + i * kWarpThreads, end - 1)) - columns.first;
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      if (named[i] >= 0 && named[i] < columns.count)
        arch::atomic_or(&stretch.words[named[i] / 32], 1U << named[i] % 32);
    }
  }
  arch::sync_warp();
}

// Each lane has a run of the stretch's columns. Returns how many pieces the warp wrote.
FOVEAL_DEVICE int write_pieces(const ListParams& params, const Stretch& stretch, TokenRange columns,
                               ListedPiece* pieces, int room) {
  const int share = ceil_div(columns.count, kWarpThreads);
  const int begin = tile::lane_index() * share;
  const int end = std::min(begin + share, columns.count);
  const auto for_own_columns = [&](const auto& visit) {
    for (int column = begin; column < end; ++column) {
      const std::uint32_t later = stretch.words[column / 32] >> column % 32;
      column += later != 0 ? arch::lowest_bit(later) : 31 - column % 32;
      if (later != 0 && column < end) visit(params.keys_of(columns.first + column));
    }
  };
  int count = 0;
  for_own_columns([&](TokenRange keys) { count += ceil_div(keys.count, int{kPieceKeys}); });
  int place = tile::running_sum(count) - count;
  for_own_columns([&](TokenRange keys) {
    for (int key = 0; key < keys.count; key += kPieceKeys, ++place) {
      if (place < room)
        pieces[place] = ListedPiece::of(keys.first + key, std::min(keys.count - key, +kPieceKeys));
    }
  });
  return std::min(arch::shuffle(place, kWarpThreads - 1), room);
}

FOVEAL_KERNEL(kWarpThreads, 32)
void list_pieces_kernel(const FOVEAL_GRID_CONSTANT ListParams params) {
  arch::wait_for_previous_kernel();
  arch::allow_next_kernel();
  const BlockPattern& blocks = params.blocks;
  const PieceLists& plan = params.plan;
  const int list_idx = arch::block_index();
  const BlockRow row = params.row_of(list_idx);
  // BSR lists get room by their entries, so that the plan's size follows the blocks present.
  const Count first_tile = blocks.indptr.present()
                               ? row.offset * params.column_pieces / kTilePieces + list_idx
                               : Count{list_idx} * params.list_tiles;
  ListedPiece* const pieces = plan.pieces + first_tile * kTilePieces;
  const int room = std::min(row.entries, blocks.columns) * params.column_pieces;

  auto& stretch = arch::shared_storage<Stretch>();
  int count = 0;
  for (int first = 0; first < blocks.columns; first += kStretchColumns) {
    const TokenRange columns{first, std::min(blocks.columns - first, +kStretchColumns)};
    mark_columns(stretch, blocks, row, columns);
    count += write_pieces(params, stretch, columns, pieces + count, room - count);
  }

  const int lane = tile::lane_index();
  const int tiles = ceil_div(count, int{kTilePieces});
  if (count + lane < tiles * kTilePieces) pieces[count + lane] = ListedPiece::of(kMaxListedKeys, 0);
  if (lane == 0) plan.lists[list_idx] = {first_tile, tiles};
  for (Count i = lane; i < Count{tiles} * plan.inner_rows; i += kWarpThreads)
    plan.inner[first_tile * plan.inner_rows + i] = {};
}

// The last piece that starts at or before `key`. There is at least one piece.
FOVEAL_DEVICE int find_piece(const ListedPiece* pieces, int count, int key) {
  int low = 0;
  while (count > 1) {
    const int half = count / 2;
    if (pieces[low + half].first_key() <= key) low += half;
    count -= half;
  }
  return low;
}

// A thread takes one piece of one row of one entry at a time.
FOVEAL_KERNEL(kInnerThreads, 4)
void join_inner_kernel(const FOVEAL_GRID_CONSTANT ListParams params) {
  arch::wait_for_previous_kernel();
  arch::allow_next_kernel();
  const BlockPattern& blocks = params.blocks;
  const PieceLists& plan = params.plan;
  const int list_idx = arch::block_index() / params.row_slices;
  const PieceList list = plan.lists[list_idx];
  if (list.tiles == 0) return;
  const BlockRow row = params.row_of(list_idx);
  const Count entry_tasks = Count{plan.inner_rows} * params.column_pieces;
  const int first = arch::block_index() % params.row_slices * kInnerThreads + arch::thread_index();
  for (Count task = first; task < row.entries * entry_tasks;
       task += Count{params.row_slices.value()} * kInnerThreads) {
    const auto entry = static_cast<int>(task / entry_tasks);
    const auto token = static_cast<int>(task % entry_tasks / params.column_pieces);
    const int key = static_cast<int>(task % params.column_pieces) * kPieceKeys;
    const int column = blocks.column(row, entry);
    if (column < 0) continue;
    const TokenRange keys = params.keys_of(column);
    std::uint32_t bits = bits_between(0, std::min(keys.count - key, int{kPieceKeys}));
    if (const std::uint8_t* inner = blocks.inner_of(row, entry)) {
      inner += blocks.inner_strides.offset(0, token, key);
#pragma unroll
      for (int i = 0; i < kPieceKeys; ++i) {
        if (key + i < keys.count && inner[i * blocks.inner_strides.head] == 0) bits &= ~(1U << i);
      }
    }
    if (bits == 0) continue;
    const int piece = find_piece(plan.pieces + list.first_tile * kTilePieces,
                                 list.tiles * kTilePieces, keys.first + key);
    TileBits& target =
        plan.inner[(list.first_tile + piece / kTilePieces) * plan.inner_rows + token];
    arch::atomic_or(&target.halves[piece / 2 % 2], bits << piece % 2 * kPieceKeys);
  }
}

// A block takes one list for one sequence, and a thread one piece at a time.
FOVEAL_KERNEL(kSightThreads, 8)
void find_sights_kernel(const FOVEAL_GRID_CONSTANT SightParams params) {
  arch::wait_for_previous_kernel();
  arch::allow_next_kernel();
  const AttentionProblem& problem = params.problem;
  const PieceLists& plan = params.lists.plan;
  const int list_idx = arch::block_index() / params.sequences;
  const int batch = params.lists.batch_of(list_idx) + arch::block_index() % params.sequences;
  const Sequence sequence = problem.sequence(batch);
  const int first_token = params.lists.row_idx_of(list_idx) * problem.blocks.block_rows;
  const int tokens = std::min(sequence.live_queries - first_token, plan.inner_rows);
  const PieceList list = plan.lists[list_idx];
  for (int piece = arch::thread_index(); piece < list.tiles * kTilePieces; piece += kSightThreads) {
    const Count place = list.first_tile * kTilePieces + piece;
    const TileBits* const rows = plan.inner + place / kTilePieces * plan.inner_rows;
    const Count position = sequence.q_offset + first_token - plan.pieces[place].first_key();
    std::uint32_t by_some = 0;
    std::uint32_t by_all = ~0U;
#pragma unroll 8
    for (int token = 0; token < tokens; ++token) {
      const std::uint32_t bits = rows[token].halves[piece / 2 % 2] >> piece % 2 * kPieceKeys;
      const Span seen = window_at(problem.options, position + token).clamped(0, kPieceKeys);
      by_some |= bits & bits_between(seen.begin, seen.end);
      by_all &= bits;
    }
    plan.sights[batch * plan.sight_batch_stride + place] = {static_cast<std::uint16_t>(by_some),
                                                            static_cast<std::uint16_t>(by_all)};
  }
}

RowsShape shape_of_lists(const AttentionProblem& problem) {
  const BlockPattern& blocks = problem.blocks;
  return {blocks.varies_by_batch() ? problem.batch : 1, blocks.rows,
          blocks.varies_by_head() ? problem.heads : 1, 1};
}

// With inner masks, every score of a listed block gets a bit. BSR's own masks are larger than that,
// but lists may have few.
bool inner_bits_fit(const AttentionProblem& problem) {
  const BlockPattern& blocks = problem.blocks;
  if (blocks.inner == nullptr || blocks.indptr.present()) return true;
  const double row_keys = static_cast<double>(std::min(blocks.list_length, blocks.columns)) *
                          round_up(blocks.block_keys, kPieceKeys);
  const double bytes = static_cast<double>(shape_of_lists(problem).rows()) *
                       std::min(blocks.block_rows, problem.q_tokens) * row_keys / 8;
  const Count query_bytes = problem.q_shape().rows() * problem.head_dim * size_of(problem.q.dtype);
  return bytes <= static_cast<double>(std::max(query_bytes, kSmallScratchBytes));
}

}  // namespace

bool can_list(const AttentionProblem& problem) {
  return problem.kv_tokens > 0 && problem.kv_tokens <= kMaxListedKeys &&
         Count{problem.blocks.rows} * problem.batch * shape_of_lists(problem).heads <=
             std::numeric_limits<int>::max() &&
         inner_bits_fit(problem);
}

PieceLists list_pieces(const AttentionProblem& problem, const Tiling& raster,
                       const Context& context) {
  const BlockPattern& blocks = problem.blocks;
  const RowsShape shape = shape_of_lists(problem);
  const Count lists = shape.rows();
  const int column_pieces = ceil_div(std::min(blocks.block_keys, problem.kv_tokens), kPieceKeys);
  const int list_tiles =
      ceil_div(std::min(blocks.list_length, blocks.columns) * column_pieces, kTilePieces);
  const Count tiles = blocks.indptr.present()
                          ? Count{blocks.list_length} * column_pieces / kTilePieces + lists
                          : lists * list_tiles;
  const int inner_rows =
      blocks.inner != nullptr ? std::min(blocks.block_rows, problem.q_tokens) : 0;

  const int sequences = problem.is_ragged() && shape.batch == 1 ? problem.batch : 1;
  const Count inner_units = (tiles * inner_rows + 1) / 2;
  const Count sight_units = inner_rows > 0 ? tiles * sequences : 0;

  // The lists, their pieces, the inner masks and the sights, in one allocation.
  static_assert(sizeof(PieceList) == kTilePieces * sizeof(ListedPiece) &&
                sizeof(PieceList) == 2 * sizeof(TileBits) &&
                sizeof(PieceSight) == sizeof(ListedPiece));
  auto* const memory = scratch<PieceList>(context, lists + tiles + inner_units + sight_units);
  const PieceLists plan{
      .lists = memory,
      .strides = used_strides(shape.contiguous_strides(), shape),
      .pieces = reinterpret_cast<ListedPiece*>(memory + lists),
      .inner = inner_rows > 0 ? reinterpret_cast<TileBits*>(memory + lists + tiles) : nullptr,
      .inner_rows = inner_rows,
      .sights = reinterpret_cast<PieceSight*>(memory + lists + tiles + inner_units),
      .sight_batch_stride = sequences > 1 ? tiles * kTilePieces : 0};

  // A thread of a typical row then has about four tasks.
  const auto slices = static_cast<int>(std::clamp<Count>(tiles * inner_rows / lists / kInnerThreads,
                                                         1, std::max<Count>((1 << 20) / lists, 1)));
  const ListParams params{.blocks = blocks,
                          .raster = raster,
                          .plan = plan,
                          .keys = problem.kv_tokens,
                          .rows = Divisor(shape.tokens),
                          .heads = Divisor(shape.heads),
                          .column_pieces = column_pieces,
                          .list_tiles = list_tiles,
                          .row_slices = Divisor(slices)};
  arch::launch<list_pieces_kernel>({.blocks = static_cast<int>(lists),
                                    .threads = kWarpThreads,
                                    .shared_bytes = sizeof(Stretch),
                                    .overlap_previous = true},
                                   context.stream, params);
  if (inner_rows > 0) {
    arch::launch<join_inner_kernel>({.blocks = static_cast<int>(lists) * slices,
                                     .threads = kInnerThreads,
                                     .overlap_previous = true},
                                    context.stream, params);
    arch::launch<find_sights_kernel>({.blocks = static_cast<int>(lists) * sequences,
                                      .threads = kSightThreads,
                                      .overlap_previous = true},
                                     context.stream, SightParams{params, problem, sequences});
  }
  return plan;
}

}  // namespace foveal::gpu::piece_lists
