// Eight neighbouring channels of an aligned row: what a thread of a pre-pass or post-pass moves.
#pragma once

#include <cstdint>

#include "arch/sm80/math.cuh"
#include "arch/sm80/memory.cuh"
#include "arch/sm80/thread.cuh"
#include "core/half.h"
#include "core/views.h"
#include "foveal/tensor.h"
#include "tile/fragments.cuh"

namespace foveal::gpu {

inline constexpr int kChannels = 8;

struct alignas(16) Channels {
  float values[kChannels]{};

  FOVEAL_DEVICE void add(const Channels& other, float factor = 1) {
#pragma unroll
    for (int i = 0; i < kChannels; ++i) values[i] = arch::fma(other.values[i], factor, values[i]);
  }

  // False for NaN.
  [[nodiscard]] FOVEAL_DEVICE bool all_zero() const {
    bool zero = true;
#pragma unroll
    for (int i = 0; i < kChannels; ++i) zero = zero && values[i] == 0;
    return zero;
  }
};

// `offset` counts elements, which have 16 bits.
FOVEAL_DEVICE arch::Bytes16* chunk_at(const Rows& rows, std::int64_t offset) {
  return reinterpret_cast<arch::Bytes16*>(static_cast<std::uint16_t*>(rows.data) + offset);
}

// `dtype` has 16 bits.
FOVEAL_DEVICE Channels widened(const arch::Bytes16& chunk, DType dtype) {
  Channels channels;
#pragma unroll
  for (int i = 0; i < kChannels; ++i) {
    channels.values[i] = dtype == DType::float16
                             ? tile::unpack<Half>(chunk.words[i / 2], i % 2)
                             : tile::unpack<BFloat16>(chunk.words[i / 2], i % 2);
  }
  return channels;
}

FOVEAL_DEVICE arch::Bytes16 narrowed(const Channels& channels, DType dtype) {
  arch::Bytes16 chunk;
#pragma unroll
  for (int i = 0; i < kChannels; i += 2) {
    const float low = channels.values[i];
    const float high = channels.values[i + 1];
    chunk.words[i / 2] =
        dtype == DType::float16 ? arch::pack<Half>(low, high) : arch::pack<BFloat16>(low, high);
  }
  return chunk;
}

FOVEAL_DEVICE Channels load_floats(const float* first) {
  return *reinterpret_cast<const Channels*>(first);
}

FOVEAL_DEVICE Channels load_channels(const Rows& rows, std::int64_t offset) {
  if (rows.dtype == DType::float32)
    return load_floats(static_cast<const float*>(rows.data) + offset);
  const arch::Bytes16 chunk = *chunk_at(rows, offset);
  return widened(chunk, rows.dtype);
}

FOVEAL_DEVICE void store_channels(const Rows& rows, std::int64_t offset, const Channels& channels) {
  if (rows.dtype == DType::float32) {
    *reinterpret_cast<Channels*>(static_cast<float*>(rows.data) + offset) = channels;
  } else {
    arch::store_global(chunk_at(rows, offset), narrowed(channels, rows.dtype));
  }
}

}  // namespace foveal::gpu
