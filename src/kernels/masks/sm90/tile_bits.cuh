// A warp's view of the bits of one meeting.
#pragma once

#include <cstdint>

#include "arch/sm80/thread.cuh"
#include "core/geometry.h"
#include "kernels/masks/bit_range.cuh"
#include "kernels/masks/tile_meetings.h"
#include "tile/warp.cuh"

namespace foveal::gpu {

// The pairs of a sequence that its lengths and its window leave.
struct OpenPairs {
  int queries;
  int keys;
  Band band;

  FOVEAL_DEVICE static OpenPairs of(const AttentionProblem& problem, int batch) {
    const Sequence sequence = problem.sequence(batch);
    return {sequence.live_queries, sequence.keys.count, band_of(problem, sequence)};
  }

  [[nodiscard]] FOVEAL_DEVICE Span keys_of(Span some_queries) const {
    return band.reach(some_queries.within({0, queries})).within({0, keys});
  }
};

// Lane l has rows l and l + 32. The whole warp calls each function.
struct TileBits {
  std::uint64_t rows[2];

  [[nodiscard]] FOVEAL_DEVICE TileBits transposed() const {
    const auto row = [&](int shift) {
      return transposed_quarter(static_cast<std::uint32_t>(rows[0] >> shift)) |
             std::uint64_t{transposed_quarter(static_cast<std::uint32_t>(rows[1] >> shift))} << 32;
    };
    return {{row(0), row(32)}};
  }

  // Its rows are queries. Returns the meeting's `bits`: `index`, if it has stored them there.
  FOVEAL_DEVICE int settle(const OpenPairs& open, int query_tile, int key_tile, MeetingBits* pool,
                           int index) {
    const int lane = tile::lane_index();
    bool hides = false;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int query = query_tile * kMeetingTokens + 32 * i + lane;
      const std::uint64_t allowed =
          bits_in_tile(open.keys_of({query, query + 1}), key_tile * kMeetingTokens);
      hides = hides || (allowed & ~rows[i]) != 0;
      rows[i] &= allowed;
    }
    if (!arch::any_lane((rows[0] | rows[1]) != 0)) return Meeting::kHidden;
    if (!arch::any_lane(hides)) return Meeting::kWhole;

    const TileBits by_key = transposed();
    const std::uint64_t seen =
        arch::ballot(by_key.rows[0] != 0) | std::uint64_t{arch::ballot(by_key.rows[1] != 0)} << 32;
    MeetingBits& target = pool[index];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      target.of_query[32 * i + lane] = rows[i];
      target.of_key[32 * i + lane] = by_key.rows[i];
    }
    if (lane == 0) target.seen_keys = seen;
    return index;
  }

 private:
  // Swaps ever smaller blocks across the diagonal.
  FOVEAL_DEVICE static std::uint32_t transposed_quarter(std::uint32_t row) {
    std::uint32_t low = 0x0000FFFFU;
#pragma unroll
    for (int distance = 16; distance > 0; distance /= 2, low ^= low << distance) {
      const std::uint32_t other = arch::shuffle_xor(row, distance);
      row = (tile::lane_index() & distance) != 0 ? (row & ~low) | (other >> distance & low)
                                                 : (row & low) | (other << distance & ~low);
    }
    return row;
  }
};

}  // namespace foveal::gpu
