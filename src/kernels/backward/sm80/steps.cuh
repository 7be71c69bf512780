// Lists the steps in which a tile meets anything. Each thread examines one candidate at a time.
#pragma once

#include <algorithm>
#include <cstdint>

#include "arch/sm80/math.cuh"
#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "kernels/backward/sm80/item.cuh"
#include "kernels/backward/sm80/params.h"
#include "kernels/masks/bit_range.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::backward::sm80 {

// Candidates are numbered by step, and where queries stream, by head of the group within that.
template <bool OwnsKeys>
struct Candidate {
  int step;
  int member;  // of the group

  FOVEAL_DEVICE Candidate(const Params& params, int index)
      : step(OwnsKeys ? index / params.group : index),
        member(OwnsKeys ? index % params.group : 0) {}

  [[nodiscard]] FOVEAL_DEVICE int query_head(const Item& item) const {
    return OwnsKeys ? item.streamed.head + member : item.owned.head;
  }
};

struct alignas(8) Step {
  std::uint32_t present;  // the streamed rows that count. The others are loaded as zeros
  int code;

  [[nodiscard]] FOVEAL_DEVICE int candidate() const { return code >> 1; }

  // Whether its weights take nothing but a scale and a shift.
  [[nodiscard]] FOVEAL_DEVICE bool plain() const { return (code & 1) != 0; }
};

// With the widest heads, this is what fits.
inline constexpr int kListSteps = 224;

struct StepList {
  Step steps[kListSteps];
  int found_by_warp[kThreads / tile::kWarpThreads];
  int next;  // the candidates that are left
  int end;
  bool may_be_plain;
};

// Which of an item's steps a block takes, and how.
enum class Sweep : std::uint8_t {
  kUsual,      // those of its split
  kCareful,    // the same, and none as plain
  kMeasuring,  // those of all splits, and none as plain
};

template <bool OwnsKeys>
FOVEAL_DEVICE void start_list(StepList& list, const Params& params, const Item& item, Sweep sweep) {
  const int members = OwnsKeys ? params.group.value() : 1;
  const int first = std::max(item.begin + item.band.low, 0) / kStepRows * members;
  const int end_token = std::clamp(item.end + item.band.high, 0, item.streamed.count);
  const int end = ceil_div(end_token, kStepRows) * members;
  const int share = (std::max(end - first, 0) + params.splits.value() - 1) / params.splits;
  const bool all = sweep == Sweep::kMeasuring;
  list.next = all ? first : first + item.split * share;
  list.end = all ? end : std::min(list.next + share, end);
  list.may_be_plain = params.plain_logits && sweep == Sweep::kUsual;
}

template <bool OwnsKeys>
FOVEAL_DEVICE Step examine(const Params& params, const Item& item, int index, bool may_be_plain) {
  const Candidate<OwnsKeys> candidate(params, index);
  const int step = candidate.step;
  const int head = candidate.query_head(item);
  std::uint32_t real = bits_between(0, item.streamed.count - step * kStepRows);
  std::uint32_t large = 0;
  if constexpr (OwnsKeys) {
    const int token = item.streamed.first + step * kStepRows;
    const RowBits* const bits =
        params.streamed_terms.bits_of(item.streamed.batch, head) + token / kStepRows;
    real &= arch::funnel_shift_right(bits[0].active, bits[1].active, token % kStepRows);
    large = arch::funnel_shift_right(bits[0].large, bits[1].large, token % kStepRows);
  }

  const PairBits& pairs = params.pairs;
  const int cell_tokens = pairs.cell_tokens.value();
  const int last_cell = (item.end - 1) / pairs.cell_tokens;
  std::uint32_t seen_by_some = 0;
  std::uint32_t seen_by_all = real;
#pragma unroll 4
  for (int cell = item.begin / pairs.cell_tokens; cell <= last_cell; ++cell) {
    const std::uint32_t shown = shown_to_cell<OwnsKeys>(params, item, cell, head, step);
    const int first = std::max(cell * cell_tokens, item.begin);
    const int last = std::min((cell + 1) * cell_tokens, item.end) - 1;
    seen_by_some |= shown & item.in_window(step, first, last);
    seen_by_all &= shown & item.in_window(step, last, first);
  }
  const bool plain = may_be_plain && seen_by_all == ~0U && large == 0;
  return {seen_by_some & real, 2 * index + (plain ? 1 : 0)};
}

// The whole block calls it, and may still be reading the list. Returns 0 when no step is left.
template <bool OwnsKeys>
FOVEAL_DEVICE int refill_list(StepList& list, const Params& params, const Item& item) {
  arch::sync_block();
  const int thread = arch::thread_index();
  const int lane = tile::lane_index();
  const int own_warp = thread / tile::kWarpThreads;
  const int end = list.end;
  int next = list.next;
  int count = 0;
  for (; next < end && count <= kListSteps - kThreads; next += kThreads) {
    const Step step = next + thread < end
                          ? examine<OwnsKeys>(params, item, next + thread, list.may_be_plain)
                          : Step{};
    const std::uint32_t found = arch::ballot(step.present != 0);
    if (lane == 0) list.found_by_warp[own_warp] = arch::count_bits(found);
    arch::sync_block();
    int place = count + arch::count_bits(found & bits_between(0, lane));
#pragma unroll
    for (int warp = 0; warp < kThreads / tile::kWarpThreads; ++warp) {
      if (warp < own_warp) place += list.found_by_warp[warp];
      count += list.found_by_warp[warp];
    }
    if (step.present != 0) list.steps[place] = step;
    if (thread == 0) list.next = next + kThreads;
    arch::sync_block();
  }
  return count;
}

}  // namespace foveal::gpu::backward::sm80
