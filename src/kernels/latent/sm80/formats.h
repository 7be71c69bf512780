// How the kernel holds each kind of cache in shared memory. A row is copied as it is, and its pitch
// is an odd number of 16 bytes, so that eight rows have no bank conflict.
#pragma once

#include "core/half.h"
#include "core/latent_keys.h"

namespace foveal::gpu::latent::sm80 {

template <class T>
struct Plain {
  using Element = T;  // of the 16-bit channels
  static constexpr LatentFormat kFormat = LatentFormat::plain;
  static constexpr int kPitch = 1168;
  static constexpr int kRopeOffset = 1024;
  static constexpr int kRopeBytes = 128;
};

struct PlainCodes {
  using Element = Half;
  static constexpr LatentFormat kFormat = LatentFormat::e4m3;
  static constexpr int kPitch = 592;
  static constexpr int kRopeOffset = 512;
  static constexpr int kRopeBytes = 64;
};

// Rows of 528 bytes are these without the RoPE channels.
struct Packed656 {
  using Element = BFloat16;
  static constexpr LatentFormat kFormat = LatentFormat::bytes_656;
  static constexpr int kPitch = 656;
  static constexpr int kRopeOffset = 528;
  static constexpr int kRopeBytes = 128;
};

// Its bf16 channels are values too, so to the kernel it has no RoPE channels.
struct Packed584 {
  using Element = BFloat16;
  static constexpr LatentFormat kFormat = LatentFormat::bytes_584;
  static constexpr int kPitch = 592;
  static constexpr int kRopeOffset = 576;
  static constexpr int kRopeBytes = 0;
};

template <class Format>
inline constexpr bool kHasCodes = Format::kFormat != LatentFormat::plain;

template <class Format>
inline constexpr bool kHasE8m0 = Format::kFormat == LatentFormat::bytes_584;

}  // namespace foveal::gpu::latent::sm80
