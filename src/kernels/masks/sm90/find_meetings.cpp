#include "kernels/masks/sm90/find_meetings.h"

#include <algorithm>
#include <cstdint>
#include <cstdlib>

#include "core/arithmetic.h"
#include "core/attention_problem.h"
#include "core/block_pattern.h"
#include "core/views.h"
#include "foveal/context.h"
#include "foveal/tensor.h"
#include "kernels/common/scratch.h"
#include "kernels/common/sums.h"
#include "kernels/masks/sm90/meeting_kernels.h"
#include "kernels/masks/tile_meetings.h"

namespace foveal::gpu {
namespace {

using Count = std::int64_t;

constexpr int kChunkBytes = 16;
constexpr int kBiasThreads = 128;
constexpr Count kMostMeetings = 1 << 29;
// The scratch may be this many times the inputs, or any size up to the other.
constexpr int kMostGrowth = 4;
constexpr Count kSmallBytes = 1 << 20;

// The most tiles that a block's side touches.
Count tiles_touched(int side) {
  return side % kMeetingTokens == 0 || kMeetingTokens % side == 0 ? ceil_div(side, kMeetingTokens)
                                                                  : side / kMeetingTokens + 2;
}

// The sizes of a call's meetings.
struct Plan {
  TileMeetings shape;
  Count rows;
  Count meetings;
  Count partial_meetings;
  Count bias_tiles = 0;

  Plan(const AttentionProblem& problem, int column_tiles) {
    const BlockPattern& pattern = problem.blocks;
    const ElementMask& mask = problem.mask;
    const bool same_for_queries = !pattern.present() && mask.strides.token == 0;
    const bool by_batch = pattern.varies_by_batch() || mask.strides.batch != 0 ||
                          (problem.is_ragged() && !same_for_queries);
    shape = {.batches = by_batch ? problem.batch : 1,
             .heads = pattern.varies_by_head() || mask.strides.head != 0 ? problem.heads : 1,
             .query_tiles = same_for_queries ? 1 : ceil_div(problem.q_tokens, kMeetingTokens),
             .key_tiles = round_up(ceil_div(problem.kv_tokens, kMeetingTokens), column_tiles),
             .same_for_queries = same_for_queries,
             .column_tiles = column_tiles};
    const Count units = Count{shape.batches} * shape.heads;
    rows = units * shape.query_tiles;
    Count in_unit = Count{shape.query_tiles} * shape.key_tiles;
    if (pattern.present()) {
      const Count entries =
          Count{pattern.list_length} * (pattern.indptr.present() ? 1 : pattern.rows);
      const Count each = tiles_touched(pattern.block_rows) * tiles_touched(pattern.block_keys);
      if (entries < in_unit / each + 1) in_unit = std::max<Count>(entries * each, 1);
    }
    meetings = in_unit > kMostMeetings / units ? kMostMeetings : units * in_unit;
    partial_meetings = pattern.present() && has_whole_tiles(pattern) ? 0 : meetings;
    if (mask.is_additive()) {
      bias_tiles = mask.strides.batch != 0 ? meetings : meetings / shape.batches;
      shape.bias_chunks = mask.dtype == problem.q.dtype ? 4 : 8;
    }
  }

  [[nodiscard]] Count columns() const {
    return Count{shape.batches} * shape.heads * shape.key_tiles / shape.column_tiles;
  }

  [[nodiscard]] Count bias_bytes() const {
    return bias_tiles * shape.bias_chunks * kBiasThreads * kChunkBytes;
  }
};

// What the mask's strides span.
Count mask_bytes(const AttentionProblem& problem) {
  const ElementMask& mask = problem.mask;
  return (std::abs(mask.strides.batch) * (problem.batch - 1) +
          std::abs(mask.strides.token) * (problem.q_tokens - 1) +
          std::abs(mask.strides.head) * (problem.heads - 1) +
          std::abs(mask.key_stride) * (problem.kv_tokens - 1)) *
         size_of(mask.dtype);
}

// Hands out parts of one allocation. Without one it only adds them up.
struct Carver {
  char* start = nullptr;
  Count bytes = 0;

  template <class T>
  T* take(Count count) {
    char* const part = start != nullptr && count > 0 ? start + bytes : nullptr;
    bytes += round_up<Count>(count * Count{sizeof(T)}, kChunkBytes);
    return reinterpret_cast<T*>(part);
  }
};

struct Memory {
  TileMeetings meetings;
  ListRoom room{};
  Count zeroed_bytes = 0;  // the first
  Count bytes = 0;

  Memory(const Plan& plan, bool listed, char* start) : meetings(plan.shape) {
    Carver carver{start};
    if (listed) {
      room.taken = carver.take<MeetingPools>(1);
      meetings.columns = carver.take<TokenRange>(plan.columns());
      zeroed_bytes = carver.bytes;
      meetings.rows = carver.take<TokenRange>(plan.rows);
      meetings.by_key = carver.take<Meeting>(plan.meetings * meetings.column_tiles);
      room.unsorted = carver.take<UnsortedMeeting>(plan.meetings);
      room.meetings = static_cast<int>(plan.meetings);
    }
    meetings.by_query = carver.take<Meeting>(plan.meetings);
    meetings.bits = carver.take<MeetingBits>(plan.partial_meetings);
    meetings.bias = carver.take<char>(plan.bias_bytes());
    bytes = carver.bytes;
  }
};

}  // namespace

bool has_whole_tiles(const BlockPattern& pattern) {
  return pattern.block_rows % kMeetingTokens == 0 && pattern.block_keys % kMeetingTokens == 0 &&
         pattern.inner == nullptr;
}

bool meetings_fit(const AttentionProblem& problem) {
  const bool listed = problem.blocks.present();
  if (!listed && problem.mask.data == nullptr) return true;
  const Plan plan(problem, 2);
  const Count inputs = (problem.q_shape().rows() * problem.head_dim +
                        problem.k_shape().rows() * (problem.head_dim + problem.value_dim)) *
                           size_of(problem.q.dtype) +
                       mask_bytes(problem);
  const int tiles = std::max(plan.shape.query_tiles, plan.shape.key_tiles);
  return std::max({plan.meetings, plan.rows, plan.columns()}) < kMostMeetings &&
         (!listed || tiles <= kMostListedTiles) &&
         Memory(plan, listed, nullptr).bytes <= std::max(kMostGrowth * inputs, kSmallBytes);
}

TileMeetings find_meetings(const AttentionProblem& problem, int column_tiles,
                           const Context& context) {
  const bool listed = problem.blocks.present();
  if (!listed && problem.mask.data == nullptr) return {};
  const Plan plan(problem, column_tiles);
  char* const start = scratch<char>(context, Memory(plan, listed, nullptr).bytes);
  const Memory memory(plan, listed, start);
  if (listed) {
    clear(start, memory.zeroed_bytes / kChunkBytes, context.stream);
    list_rows(problem, memory.meetings, memory.room, context.stream);
    invert_rows(memory.meetings, memory.room, context.stream);
  } else {
    tabulate_mask(problem, memory.meetings, context.stream);
  }
  return memory.meetings;
}

}  // namespace foveal::gpu
