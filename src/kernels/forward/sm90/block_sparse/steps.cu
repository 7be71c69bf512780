// Turns the lists of an item's three tiles into steps. One block plans one item. A tile reads the
// columns that any of its parts chose, less the keys outside their windows, which may hold NaN.
//
// The columns are sorted by their set of readers. Within a set, each run of 64 keys is a step, and
// what is left of the blocks is packed into more steps, in pieces of 16. The seven sets' steps are
// then interleaved evenly. That keeps all three readers busy, and every item sweeps the keys
// upwards, so that items which run together find them in L2.
#include "kernels/forward/sm90/block_sparse/steps.h"

#include <algorithm>
#include <cstdint>

#include "arch/launch.cuh"
#include "arch/sm80/math.cuh"
#include "arch/sm80/thread.cuh"
#include "arch/sm90/thread.cuh"
#include "core/arithmetic.h"
#include "core/block_pattern.h"
#include "core/geometry.h"
#include "core/half.h"
#include "core/views.h"
#include "foveal/context.h"
#include "kernels/common/scratch.h"
#include "kernels/forward/sm90/block_sparse/layout.h"
#include "tile/warp.cuh"

namespace foveal::gpu::block_sparse {
namespace {

constexpr int kThreads = 128;
constexpr int kWarps = kThreads / tile::kWarpThreads;
constexpr int kSets = 1 << kItemTiles;  // set 0 has no readers, and stays empty
constexpr int kStretchSteps = 2048;     // columns are planned a stretch at a time

struct Params {
  Layout layout;
  StepPlan plan;
  Divisor kv_heads;  // that have lists of their own
  Divisor block_keys;
  int column_steps;  // the most that one block of keys can add
  int stretch_columns;
  // The room for a list, unless the pattern is BSR. The parted items' lists come first.
  int list_steps;
  int parted_list_steps;
  std::int64_t parted_steps;
  std::int64_t all_steps;
  bool clips_columns;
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

// Exact for a quotient below 2^20, and much shorter than a division.
FOVEAL_DEVICE int divide(int number, int divisor, float inverse) {
  const auto guess = static_cast<int>(static_cast<float>(number) * inverse);
  const int rest = number - guess * divisor;
  return guess + (rest >= divisor ? 1 : 0) - (rest < 0 ? 1 : 0);
}

// The set of tiles that these warps are in.
constexpr int set_of(unsigned warps) {
  return ((warps & 0xF) != 0 ? 1 : 0) | ((warps & 0xF0) != 0 ? 2 : 0) | (warps > 0xFF ? 4 : 0);
}

// What one part chose, and the columns that any of its rows can see. Several lanes share the work.
struct Reader {
  BlockRow row;
  int column_begin;
  int column_end;
  unsigned warps;
  int lanes;
};

struct Storage {
  std::uint32_t chosen[kStretchSteps];  // by column, a bit for each of the item's warps
  Tally tallies[kSets][kThreads];       // of each thread's columns, then before them
  Tally totals[kSets];
  int first_step[kSets + 1];                    // of each set, if the sets went one after another
  std::uint16_t places[kStretchSteps + kSets];  // where each of those steps goes instead
  int later_column[kWarps];
  int key_begin[kItemWarps];  // of the windows of each warp's part
  int key_end[kItemWarps];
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
    parted_ = item < layout_.parted_items;
    StepList list{.first = first_step_of(unit, item)};
    for (stretch_ = 0; stretch_ < blocks_.columns;) {
      const int next_stretch = mark_columns(unit, item, sight);
      count_steps();
      const int count = shared_.first_step[kSets];
      // Only offsets that fall can make the lists outgrow their room.
      if (list.first + list.count + count > params_.all_steps) break;
      interleave_sets();
      write_steps(list.first + list.count);
      list.count += count;
      stretch_ = next_stretch;
      arch::sync_block();
    }
    if (thread_ == 0) params_.plan.lists[list_idx] = list;
  }

 private:
  // A warp reads a tile's lists, and its lanes are divided among the parts as the tile's warps are.
  [[nodiscard]] FOVEAL_DEVICE Reader own_reader(int unit, int item, const Sight& sight) const {
    constexpr int kWarpLanes = tile::kWarpThreads / kTileWarps;
    const int warp = warp_ * kTileWarps + tile::lane_index() / kWarpLanes;
    const RowPart rows = layout_.part(unit % params_.kv_heads, item, warp);
    const int live = std::min(rows.tokens, sight.live_tokens - rows.first_token());
    const int key_begin = sight.window.begin + rows.first_token();
    const int key_end = sight.window.end + rows.first_token() + live - 1;
    if (live <= 0 || key_end <= 0) return {};
    if (params_.clips_columns && tile::lane_index() % kWarpLanes == 0) {
      shared_.key_begin[warp] = key_begin;
      shared_.key_end[warp] = key_end;
    }
    Reader reader{
        .row = blocks_.row(unit / params_.kv_heads, rows.block_row, rows.first_head),
        .column_begin = 0,
        .column_end = key_end < keys_ ? (key_end - 1) / params_.block_keys + 1 : blocks_.columns,
        .warps = ((1U << rows.warps) - 1) << (warp & -rows.warps),
        .lanes = rows.warps * kWarpLanes};
    if (key_begin > 0) {
      const int column = std::min(key_begin / params_.block_keys, blocks_.columns - 1);
      const TokenRange keys = blocks_.keys_of(column, keys_);
      reader.column_begin = column + (keys.first + keys.count > key_begin ? 0 : 1);
    }
    return reader;
  }

