// How a thread of either pass finds its channels and its run, and gets its weights.
#pragma once

#include <algorithm>
#include <cstdint>

#include "arch/sm80/math.cuh"
#include "arch/sm80/memory.cuh"
#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "core/half.h"
#include "core/short_conv_problem.h"
#include "core/short_conv_runs.h"
#include "core/views.h"
#include "foveal/tensor.h"
#include "kernels/common/audit/short_conv.cuh"
#include "kernels/common/stored_index.cuh"
#include "kernels/short_conv/chunks.cuh"
#include "kernels/short_conv/params.h"
#include "tile/elements.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::conv {

template <class T>
inline constexpr int kStripChannels = kStripChunks * kChunkChannels<T>;

// A strip's weights and bias, or their gradients. Those that the call lacks are 0.
template <class T>
struct alignas(2 * kChunkBytes) StripTerms {
  float of[kConvTerms][kStripChannels<T>];
};

// Whether this block was one of the audit's.
FOVEAL_DEVICE bool audits(const ShortConvProblem& problem, const Grid& grid) {
  if (arch::block_index() >= grid.audit_blocks) return false;
  audit::check(problem, grid.log,
               {arch::block_index() * kWarps + tile::warp_index(), grid.audit_blocks * kWarps});
  return true;
}

// The last sequence that starts at or before `unit`, or else 0. A warp tries 32 at a time, and
// first those around a guess, which is right for decode and for sequences of about one length.
FOVEAL_DEVICE int find_sequence(const ShortConvProblem& problem, const Grid& grid,
                                std::int64_t unit) {
  constexpr int kLanes = tile::kWarpThreads;
  const int guess = static_cast<int>(static_cast<float>(unit) * grid.sequences_per_unit);
  if (const IndexVector& slots = problem.state_slots; slots.present()) {
    arch::prefetch_global(
        index_address(slots, std::min(guess, problem.sequences - 1) * slots.stride));
  }
  if (!problem.packed()) return static_cast<int>(unit / (problem.tokens + kSequenceUnits));
  int low = 0;
  int high = problem.sequences;
  int first = std::max(std::min(guess - kLanes / 2, high - kLanes), 1);
  for (int step = 1; high - low > 1; step = ceil_div(high - low, int{kLanes}), first = low + step) {
    const int tried = first + tile::lane_index() * step;
    const int passed =
        arch::count_bits(arch::ballot(tried < high && first_unit_of(problem, tried) <= unit));
    if (passed > 0) low = first + (passed - 1) * step;
    if (passed < kLanes) high = std::min(high, first + passed * step);
  }
  return low;
}

// The block reads a strip's terms together, whatever their strides. They stay as they are stored
// until `publish`, since a warp stalls where it first uses what it has loaded.
template <class T>
class StoredTerms {
 public:
  FOVEAL_DEVICE StoredTerms(const ShortConvProblem& problem, int strip) {
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      const int channel = strip * kStripChannels<T> + own_channel(turn);
#pragma unroll
      for (int term = 0; term < kConvTerms; ++term) {
        const ChannelRows& rows = term == kBiasTerm ? problem.bias : problem.weight;
        const int column = term == kBiasTerm ? 0 : term - kMaxConvWidth + problem.width;
        const bool exists = rows.present() && column >= 0 && channel < problem.channels;
        const bool is_wide = rows.dtype == DType::float32;
        const std::int64_t offset = rows.offset(0, column, channel);
        std::uint32_t& bits = bits_[turn][term];
        if (exists && is_wide) bits = static_cast<const std::uint32_t*>(rows.data)[offset];
        if (exists && !is_wide) bits = static_cast<const std::uint16_t*>(rows.data)[offset];
      }
    }
  }

  FOVEAL_DEVICE void publish(const ShortConvProblem& problem, StripTerms<T>& terms) const {
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
#pragma unroll
      for (int term = 0; term < kConvTerms; ++term) {
        const DType dtype = (term == kBiasTerm ? problem.bias : problem.weight).dtype;
        const std::uint32_t bits = bits_[turn][term];
        terms.of[term][own_channel(turn)] =
            dtype == DType::float16
                ? tile::unpack<Half>(bits, 0)
                : arch::float_from_bits(dtype == DType::float32 ? bits : bits << 16);
      }
    }
    arch::sync_block();
  }

 private:
  static constexpr int kTurns = ceil_div(kStripChannels<T>, kThreads);

  FOVEAL_DEVICE static int own_channel(int turn) {
    return (turn * kThreads + arch::thread_index()) % kStripChannels<T>;
  }

  std::uint32_t bits_[kTurns][kConvTerms]{};
};

// All of a block's threads construct one.
template <class T>
struct Worker {
  int group;
  int strip;
  int channel;  // this thread's first
  ConvRun run;
  int first_sequence = 0;
  Values<T> terms[kConvTerms];

  FOVEAL_DEVICE Worker(const ShortConvProblem& problem, const Grid& grid, StripTerms<T>& shared)
      : group((arch::block_index() - grid.audit_blocks) / grid.strips),
        strip((arch::block_index() - grid.audit_blocks) % grid.strips),
        channel(strip * kStripChannels<T> + tile::lane_index() * kChunkChannels<T>) {
    const StoredTerms<T> stored(problem, strip);
    run.begin = (std::int64_t{group} * kWarps + tile::warp_index()) * grid.run_units;
    run.end = std::min(run.begin + grid.run_units, units_of(problem));
    if (run.begin < run.end) first_sequence = find_sequence(problem, grid, run.begin);
    stored.publish(problem, shared);
#pragma unroll
    for (int term = 0; term < kConvTerms; ++term) {
      const auto own = tile::load_vector<kChunkChannels<T>>(
          &shared.of[term][tile::lane_index() * kChunkChannels<T>]);
#pragma unroll
      for (int i = 0; i < kChunkChannels<T>; ++i) terms[term][i] = own.elements[i];
    }
  }

  // Calls `take(piece)`, and zeroes the rows of `results` that no sequence owns. Some lanes may
  // have no channel, so `take` must not involve the whole warp.
  template <class Take>
  FOVEAL_DEVICE void walk(const ShortConvProblem& problem, const ChannelRows& results,
                          const Take& take) const {
    if (channel >= problem.channels || run.begin >= run.end) return;
    walk_run(problem, run, first_sequence, take, [&](int token) {
      arch::store_global(address_in<T>(results, 0, token, channel), Chunk{});
    });
  }
};

}  // namespace foveal::gpu::conv
