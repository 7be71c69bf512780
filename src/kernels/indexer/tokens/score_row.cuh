// Where a token's scores go: to the caller as they are, or to the scratch as ranks and maxima.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "arch/sm80/math.cuh"
#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "core/geometry.h"
#include "kernels/indexer/candidate.cuh"
#include "kernels/indexer/tokens/params.h"
#include "tile/fragments.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::indexer::tokens {

// Each lane of a pair gets the pair's sum of one number: the lane with `bit` set that of `second`.
FOVEAL_DEVICE float split_sums(float first, float second, int bit) {
  const bool is_second = (tile::lane_index() & bit) != 0;
  return (is_second ? second : first) + arch::shuffle_xor(is_second ? first : second, bit);
}

template <bool Ranks>
class ScoreRow {
 public:
  // For the slice's token `index`. With no `keys`, nothing is stored.
  FOVEAL_DEVICE ScoreRow(const Params& params, int index, Span keys)
      : keys_(keys), stored_(keys.size()) {
    if constexpr (Ranks) {
      words_ = params.ranks + index * params.pitch;
      maxima_ = params.maxima + index * (params.pitch / kRunKeys);
      stored_ = round_up<unsigned>(keys.end, kPaddedKeys);
    } else {
      words_ = reinterpret_cast<std::uint32_t*>(params.problem.scores) +
               params.problem.score_offset(params.slice.first + index, keys);
    }
  }

  // Shuffles hide the members' origin, or ptxas would derive them anew for every tile.
  FOVEAL_DEVICE void keep_in_registers() {
    const int lane = tile::lane_index();
    const auto hide = [&](std::uint32_t*& pointer) {
      pointer =
          std::bit_cast<std::uint32_t*>(arch::shuffle(std::bit_cast<std::uint64_t>(pointer), lane));
    };
    hide(words_);
    hide(maxima_);
    stored_ = arch::shuffle(stored_, lane);
  }

  // A whole warp calls it, with the scores of one or two keys that are a run apart. The 8 lanes
  // that share a place in a fragment's row hold whole runs of one token. A negative key is not
  // stored.
  template <int Runs>
  FOVEAL_DEVICE void store(int key, const float (&scores)[Runs]) const {
    if constexpr (!Ranks) {
#pragma unroll
      for (int i = 0; i < Runs; ++i) {
        if (is_stored(key + i * kRunKeys)) words_[key + i * kRunKeys] = arch::float_bits(scores[i]);
      }
      return;
    }
    const bool stores = is_stored(key);  // the padding is a multiple of two runs
    std::uint32_t ranks[Runs];
#pragma unroll
    for (int i = 0; i < Runs; ++i) {
      const float score = scores[i];
      const std::uint32_t rank = score != score ? kNanRank : rank_of(score);
      ranks[i] = key < keys_.end - i * kRunKeys ? rank : 0;
      if (stores) (words_ + key)[i * kRunKeys] = ranks[i];
    }
    // With two runs, odd keys go on with the second.
    const int run = key & (Runs - 1);
    const std::uint32_t other = run != 0 ? ranks[0] : ranks[Runs - 1];
    std::uint32_t largest =
        std::max(run != 0 ? ranks[Runs - 1] : ranks[0], arch::shuffle_xor(other, tile::kRowLanes));
#pragma unroll
    for (int lanes = 2 * tile::kRowLanes; lanes < tile::kWarpThreads; lanes *= 2) {
      largest = std::max(largest, arch::shuffle_xor(largest, lanes));
    }
    if (stores && (key & (kRunKeys - Runs)) == 0) {
      maxima_[static_cast<unsigned>(key) / kRunKeys + run] = largest;
    }
  }

 private:
  static constexpr std::uint32_t kNanRank = 1;  // below that of -inf

  [[nodiscard]] FOVEAL_DEVICE bool is_stored(int key) const {
    return static_cast<unsigned>(key - (Ranks ? 0 : keys_.begin)) < stored_;
  }

  Span keys_;
  unsigned stored_;
  std::uint32_t* words_ = nullptr;
  std::uint32_t* maxima_ = nullptr;
};

}  // namespace foveal::gpu::indexer::tokens
