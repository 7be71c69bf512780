// Turns the lists of an item's three tiles into steps. One block plans one item.
//
// The columns are sorted by their set of readers. Within a set, each run of 64 keys is a step, and
// what is left of the blocks is packed into more steps, in pieces of 16. The seven sets' steps are
// then interleaved evenly. That keeps all three readers busy, and every item sweeps the keys
// upwards, so that items which run together find them in L2.
#include "kernels/sparse/steps.h"

#include <algorithm>
#include <cstdint>

#include "arch/launch.cuh"
#include "arch/sm80/math.cuh"
#include "arch/sm80/thread.cuh"
#include "arch/sm90/thread.cuh"
#include "core/arithmetic.h"
#include "core/block_pattern.h"
#include "core/views.h"
#include "foveal/context.h"
#include "kernels/sparse/layout.h"
#include "kernels/support/scratch.h"
#include "tile/elements.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::sparse {
namespace {

constexpr int kThreads = 128;
constexpr int kWarps = kThreads / tile::kWarpThreads;
constexpr int kSets = 1 << kItemTiles;  // set 0 has no readers, and stays empty
constexpr int kWindowSteps = 2048;      // columns are planned a window at a time

struct Params {
  Layout layout;
  StepPlan plan;
  Divisor kv_heads;  // that have lists of their own
  int column_steps;  // the most that one block of keys can add
  int window_columns;
  int list_steps;  // the room for a list, unless the pattern is BSR
  std::int64_t all_steps;
};

// Whole steps in the low half, and left-over pieces in the high half.
using Tally = std::uint32_t;
constexpr int kPiecesShift = 16;

constexpr Tally tally_of(int keys) {
  return keys / kStepKeys | ceil_div(keys % kStepKeys, kPieceKeys) << kPiecesShift;
}
constexpr int whole_steps(Tally tally) { return static_cast<int>(tally & 0xFFFF); }
constexpr int pieces(Tally tally) { return static_cast<int>(tally >> kPiecesShift); }
constexpr int steps(Tally tally) {
  return whole_steps(tally) + ceil_div(pieces(tally), kStepPieces);
}

// What one tile chose, and the keys that any of its rows can see.
struct Reader {
  BlockRow row;
  int key_begin;
  int key_end;
};

struct Storage {
  Reader readers[kItemTiles];
  tile::Vector<std::uint8_t, 4> chosen[kWindowSteps];  // by column and reader
  Tally tallies[kSets][kThreads];                      // of each thread's columns, then before them
  Tally totals[kSets];
  int first_step[kSets + 1];                   // of each set, if the sets went one after another
  std::uint16_t places[kWindowSteps + kSets];  // where each of those steps goes instead
  int later_column[kWarps];
};

class Planner {
 public:
  FOVEAL_DEVICE explicit Planner(const Params& params)
      : params_(params),
        layout_(params.layout),
        blocks_(params.layout.problem.blocks),
        shared_(arch::shared_storage<Storage>()),
        thread_(arch::thread_index()),
        warp_(tile::warp_index()) {}

  FOVEAL_DEVICE void run() {
    const int list_idx = arch::block_index();
    const int item = list_idx % layout_.head_items;
    const int unit = list_idx / layout_.head_items;
    const Sight sight = layout_.sight(unit / params_.kv_heads);
    keys_ = sight.keys;
    if (thread_ < kItemTiles) {
      shared_.readers[thread_] =
          reader_of(layout_.tile(unit % params_.kv_heads, item * kItemTiles + thread_),
                    unit / params_.kv_heads, sight);
    }

    StepList list{.first = first_step_of(list_idx, unit, item)};
    for (window_ = 0; window_ < blocks_.columns;) {
      const int next_window = mark_columns();
      count_steps();
      const int count = shared_.first_step[kSets];
      // Only offsets that fall can make the lists outgrow their room.
      if (list.first + list.count + count > params_.all_steps) break;
      interleave_sets();
      write_steps(params_.plan.steps + list.first + list.count);
      list.count += count;
      window_ = next_window;
      arch::sync_block();
    }
    if (thread_ == 0) params_.plan.lists[list_idx] = list;
  }

 private:
  [[nodiscard]] FOVEAL_DEVICE Reader reader_of(const RowTile& rows, int batch,
                                               const Sight& sight) const {
    const int live = std::min(rows.tokens, sight.live_tokens - rows.first_token());
    if (live <= 0) return {};
    return {.row = blocks_.row(batch, rows.block_row, rows.first_head),
            .key_begin = sight.begin + rows.first_token(),
            .key_end = sight.end + rows.first_token() + live - 1};
  }

