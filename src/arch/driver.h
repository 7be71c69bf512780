#pragma once

#include <cuda_runtime_api.h>

#include <string>

#include "arch/cuda_status.h"
#include "foveal/error.h"

namespace foveal::arch {

// Looked up on first use, so that the library loads on a machine with no driver.
template <class Function>
Function driver_function(const char* name) {
  void* function = nullptr;
  cudaDriverEntryPointQueryResult found{};
  throw_if_failed(
      cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault, &found),
      "reach the driver");
  if (found != cudaDriverEntryPointSuccess) {
    throw Error(ErrorKind::runtime, std::string("the CUDA driver has no ") + name + "; update it");
  }
  return reinterpret_cast<Function>(function);
}

}  // namespace foveal::arch
