// Where a test's kernels run. `emulated_device.cpp` and `gpu/cuda_device.cpp` each implement it.
#pragma once

#include <gtest/gtest.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "arch/launch.cuh"
#include "arch/runtime.h"
#include "foveal/context.h"

namespace foveal::testing {

// Empty if kernels can run.
std::string reason_to_skip();

std::shared_ptr<void> copy_to_device(const void* data, std::size_t bytes);

// Waits for every launch. A kernel that hangs ends the process, which frees the GPU.
void synchronize();

class KernelTest : public ::testing::Test {
 protected:
  void SetUp() override {
    if (const std::string reason = reason_to_skip(); !reason.empty()) GTEST_SKIP() << reason;
  }
};

template <class T>
class DeviceArray {
 public:
  explicit DeviceArray(const std::vector<T>& values)
      : size_(values.size()), memory_(copy_to_device(values.data(), size_ * sizeof(T))) {}
  DeviceArray(std::size_t size, T poison) : DeviceArray(std::vector<T>(size, poison)) {}

  [[nodiscard]] T* data() const { return static_cast<T*>(memory_.get()); }

  [[nodiscard]] std::vector<T> read() const {
    std::vector<T> values(size_);
    arch::copy_to_host(values.data(), data(), size_ * sizeof(T), nullptr);
    return values;
  }

 private:
  std::size_t size_;
  std::shared_ptr<void> memory_;
};

// A launcher's scratch memory, every byte of which starts as 0xFF.
class Scratch {
 public:
  [[nodiscard]] Context context() {
    return {.allocate = [this](std::size_t bytes) -> void* {
      return arrays_.emplace_back(bytes, 0xFF).data();
    }};
  }

 private:
  std::vector<DeviceArray<std::uint8_t>> arrays_;
};

template <auto Kernel, class Params>
void run(const arch::LaunchShape& shape, const Params& params) {
  arch::launch<Kernel>(shape, nullptr, params);
  synchronize();
}

// {value(0), value(1), ...}
template <class T, class Function>
std::vector<T> tabulate(int count, Function value) {
  std::vector<T> values(count);
  for (int i = 0; i < count; ++i) values[i] = static_cast<T>(value(i));
  return values;
}

// For arrays that are too long to print. It reports the first difference.
template <class T>
int count_differences(const std::vector<T>& actual, const std::vector<T>& expected) {
  int count = 0;
  for (std::size_t i = 0; i < expected.size(); ++i) {
    if (actual.at(i) != expected[i] && count++ == 0) {
      ADD_FAILURE() << "element " << i << " is " << +actual[i] << ", not " << +expected[i];
    }
  }
  return count;
}

}  // namespace foveal::testing
