// The seam between latent attention's planning and simd/latent_rows.cpp. See kernels.h.
#pragma once

namespace foveal::cpu {

// Some keys against some heads of one token, all in fp32.
struct LatentStep {
  static constexpr int kMostHeads = 16;
  static constexpr int kHeadStep = 4;
  static constexpr int kKeys = 16;
  static constexpr int kValues = 512;
  static constexpr int kMostChannels = 576;

  int heads;  // a multiple of kHeadStep
  int channels;
  int live_keys;
  float scale;
  alignas(64) float q[kMostHeads][kMostChannels];
  alignas(64) float keys[kKeys][kMostChannels];

  // Each step adds to these. The weights are exp(logit - largest).
  alignas(64) float values[kMostHeads][kValues];
  float largest[kMostHeads];
  double sum[kMostHeads];
};

namespace baseline {
void attend_latents(LatentStep& step);
}
namespace avx2 {
void attend_latents(LatentStep& step);
}
namespace avx512 {
void attend_latents(LatentStep& step);
}

}  // namespace foveal::cpu
