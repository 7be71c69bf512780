// The host's side of the GPU: devices and copies. Failures throw `Error`.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include "foveal/tensor.h"

namespace foveal::arch {

// Whether kernels can address the memory of `device`.
bool addressable(Device device);

struct DeviceInfo {
  std::string name;
  int capability = 0;  // major * 10 + minor
  int num_sms = 0;
  int sm_shared_bytes = 0;
  std::size_t l2_bytes = 0;
};

// 0 on a machine with no driver.
int device_count();

const DeviceInfo& device_info(int index);

// Makes a context of the device current for this thread, unless one is. Afterwards the thread has
// the context that it had before, or none again.
class DeviceGuard {
 public:
  explicit DeviceGuard(int index);
  ~DeviceGuard();
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;
  DeviceGuard(DeviceGuard&&) = delete;
  DeviceGuard& operator=(DeviceGuard&&) = delete;

 private:
  [[maybe_unused]] bool switched_ = false;
  [[maybe_unused]] void* previous_ = nullptr;
};

// A number for the current context that no other has, not even its successor after a reset of the
// device. 0 if there is none.
std::uint64_t context_id();

// A page of zeros in the host's memory, which lasts as long as the process.
inline constexpr std::size_t kHostPageBytes = 4096;
void* allocate_host_page();

// Where the current context's kernels can write to such a page. It works during a capture too.
void* map_host_page(void* page);

// Whether work queued on the stream goes into a graph.
bool is_capturing(void* stream);

// For all work of the current context.
void wait_for_device();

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
