// The host's description of a tensor for TMA.
#pragma once

#include <array>
#include <cstdint>

namespace foveal::arch {

inline constexpr int kTensorMapRank = 5;

// Axis 0 is contiguous. A box lands in shared memory with axis 0 fastest; elements outside
// `extents` are not read, and land as zeros.
struct TensorMapSpec {
  const void* data = nullptr;                                   // aligned to 16 bytes
  int element_bytes = 2;                                        // 1, 2 or 4
  std::array<std::int64_t, kTensorMapRank> extents{};           // each 1 to 2^32
  std::array<std::int64_t, kTensorMapRank - 1> stride_bytes{};  // axes 1 to 4; multiples of 16
  std::array<int, kTensorMapRank> box{};                        // each 1 to 256
  int swizzle_bytes = 128;  // 0, 32, 64 or 128; if not 0, the size of the box along axis 0
  // `data` lies before the tensor, perhaps in memory that is not mapped. Each box must then hold
  // some of the tensor: to load an empty one, an H100 reads `data`.
  bool starts_outside = false;
};

// Kernels take it inside a FOVEAL_GRID_CONSTANT parameter.
struct alignas(64) TensorMap {
  std::array<std::uint64_t, 16> opaque;
};

TensorMap make_tensor_map(const TensorMapSpec& spec);

}  // namespace foveal::arch
