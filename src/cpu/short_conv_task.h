// What the convolution's planning hands to simd/.
#pragma once

#include <cstddef>

#include "core/short_conv_problem.h"
#include "core/short_conv_runs.h"

namespace foveal::cpu {

inline constexpr int kConvStripChannels = 512;

struct ConvStrip {
  int first_channel;
  int channels;
};

// One run of one strip.
struct ConvTask {
  ConvStrip strip;
  const ConvPiece* pieces;
  std::size_t piece_count;
  const int* unowned_tokens;
  std::size_t unowned_count;
};

// A strip's weights and bias, or their gradients.
struct ConvTerms {
  float of[kConvTerms][kConvStripChannels];
};

}  // namespace foveal::cpu
