// Which kernels a GPU gets, from its compute capability, the build and FOVEAL_KERNELS.
#pragma once

#include "foveal/tensor.h"
#include "kernels/common/target.h"

namespace foveal::gpu {

bool has_hopper_kernels();

bool general_kernels_forced();

// Throws if the device gets none. `argument` names a tensor that is on it.
Target target_of(Device device, const char* argument);

}  // namespace foveal::gpu
