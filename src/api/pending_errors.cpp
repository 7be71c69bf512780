#include "foveal/pending_errors.h"

#include <optional>

#include "foveal/tensor.h"
#include "kernels/gpu.h"

namespace foveal {

void raise_pending_errors(std::optional<Device> device) {
  if (device && device->kind == DeviceKind::cpu && !gpu::serves(*device)) return;
  gpu::raise_pending_errors(device);
}

}  // namespace foveal
