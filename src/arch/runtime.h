// The host's side of the GPU: devices and copies. Failures throw `Error`.
#pragma once

#include <cstddef>
#include <string>

#include "foveal/tensor.h"

namespace foveal::arch {

// Whether kernels can address the memory of `device`.
bool addressable(Device device);

struct DeviceInfo {
  std::string name;
  int capability = 0;  // major * 10 + minor
  int multiprocessors = 0;
  std::size_t l2_bytes = 0;
};

// 0 on a machine with no driver.
int device_count();

const DeviceInfo& device_info(int index);

// Makes a device current for this thread, and restores the one before.
class DeviceGuard {
 public:
  explicit DeviceGuard(int index);
  ~DeviceGuard();
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;
  DeviceGuard(DeviceGuard&&) = delete;
  DeviceGuard& operator=(DeviceGuard&&) = delete;

 private:
  [[maybe_unused]] int previous_ = -1;  // -1 if there is nothing to restore
};

// Waits for the stream.
void copy_to_host(void* destination, const void* source, std::size_t bytes, void* stream);

struct LaunchShape {
  int blocks = 1;
  int threads = 32;
  int shared_bytes = 0;
  // The kernel may start before the one ahead of it in the stream ends. It must call
  // `wait_for_previous_kernel` before it touches anything that the other kernel does.
  bool overlap_previous = false;
};

}  // namespace foveal::arch
