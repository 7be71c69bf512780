#pragma once

#include <string>
#include <vector>

#include "foveal/export.h"

namespace foveal {

// This build and this machine, for bug reports.
struct Info {
  std::string version;
  bool cuda = false;                // whether the build has the CUDA back end
  std::string cpu_instruction_set;  // "baseline", "avx2" or "avx512"; FOVEAL_CPU_ISA can lower it
  int cpu_threads = 1;
  std::vector<std::string> kernels;  // the GPU's routes, and the options of each
  std::vector<std::string> devices;  // a line for each GPU
};

FOVEAL_API Info info();

// The most threads that one call on the CPU uses, the caller's included. It starts as
// FOVEAL_NUM_THREADS, or else the number of cores that the process may run on.
// Results do not depend on it.
FOVEAL_API void set_cpu_threads(int count);

}  // namespace foveal