  // BSR lists get room by their entries, so that the plan's size follows the blocks present.
  [[nodiscard]] FOVEAL_DEVICE std::int64_t first_step_of(int unit, int item) const {
    if (!blocks_.indptr.present()) {
      const int parted = layout_.parted_items;
      if (parted_) return std::int64_t{unit * parted + item} * params_.parted_list_steps;
      const int list_idx = unit * layout_.head_items.value() + item - (unit + 1) * parted;
      return params_.parted_steps + std::int64_t{list_idx} * params_.list_steps;
    }
    const RowGroup& group = layout_.groups[0];
    const int part_idx = item * kItemTiles * group.tile_parts;
    const BlockRow row = blocks_.row(0, part_idx / group.row_parts, 0);
    const std::int64_t entries_before =
        (std::int64_t{unit} * blocks_.list_length + row.offset) * group.row_parts.value() +
        std::int64_t{part_idx % group.row_parts} * row.entries;
    return entries_before * params_.column_steps;
  }

  [[nodiscard]] FOVEAL_DEVICE int stretch_size() const {
    return std::min(params_.stretch_columns, blocks_.columns - stretch_);
  }

  // Returns the first column after the stretch that this lane met, or `later`. `first` points to
  // the row's entries. Several are loaded before any is used, so that the loads overlap.
  template <class Entry>
  FOVEAL_DEVICE int mark_entries(const Reader& reader, const Entry* first, std::int64_t stride,
                                 int later) {
    constexpr bool kIsMap = sizeof(Entry) == 1;
    constexpr int kBatch = sizeof(Entry) == 8 ? 4 : 8;
    const int begin = std::max(reader.column_begin, stretch_);
    const int stretch_end = stretch_ + stretch_size();
    const int end = kIsMap ? std::min(reader.row.entries, stretch_end) : reader.row.entries;
#pragma unroll 1
    for (int entry = (kIsMap ? begin : 0) + (thread_ & (reader.lanes - 1)); entry < end;
         entry += kBatch * reader.lanes) {
      Entry values[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        values[i] = first[std::min(entry + i * reader.lanes, end - 1) * stride];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int own = entry + i * reader.lanes;
        const auto column = kIsMap ? (values[i] != 0 ? own : -1) : values[i];
        if (own >= end || column < begin || column >= reader.column_end) continue;
        if (column < stretch_end) {
          arch::atomic_or(&shared_.chosen[column - stretch_], reader.warps);
        } else {
          later = std::min(later, static_cast<int>(column));
        }
      }
    }
    return later;
  }

