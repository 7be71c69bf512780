#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>

#include "foveal/export.h"

namespace foveal {

enum class DType : std::uint8_t {
  float32,
  float16,
  bfloat16,
  int32,
  int64,
  boolean,
  float8_e4m3,
  float8_e5m2
};

constexpr int size_of(DType dtype) {
  switch (dtype) {
    case DType::boolean:
    case DType::float8_e4m3:
    case DType::float8_e5m2:
      return 1;
    case DType::float16:
    case DType::bfloat16:
      return 2;
    case DType::float32:
    case DType::int32:
      return 4;
    case DType::int64:
      return 8;
  }
  return 0;
}

enum class DeviceKind : std::uint8_t { cpu, cuda };

struct Device {
  DeviceKind kind = DeviceKind::cpu;
  int index = 0;

  friend bool operator==(Device, Device) = default;
};

// A view of memory that the caller owns. Strides count elements.
struct Tensor {
  static constexpr int kMaxRank = 6;

  void* data = nullptr;
  DType dtype = DType::float32;
  Device device{};
  int rank = 0;
  std::array<std::int64_t, kMaxRank> shape{};
  std::array<std::int64_t, kMaxRank> strides{};

  // A row-major view with no gaps.
  FOVEAL_API static Tensor contiguous(void* data, DType dtype,
                                      std::initializer_list<std::int64_t> shape,
                                      Device device = {});
};

}  // namespace foveal
