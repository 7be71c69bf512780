// Between a step's two products, a few neighbouring threads take each row.
#pragma once

#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "arch/sm80/math.cuh"
#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "core/latent_problem.h"
#include "kernels/latent/params.h"
#include "kernels/latent/sm80/formats.h"
#include "kernels/latent/sm80/storage.cuh"
#include "tile/elements.cuh"
#include "tile/row_result.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::latent::sm80 {

// Weights that become fp16 are raised by this power of two, to use all of its range.
template <class Format>
inline constexpr int kHeadroom = std::is_same_v<Format, Plain<BFloat16>> ? 0 : 14;

FOVEAL_DEVICE float power_of_two(int exponent) {
  return arch::float_from_bits(static_cast<std::uint32_t>(127 + exponent) << 23);
}

// One warp calls this, with a lane for each key.
template <class Format, int Rows>
FOVEAL_DEVICE void set_levels(Storage<Format, Rows>& shared, int step, int stage, int source) {
  constexpr int kMostLevel = 60;  // which keeps a row's sum within fp32's range
  const int key = tile::lane_index();
  std::uint32_t exponent = 127;
  const auto exponent_of = [](float scale) { return arch::float_bits(scale) >> 23 & 0xFF; };
  if constexpr (Format::kFormat == LatentFormat::e4m3) {
    exponent = exponent_of(shared.cache_scales[source]);
  } else if constexpr (Format::kFormat == LatentFormat::bytes_656) {
    const auto scales = tile::load_vector<4>(
        reinterpret_cast<const float*>(shared.stages[stage][key] + kLatentChannels));
    exponent = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) exponent = std::max(exponent, exponent_of(scales.elements[i]));
  } else if constexpr (kHasE8m0<Format>) {
    const std::uint64_t scales = shared.e8m0_scales[step % kRingSteps][key];
    exponent = 0;
#pragma unroll
    for (int i = 0; i < layout_of(Format::kFormat).groups(); ++i)
      exponent = std::max(exponent, static_cast<std::uint32_t>(scales >> 8 * i) & 0xFF);
  }
  const int level = std::clamp(static_cast<int>(exponent) - 127, -kMostLevel, int{kMostLevel});
  const bool is_seen = shared.addresses[step % kRingSteps][key] != nullptr;
  shared.levels[key] = is_seen ? static_cast<float>(level) : -kInfinity;
  shared.level_gains[key] = power_of_two(kHeadroom<Format> - level);
}

template <class Format, int Rows>
class Softmax {
 public:
  static constexpr int kLanes = kThreads / Rows;

  FOVEAL_DEVICE static int row() { return arch::thread_index() / kLanes; }
  FOVEAL_DEVICE static bool leads_row() { return arch::thread_index() % kLanes == 0; }

  // Turns the warps' shares of the scores into weights.
  FOVEAL_DEVICE void weigh(Storage<Format, Rows>& shared, int source, int first_key) {
    const int first = arch::thread_index() % kLanes * kKeys;
    const auto factors = tile::load_vector<kWarps>(shared.score_factors[row()]);
    const Span seen = shared.rows.keys[source][row()];
    float logits[kKeys] = {};
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) {
      const Keys part = load(shared.scores[warp][row()] + first);
#pragma unroll
      for (int i = 0; i < kKeys; ++i) logits[i] += part.at(i) * factors.elements[warp];
    }
    const Keys levels = load(shared.levels + first);
    float reference = state_.reference;
#pragma unroll
    for (int i = 0; i < kKeys; ++i) {
      const int key = first_key + first + i;
      if (key < seen.begin || key >= seen.end || levels.at(i) == -kInfinity) logits[i] = -kInfinity;
      state_.largest = arch::max(state_.largest, logits[i]);
      logits[i] += levels.at(i);
      reference = arch::max(reference, logits[i]);
    }
    reference = tile::max_over_lanes<kLanes>(reference);
    const float shift = tile::shift_for(reference);
    const float factor = reference == state_.reference ? 1 : arch::exp2(state_.reference - shift);
    state_.reference = reference;
    if (leads_row()) shared.row_factors[row()] = factor;

    const Keys gains = load(shared.level_gains + first);
    Keys weights;
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kKeys; ++i) {
      const float weight = arch::exp2(logits[i] - shift) * gains.at(i);
      weights.parts[i / kAtOnce].elements[i % kAtOnce] = weight;
      sum += weight;
    }
    state_.sum = state_.sum * factor + sum;
#pragma unroll
    for (int i = 0; i < kKeys; i += kAtOnce)
      tile::store_vector(shared.scores[0][row()] + first + i, weights.parts[i / kAtOnce]);
  }

  // Without the headroom, which the row's values still have.
  [[nodiscard]] FOVEAL_DEVICE RowState total() const {
    return {state_.reference,
            tile::sum_over_lanes<kLanes>(state_.sum) * power_of_two(-kHeadroom<Format>),
            tile::max_over_lanes<kLanes>(state_.largest)};
  }

 private:
  static constexpr int kKeys = kStepKeys / kLanes;
  static constexpr int kAtOnce = std::min(kKeys, 4);

  struct Keys {
    tile::Vector<float, kAtOnce> parts[kKeys / kAtOnce];

    [[nodiscard]] FOVEAL_DEVICE float at(int i) const {
      return parts[i / kAtOnce].elements[i % kAtOnce];
    }
  };

  FOVEAL_DEVICE static Keys load(const float* first) {
    Keys keys;
#pragma unroll
    for (int i = 0; i < kKeys; i += kAtOnce)
      keys.parts[i / kAtOnce] = tile::load_vector<kAtOnce>(first + i);
    return keys;
  }

  RowState state_{-kInfinity, 0, -kInfinity};
};

}  // namespace foveal::gpu::latent::sm80
