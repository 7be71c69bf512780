// An FP8 cache with a scale for each key. K's go into the scores, and V's into the weights.
#pragma once

#include <algorithm>

#include "arch/sm80/math.cuh"
#include "arch/sm80/thread.cuh"
#include "tile/dequantize.cuh"
#include "tile/fragments.cuh"
#include "tile/warp.cuh"

namespace foveal::tile {

// For `Bands` tiles of the same keys. `scales.of_step(step)` has those of this thread's four
// columns among the 16 from 16 * step.
template <int Bands = 1, int Keys, class Scales>
FOVEAL_DEVICE void scale_keys(Accumulator<Keys>* tiles, const Scales& scales) {
#pragma unroll
  for (int step = 0; step < Keys / 16; ++step) {
    const auto factors = scales.of_step(step);
#pragma unroll
    for (int band = 0; band < Bands; ++band) tiles[band].scale_columns(step, factors.elements);
  }
}

// A power of two on V's scales, which keeps the weights in fp16's range. It only ever falls.
struct ValueGain {
  float gain = gain_for(0);

  // Puts the gain on a tile's scales, which `Lanes` lanes hold between them. Returns what the
  // earlier tiles' output must be multiplied by.
  template <int Lanes, int Count>
  FOVEAL_DEVICE float apply(float (&scales)[Count]) {
    float largest = 0;
#pragma unroll
    for (int i = 0; i < Count; ++i) largest = arch::max(largest, arch::abs(scales[i]));
    const float earlier = inverse();
    gain = std::min(gain, gain_for(max_over_lanes<Lanes>(largest)));
#pragma unroll
    for (int i = 0; i < Count; ++i) scales[i] *= gain;
    return gain * earlier;
  }

  [[nodiscard]] FOVEAL_DEVICE float inverse() const { return inverse_of(gain); }
};

}  // namespace foveal::tile
