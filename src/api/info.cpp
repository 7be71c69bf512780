#include "foveal/info.h"

#include "cpu/cpu.h"
#include "cpu/thread_pool.h"
#include "kernels/gpu.h"

namespace foveal {

Info info() {
  return {.version = FOVEAL_VERSION,
          .cuda = gpu::serves({.kind = DeviceKind::cuda}),
          .cpu_instruction_set = cpu::instruction_set(),
          .cpu_threads = cpu::thread_limit(),
          .kernels = gpu::kernel_names(),
          .devices = gpu::describe_devices()};
}

void set_cpu_threads(int count) { cpu::set_thread_limit(count); }

}  // namespace foveal
