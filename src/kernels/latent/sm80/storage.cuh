#pragma once

#include <cstddef>
#include <cstdint>

#include "arch/sm80/barrier.cuh"
#include "core/geometry.h"
#include "kernels/latent/params.h"
#include "kernels/latent/pieces.cuh"
#include "kernels/latent/rows.cuh"
#include "kernels/latent/sm80/formats.h"

namespace foveal::gpu::latent::sm80 {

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
  RowNotes<Rows> rows;

  alignas(16) const std::byte* addresses[kRingSteps][kStepKeys];  // null if nobody sees the key
  std::uint64_t e8m0_scales[kHasE8m0<Format> ? kRingSteps : 1][kStepKeys];
  float cache_scales[kSources];
  Share share;
  Piece piece;
};

template <class Format, int Rows>
struct Storage : Bookkeeping<Format, Rows> {
  static constexpr int kStages = kHasCodes<Format> ? 3 : 2;
  static_assert(kStages <= kLookupSteps);

  arch::Barrier landed[kStages];  // only for Hopper's copies of whole rows
  alignas(128) std::byte stages[kStages][kStepKeys][Format::kPitch];
};

}  // namespace foveal::gpu::latent::sm80
