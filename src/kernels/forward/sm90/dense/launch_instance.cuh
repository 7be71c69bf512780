#pragma once

#include "arch/launch.cuh"
#include "core/half.h"
#include "foveal/tensor.h"
#include "kernels/forward/sm90/dense/kernel.cuh"
#include "kernels/forward/sm90/dense/params.h"
#include "kernels/forward/sm90/dense/storage.cuh"

namespace foveal::gpu::dense {

template <class Shared>
void launch_kernel(const Params& params, void* stream) {
  static_assert(sizeof(Shared) <= 227 * 1024, "more shared memory than a Hopper block may have");
  arch::launch<attention_kernel<Shared>>(
      {.blocks = params.plan.blocks,
       .threads = Shared::kThreads,
       .shared_bytes = sizeof(Shared),
       .overlap_previous = params.tickets_drawn != nullptr || Shared::kFp8},
      stream, params);
}

template <int ConfigIdx>
void launch_instance(const Params& params, void* stream) {
  const DType dtype = params.problem.q.dtype;
  if constexpr (kConfigs[ConfigIdx].fp8) {
    dtype == DType::float8_e4m3 ? launch_kernel<Storage<E4M3, ConfigIdx>>(params, stream)
                                : launch_kernel<Storage<E5M2, ConfigIdx>>(params, stream);
  } else {
    dtype == DType::float16 ? launch_kernel<Storage<Half, ConfigIdx>>(params, stream)
                            : launch_kernel<Storage<BFloat16, ConfigIdx>>(params, stream);
  }
}

}  // namespace foveal::gpu::dense
