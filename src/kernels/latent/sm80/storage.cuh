#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "core/geometry.h"
#include "kernels/latent/sm80/formats.h"
#include "kernels/latent/sm80/params.h"
#include "kernels/latent/sm80/pieces.cuh"

namespace foveal::gpu::latent::sm80 {

// The addresses of this many steps' rows are looked up together.
inline constexpr int kLookupSteps = 8;
inline constexpr int kRingSteps = 2 * kLookupSteps;

// A row of scores. With the padding, a warp stores its fragments without a bank conflict.
inline constexpr int kScorePitch = kStepKeys + 4;

template <class Format, int Rows>
struct Bookkeeping {
  // Each warp's share of the scores. The weights then replace the first warp's.
  alignas(16) float scores[kWarps][Rows][kScorePitch];
  alignas(16) float score_factors[Rows][kWarps];

  // A key's weights are multiplied by 2^level at most before they are rounded, so its logit is
  // raised by that, and its weight lowered again. A key that nobody sees has the level -inf.
  alignas(16) float levels[kStepKeys];
  alignas(16) float level_gains[kStepKeys];

  alignas(16) float row_factors[Rows];  // for the values so far
  Span row_keys[kSources][Rows];

  alignas(16) const std::byte* addresses[kRingSteps][kStepKeys];  // null if nobody sees the key
  std::uint64_t e8m0_scales[kHasE8m0<Format> ? kRingSteps : 1][kStepKeys];
  float cache_scales[kSources];
  Share share;
  Piece piece;
};

template <class Format, int Rows>
struct Storage : Bookkeeping<Format, Rows> {
  static constexpr int kMostBytes = 99 * 1024;
  static constexpr int kStageBytes = kStepKeys * Format::kPitch;
  static constexpr int kStages = std::min<int>(
      Format::kMostStages, (kMostBytes - sizeof(Bookkeeping<Format, Rows>) - 128) / kStageBytes);
  static_assert(kStages >= 2);

  alignas(128) std::byte stages[kStages][kStepKeys][Format::kPitch];
};

}  // namespace foveal::gpu::latent::sm80
