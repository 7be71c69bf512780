#pragma once

#include <atomic>
#include <cstdint>

#include "arch/runtime.h"

namespace foveal::arch {

// `prepared_devices` has a bit for each device on which the kernel's attributes are already set.
void launch_untyped(const void* kernel, const LaunchShape& shape, void* stream, const void* params,
                    std::atomic<std::uint64_t>& prepared_devices);

// Queues `Kernel(params)` on a stream of the current device.
template <auto Kernel, class Params>
void launch(const LaunchShape& shape, void* stream, const Params& params) {
  void (*const kernel)(Params) = Kernel;
  static std::atomic<std::uint64_t> prepared_devices{0};
  launch_untyped(reinterpret_cast<const void*>(kernel), shape, stream, &params, prepared_devices);
}

}  // namespace foveal::arch
