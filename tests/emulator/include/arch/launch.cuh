// Mirrors src/arch/launch.cuh. A launch has finished when it returns.
#pragma once

#include "arch/runtime.h"
#include "core/kernel_name.h"

namespace foveal::emulator {

// Calls `body(params)` in every thread of the grid. Throws `Error` if a thread breaks a rule.
void run_grid(const trace::KernelName& name, const arch::LaunchShape& shape, int cluster_blocks,
              void (*body)(const void*), const void* params);

}  // namespace foveal::emulator

namespace foveal::arch {

template <auto Kernel, class Params>
void launch(const LaunchShape& shape, void* /*stream*/, const Params& params) {
  static_assert(sizeof(Params) <= 32764, "a kernel's parameters have at most 32764 bytes");
  const auto body = [](const void* untyped) {
    void (*const kernel)(Params) = Kernel;
    kernel(*static_cast<const Params*>(untyped));
  };
  emulator::run_grid(trace::kNameOf<Kernel>, shape, 1, body, static_cast<const void*>(&params));
}

}  // namespace foveal::arch