  // BSR lists get room by their entries, so that the plan's size follows the blocks present.
  [[nodiscard]] FOVEAL_DEVICE std::int64_t first_step_of(int list_idx, int unit, int item) const {
    if (!blocks_.indptr.present()) return std::int64_t{list_idx} * params_.list_steps;
    const int tile_idx = item * kItemTiles;
    const BlockRow row = blocks_.row(0, tile_idx / layout_.row_tiles, 0);
    const std::int64_t entries_before =
        (std::int64_t{unit} * blocks_.list_length + row.offset) * layout_.row_tiles.value() +
        std::int64_t{tile_idx % layout_.row_tiles} * row.entries;
    return entries_before * params_.column_steps;
  }

  [[nodiscard]] FOVEAL_DEVICE int window_size() const {
    return std::min(params_.window_columns, blocks_.columns - window_);
  }

  // Returns the first chosen column after the window.
  FOVEAL_DEVICE int mark_columns() {
    const int size = window_size();
    for (int column = thread_; column < size; column += kThreads) shared_.chosen[column] = {};
    arch::sync_block();

    const bool is_map = blocks_.keep != nullptr;
    int later = is_map ? window_ + size : blocks_.columns;
    // A warp for each reader, so that the three lists' loads overlap.
    if (const int reader = warp_; reader < kItemTiles) {
      const BlockRow row = shared_.readers[reader].row;
      const int end = is_map ? std::min(row.entries, later) : row.entries;
#pragma unroll 4
      for (int entry = (is_map ? window_ : 0) + tile::lane_index(); entry < end;
           entry += tile::kWarpThreads) {
        const int column = blocks_.column(row, entry);
        if (column >= window_ + size) {
          later = std::min(later, column);
        } else if (column >= window_) {
          shared_.chosen[column - window_].elements[reader] = 1;
        }
      }
    }
#pragma unroll
    for (int distance = 1; distance < tile::kWarpThreads; distance *= 2) {
      later = std::min(later, arch::shuffle_xor(later, distance));
    }
    if (tile::lane_index() == 0) shared_.later_column[warp_] = later;
    arch::sync_block();
    for (int warp = 0; warp < kWarps; ++warp) later = std::min(later, shared_.later_column[warp]);
    return later;
  }

  // Each thread has a run of columns. Calls `visit(set, keys)` for those that have readers.
  template <class Visit>
  FOVEAL_DEVICE void for_own_columns(const Visit& visit) const {
    const int size = window_size();
    const int share = ceil_div(size, kThreads);
    for (int column = thread_ * share; column < std::min((thread_ + 1) * share, size); ++column) {
      const auto chosen = shared_.chosen[column];
      if ((chosen.elements[0] | chosen.elements[1] | chosen.elements[2]) == 0) continue;
      const TokenRange keys = layout_.keys_of(window_ + column, keys_);
      int set = 0;
#pragma unroll
      for (int reader = 0; reader < kItemTiles; ++reader) {
        const Reader& own = shared_.readers[reader];
        const bool in_sight = keys.first < own.key_end && keys.first + keys.count > own.key_begin;
        if (in_sight) set |= chosen.elements[reader] << reader;
      }
      if (set != 0) visit(set, keys);
    }
  }

  FOVEAL_DEVICE void count_steps() {
#pragma unroll
    for (int set = 0; set < kSets; ++set) shared_.tallies[set][thread_] = 0;
    for_own_columns(
        [&](int set, TokenRange keys) { shared_.tallies[set][thread_] += tally_of(keys.count); });
    arch::sync_block();

    for (int set = warp_; set < kSets; set += kWarps) {
      Tally* const own = shared_.tallies[set] + kWarps * tile::lane_index();
      Tally sum = 0;
#pragma unroll
      for (int i = 0; i < kWarps; ++i) sum += own[i];
      Tally end = tile::running_sum(sum);
      if (tile::lane_index() == tile::kWarpThreads - 1) shared_.totals[set] = end;
#pragma unroll
      for (int i = kWarps - 1; i >= 0; --i) own[i] = end -= own[i];
    }
    arch::sync_block();

    if (thread_ < tile::kWarpThreads) {
      const int own = thread_ < kSets ? steps(shared_.totals[thread_]) : 0;
      const int end = tile::running_sum(own);
      if (thread_ <= kSets) shared_.first_step[thread_] = end - own;
    }
    arch::sync_block();
  }

