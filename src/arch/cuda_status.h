#pragma once

#include <cuda_runtime_api.h>

#include <string>

#include "foveal/error.h"

namespace foveal::arch {

inline void throw_if_failed(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // so that the next call does not report it again
  throw Error(ErrorKind::runtime,
              std::string("CUDA could not ") + action + ": " + cudaGetErrorString(status));
}

}  // namespace foveal::arch
