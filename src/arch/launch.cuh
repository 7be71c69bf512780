#pragma once

#include <array>
#include <atomic>
#include <cstdint>

#include "arch/runtime.h"
#include "core/kernel_name.h"

namespace foveal::arch {

// A kernel's attributes end with their context. For each device, this has twice the id of the last
// context in which they were set, plus 1 if the code there has `wait_for_previous_kernel`.
struct KernelRecord {
  const trace::KernelName* name;
  std::array<std::atomic<std::uint64_t>, 16> devices{};  // later devices share these
};

void launch_untyped(const void* kernel, const LaunchShape& shape, void* stream, const void* params,
                    KernelRecord& record);

// Queues `Kernel(params)` on a stream of the current device.
template <auto Kernel, class Params>
void launch(const LaunchShape& shape, void* stream, const Params& params) {
  void (*const kernel)(Params) = Kernel;
  static KernelRecord record{&trace::kNameOf<Kernel>};
  launch_untyped(reinterpret_cast<const void*>(kernel), shape, stream, &params, record);
}

}  // namespace foveal::arch
