// `latent_attention` and `append_latent`, after validation.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>

#include "core/half.h"
#include "core/latent_keys.h"
#include "core/paged_problem.h"
#include "core/views.h"
#include "foveal/tensor.h"

namespace foveal {

inline constexpr int kLatentChannels = 512;  // they are the value too
inline constexpr int kRopeChannels = 64;     // a key may have these after them

struct LatentProblem {
  static constexpr int kMostSources = 2;

  Device device{};
  int heads = 0;
  Rows q{};       // packed, with kLatentChannels; 16-bit, or fp32 on the CPU
  Rows q_rope{};  // absent if the keys have no more channels

  // They have the same format, and the same rows of queries.
  std::array<LatentKeys, kMostSources> sources{};
  int source_count = 1;

  float scale = 1;
  FloatVector sinks{};
  Rows out{};
  RowScalars lse{};
  RowScalars max_logits{};
  bool batch_invariant = false;
  bool lse_of_keys = false;
  bool skips_bad_entries = false;

  [[nodiscard]] constexpr bool has_rope() const { return q_rope.data != nullptr; }
  [[nodiscard]] constexpr int tokens() const { return sources[0].batch.tokens; }
  [[nodiscard]] constexpr int requests() const { return sources[0].batch.requests; }

  // The tokens from the first request's to the last one's. The others are padding.
  [[nodiscard]] constexpr Span owned_tokens() const {
    const IndexVector& offsets = sources[0].batch.cu_seqlens_q;
    if (!offsets.present()) return {0, tokens()};
    const int first = offsets.clamped(0, 0, tokens());
    return {first, offsets.clamped(requests(), first, tokens())};
  }
};

struct AppendLatentProblem {
  AppendProblem places{};  // it has no sides
  LatentCache cache{};
  Rows x{};  // packed; 16-bit, or fp32 on the CPU
  int x_channels = 0;
  Rows x_rope{};  // has the channels that x lacks, if any
};

// For a group of a packed row whose largest finite magnitude is `largest`.
constexpr float packed_scale_for(float largest, LatentFormat format) {
  constexpr float kLeast = 1e-4F;
  if (format == LatentFormat::bytes_132) {
    return (largest > kLeast ? largest : kLeast) / E4M3::kLargest;
  }
  constexpr std::uint32_t kFraction = (1U << 23) - 1;
  const float exact = largest / E4M3::kLargest;
  const auto bits = std::bit_cast<std::uint32_t>(exact > kLeast ? exact : kLeast);
  return std::bit_cast<float>((bits + kFraction) & ~kFraction);
}

constexpr std::uint8_t e8m0_of(float power_of_two) {
  return static_cast<std::uint8_t>(std::bit_cast<std::uint32_t>(power_of_two) >> 23);
}

// The byte 255 stands for NaN.
constexpr float value_of_e8m0(std::uint32_t byte) {
  constexpr std::uint32_t kHighestFractionBit = 1U << 22;
  return std::bit_cast<float>(byte << 23 | (byte == 0 || byte == 255 ? kHighestFractionBit : 0));
}

}  // namespace foveal
