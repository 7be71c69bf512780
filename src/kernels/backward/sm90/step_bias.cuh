// A warpgroup's bias for one step, from the copy that has its threads' order.
#pragma once

#include <cstdint>

#include "arch/sm80/math.cuh"
#include "arch/sm80/memory.cuh"
#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "kernels/backward/sm90/geometry.h"
#include "kernels/backward/sm90/scores.cuh"
#include "kernels/masks/tile_meetings.h"
#include "tile/fragments.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::backward::sm90 {

// If there are registers for it, the first four chunks are loaded `Early`, on construction.
template <class T, bool Early>
class StepBias {
 public:
  FOVEAL_DEVICE StepBias(const TileMeetings& meetings, const StepView& step)
      : meetings_(meetings), step_(step) {
    if (Early && present()) load(early_, 0);
  }

  [[nodiscard]] FOVEAL_DEVICE bool present() const { return step_.is(Note::kBiased); }

  // The logits are in base 2.
  FOVEAL_DEVICE void add(tile::Accumulator<kTileTokens>& logits) const {
    const auto add_to = [&](int i, float bias) {
      logits.values[i] = arch::fma(bias, kLog2E, logits.values[i]);
    };
    Chunks chunks = early_;
    if constexpr (!Early) load(chunks, 0);
    if (meetings_.bias_chunks == kChunks) {
#pragma unroll
      for (int i = 0; i < 2 * kWords; ++i) add_to(i, tile::unpack<T>(chunks.word(i / 2), i % 2));
      return;
    }
#pragma unroll
    for (int i = 0; i < kWords; ++i) add_to(i, arch::float_from_bits(chunks.word(i)));
    load(chunks, kChunks);
#pragma unroll
    for (int i = 0; i < kWords; ++i) add_to(kWords + i, arch::float_from_bits(chunks.word(i)));
  }

 private:
  static constexpr int kChunks = 4;
  static constexpr int kWords = 4 * kChunks;

  struct Chunks {
    arch::Bytes16 each[kChunks];

    [[nodiscard]] FOVEAL_DEVICE std::uint32_t word(int i) const { return each[i / 4].words[i % 4]; }
  };

  FOVEAL_DEVICE void load(Chunks& chunks, int first) const {
    const std::int64_t chunk =
        std::int64_t{step_.share().meeting.tile} * meetings_.bias_chunks + first;
    const arch::Bytes16* const own = static_cast<const arch::Bytes16*>(meetings_.bias) +
                                     chunk * tile::kWarpgroupThreads +
                                     arch::thread_index() % tile::kWarpgroupThreads;
#pragma unroll
    for (int i = 0; i < kChunks; ++i) chunks.each[i] = own[i * tile::kWarpgroupThreads];
  }

  const TileMeetings& meetings_;
  const StepView& step_;
  Chunks early_{};
};

}  // namespace foveal::gpu::backward::sm90