  // Returns the first chosen column after the stretch.
  FOVEAL_DEVICE int mark_columns(int unit, int item, const Sight& sight) {
    const Reader reader = warp_ < kItemTiles ? own_reader(unit, item, sight) : Reader{};
    const int size = stretch_size();
    for (int column = thread_; column < size; column += kThreads) shared_.chosen[column] = 0;
    arch::sync_block();

    int later = blocks_.keep != nullptr ? stretch_ + size : blocks_.columns;
    if (reader.row.entries > 0) {
      const IndexVector& indices = blocks_.indices;
      const std::int64_t offset =
          reader.row.offset * (blocks_.indptr.present() ? indices.stride : 1);
      if (blocks_.keep != nullptr) {
        later = mark_entries(reader, blocks_.keep + offset, blocks_.keep_stride, later);
      } else if (indices.wide != nullptr) {
        later = mark_entries(reader, indices.wide + offset, indices.stride, later);
      } else {
        later = mark_entries(reader, indices.narrow + offset, indices.stride, later);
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

  // From the first key that these warps see to the last. `suits` rules out gaps in between.
  [[nodiscard]] FOVEAL_DEVICE TokenRange keys_for(unsigned warps, int column) const {
    const TokenRange keys = layout_.keys_of(column, keys_);
    if (!params_.clips_columns) return keys;
    int first = keys.first + keys.count;
    int end = keys.first;
    for (; warps != 0; warps &= warps - 1) {
      first = std::min(first, shared_.key_begin[arch::lowest_bit(warps)]);
      end = std::max(end, shared_.key_end[arch::lowest_bit(warps)]);
    }
    first = std::max(first, keys.first);
    return {first, std::max(std::min(end, keys.first + keys.count) - first, 0)};
  }

  // Each thread has a run of columns. Calls `visit(set, warps, keys)` for those that have readers.
  template <class Visit>
  FOVEAL_DEVICE void for_own_columns(const Visit& visit) const {
    const int size = stretch_size();
    const int share = ceil_div(size, kThreads);
    for (int column = thread_ * share; column < std::min((thread_ + 1) * share, size); ++column) {
      const unsigned warps = shared_.chosen[column];
      if (warps != 0) visit(set_of(warps), warps, keys_for(warps, stretch_ + column));
    }
  }

  FOVEAL_DEVICE void count_steps() {
#pragma unroll
    for (int set = 0; set < kSets; ++set) shared_.tallies[set][thread_] = 0;
    for_own_columns([&](int set, unsigned /*warps*/, TokenRange keys) {
      shared_.tallies[set][thread_] += tally_of(keys.count);
    });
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
      return shared_.first_step[set + 1] - shared_.first_step[set];
    };
    int set = 1;
    for (int step = thread_; step < shared_.first_step[kSets]; step += kThreads) {
      while (step >= shared_.first_step[set + 1]) ++set;
      const int count = count_of(set);
      const float inverse = arch::reciprocal(static_cast<float>(2 * count));
      const int due = 2 * (step - shared_.first_step[set]) + 1;
      int place = 0;
#pragma unroll
      for (int other = 1; other < kSets; ++other) {
        place += divide(due * count_of(other) + count - (other < set ? 0 : 1), 2 * count, inverse);
      }
      shared_.places[step] = static_cast<std::uint16_t>(place);
    }
    arch::sync_block();
  }

  FOVEAL_DEVICE void write_steps(std::int64_t first) {
    const StepPlan& plan = params_.plan;
    const auto place_of = [&](int set, int index) {
      return first + shared_.places[shared_.first_step[set] + index];
    };
    const auto write_piece = [&](int set, unsigned index, Piece piece, unsigned warps) {
      const std::int64_t place =
          place_of(set, whole_steps(shared_.totals[set]) + static_cast<int>(index / kStepPieces));
      plan.steps[place].pieces[index % kStepPieces] = piece;
      if (parted_)
        plan.choices[place].warps[index % kStepPieces] = static_cast<std::uint16_t>(warps);
    };
    for_own_columns([&](int set, unsigned warps, TokenRange keys) {
      const Tally before = shared_.tallies[set][thread_];
      shared_.tallies[set][thread_] = before + tally_of(keys.count);
      const int end = keys.first + keys.count;
      int key = keys.first;
      for (int index = whole_steps(before); key + kStepKeys <= end; ++index, key += kStepKeys) {
        Step step;
        Choices choices;
#pragma unroll
        for (int i = 0; i < kStepPieces; ++i) {
          step.pieces[i] = Piece::of(key + i * kPieceKeys, kPieceKeys, set);
          choices.warps[i] = static_cast<std::uint16_t>(warps);
        }
        plan.steps[place_of(set, index)] = step;
        if (parted_) plan.choices[place_of(set, index)] = choices;
      }
      for (int index = pieces(before); key < end; ++index, key += kPieceKeys) {
        write_piece(set, index, Piece::of(key, std::min(end - key, int{kPieceKeys}), set), warps);
      }
    });
    if (thread_ < kSets) {
      for (int index = pieces(shared_.totals[thread_]); index % kStepPieces != 0; ++index) {
        write_piece(thread_, index, {}, 0);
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
  bool parted_ = false;
  int stretch_ = 0;  // its first column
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
  const RowGroup& finest = layout.groups.front();
  const auto room_for = [&](int tile_parts) {
    const std::int64_t entries = std::int64_t{blocks.list_length} * kItemTiles * tile_parts;
    return static_cast<int>(std::min<std::int64_t>(entries, blocks.columns) * column_steps);
  };
  const int parted_lists = batch * kv_heads * layout.parted_items;
  std::int64_t parted_steps = std::int64_t{parted_lists} * room_for(finest.tile_parts);
  std::int64_t all_steps = parted_steps + std::int64_t{lists - parted_lists} * room_for(1);
  if (blocks.indptr.present()) {
    all_steps = std::int64_t{batch} * blocks.list_length * finest.row_parts.value() * column_steps;
    parted_steps = parted_lists > 0 ? all_steps : 0;
  }

  // FP8 values come in whole groups, in which their pre-pass has zeroed what no query sees.
  const bool clips_columns = has_window(problem) && !is_fp8(problem.q.dtype);

  // The counter, the lists, the steps and the choices, in one allocation.
  static_assert(sizeof(StepList) == sizeof(Step) && 2 * sizeof(Choices) == sizeof(Step));
  Step* const memory = scratch<Step>(context, 1 + lists + all_steps + (parted_steps + 1) / 2);
  const StepPlan plan{.lists = reinterpret_cast<StepList*>(memory + 1),
                      .steps = memory + 1 + lists,
                      .choices = reinterpret_cast<Choices*>(memory + 1 + lists + all_steps),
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
                                         .block_keys = Divisor(blocks.block_keys),
                                         .column_steps = column_steps,
                                         .stretch_columns = kStretchSteps / column_steps,
                                         .list_steps = room_for(1),
                                         .parted_list_steps = room_for(finest.tile_parts),
                                         .parted_steps = parted_steps,
                                         .all_steps = all_steps,
                                         .clips_columns = clips_columns});
  return plan;
}

}  // namespace foveal::gpu::block_sparse
