#include <cuda_runtime_api.h>

#include <chrono>
#include <cstddef>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <string>
#include <thread>

#include "../device.h"
#include "arch/cuda_status.h"
#include "arch/runtime.h"

namespace foveal::testing {

std::string reason_to_skip() {
  if (arch::device_count() == 0) return "this machine has no CUDA GPU";
  const arch::DeviceInfo& device = arch::device_info(0);
  return device.capability == 90 ? "" : device.name + " is not a Hopper GPU";
}

std::shared_ptr<void> copy_to_device(const void* data, std::size_t bytes) {
  void* address = nullptr;
  arch::throw_if_failed(cudaMalloc(&address, bytes), "allocate");
  std::shared_ptr<void> memory(address, cudaFree);
  arch::throw_if_failed(cudaMemcpy(address, data, bytes, cudaMemcpyHostToDevice),
                        "copy to the device");
  return memory;
}

void synchronize() {
  using Clock = std::chrono::steady_clock;
  const auto deadline = Clock::now() + std::chrono::seconds(5);
  cudaError_t status = cudaSuccess;
  while ((status = cudaStreamQuery(nullptr)) == cudaErrorNotReady) {
    if (Clock::now() > deadline) {
      std::puts("The kernel is still running after 5 s.");
      std::fflush(stdout);
      std::_Exit(EXIT_FAILURE);  // destructors would wait for it
    }
    std::this_thread::yield();
  }
  arch::throw_if_failed(status, "run a kernel");
}

}  // namespace foveal::testing
