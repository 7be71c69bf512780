#pragma once

#include "kernels/latent/params.h"

namespace foveal::gpu::latent::sm90 {

void launch_wide(const Params& params, void* stream);

}  // namespace foveal::gpu::latent::sm90