  // Step k of a set's n is due at (k + 1/2) / n, and the lower set goes first on a tie.
  FOVEAL_DEVICE void interleave_sets() {
    const auto count_of = [&](int set) {
      return static_cast<unsigned>(shared_.first_step[set + 1] - shared_.first_step[set]);
    };
    int set = 1;
    for (int step = thread_; step < shared_.first_step[kSets]; step += kThreads) {
      while (step >= shared_.first_step[set + 1]) ++set;
      const unsigned count = count_of(set);
      const unsigned due = 2 * (step - shared_.first_step[set]) + 1;
      unsigned place = 0;
#pragma unroll
      for (int other = 1; other < kSets; ++other) {
        place += (due * count_of(other) + count - (other < set ? 0 : 1)) / (2 * count);
      }
      shared_.places[step] = static_cast<std::uint16_t>(place);
    }
    arch::sync_block();
  }

  FOVEAL_DEVICE void write_steps(Step* target) {
    const auto step_at = [&](int set, int index) -> Step& {
      return target[shared_.places[shared_.first_step[set] + index]];
    };
    const auto piece_at = [&](int set, unsigned index) -> Piece& {
      return step_at(set, whole_steps(shared_.totals[set]) + static_cast<int>(index / kStepPieces))
          .pieces[index % kStepPieces];
    };
    for_own_columns([&](int set, TokenRange keys) {
      const Tally before = shared_.tallies[set][thread_];
      shared_.tallies[set][thread_] = before + tally_of(keys.count);
      const int end = keys.first + keys.count;
      int key = keys.first;
      for (int index = whole_steps(before); key + kStepKeys <= end; ++index, key += kStepKeys) {
        Step step;
#pragma unroll
        for (int i = 0; i < kStepPieces; ++i) {
          step.pieces[i] = Piece::of(key + i * kPieceKeys, kPieceKeys, set);
        }
        step_at(set, index) = step;
      }
      for (int index = pieces(before); key < end; ++index, key += kPieceKeys) {
        piece_at(set, index) = Piece::of(key, std::min(end - key, int{kPieceKeys}), set);
      }
    });
    if (thread_ < kSets) {
      for (int index = pieces(shared_.totals[thread_]); index % kStepPieces != 0; ++index) {
        piece_at(thread_, index) = {};
      }
    }
  }

  const Params& params_;
  const Layout& layout_;
  const BlockPattern& blocks_;
  Storage& shared_;
  int thread_;
  int warp_;
  int keys_ = 0;
  int window_ = 0;  // its first column
};

FOVEAL_KERNEL(kThreads, 12) void plan_steps_kernel(const FOVEAL_GRID_CONSTANT Params params) {
  arch::wait_for_previous_kernel();
  arch::allow_next_kernel();
  if (arch::block_index() == 0 && arch::thread_index() == 0) *params.plan.tickets_drawn = 0;
  Planner(params).run();
}

}  // namespace

StepPlan plan_steps(const Layout& layout, const Context& context) {
  const AttentionProblem& problem = layout.problem;
  const BlockPattern& blocks = problem.blocks;
  const int batch = blocks.varies_by_batch() || problem.is_ragged() ? problem.batch : 1;
  const int kv_heads = blocks.varies_by_head() ? problem.kv_heads : 1;
  const int head_items = layout.head_items.value();
  const int lists = batch * kv_heads * head_items;
  const int column_steps = ceil_div(blocks.block_keys, kStepKeys);
  const auto list_steps = static_cast<int>(
      std::min<std::int64_t>(std::int64_t{kItemTiles} * blocks.list_length, blocks.columns) *
      column_steps);
  const std::int64_t all_steps =
      blocks.indptr.present()
          ? std::int64_t{batch} * blocks.list_length * layout.row_tiles.value() * column_steps
          : std::int64_t{lists} * list_steps;

  // The counter, the lists and the steps, in one allocation.
  static_assert(sizeof(StepList) == sizeof(Step));
  Step* const memory = scratch<Step>(context, 1 + lists + all_steps);
  const StepPlan plan{.lists = reinterpret_cast<StepList*>(memory + 1),
                      .steps = memory + 1 + lists,
                      .batch_stride = batch > 1 ? kv_heads * head_items : 0,
                      .head_stride = kv_heads > 1 ? head_items : 0,
                      .tickets_drawn = reinterpret_cast<std::uint32_t*>(memory)};
  arch::launch<plan_steps_kernel>({.blocks = lists,
                                   .threads = kThreads,
                                   .shared_bytes = sizeof(Storage),
                                   .overlap_previous = true},
                                  context.stream,
                                  Params{.layout = layout,
                                         .plan = plan,
                                         .kv_heads = Divisor(kv_heads),
                                         .column_steps = column_steps,
                                         .window_columns = kWindowSteps / column_steps,
                                         .list_steps = list_steps,
                                         .all_steps = all_steps});
  return plan;
}

}  // namespace foveal::gpu::sparse
