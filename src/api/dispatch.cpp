#include "api/dispatch.h"

#include "core/fail.h"
#include "kernels/gpu.h"

namespace foveal::api {

Backend backend_for(const Argument& argument) {
  const Device device = argument.tensor().device;
  if (gpu::serves(device)) return Backend::gpu;
  if (device.kind == DeviceKind::cpu) return Backend::cpu;
  fail(ErrorKind::not_implemented, argument.name(), " is on device ", DeviceName{device},
       ", but this build of foveal has no CUDA back end: pass CPU tensors, or rebuild with nvcc");
}

void require_half_precision_on_gpu(const Argument& argument) {
  if (argument.tensor().dtype != DType::float32) return;
  fail(ErrorKind::type, argument.name(),
       " has dtype float32, but on a GPU must be float16 or bfloat16");
}

}  // namespace foveal::api
