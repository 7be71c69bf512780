// Each operation's routes, in the order in which they are tried.
#pragma once

#include "kernels/common/route.h"

namespace foveal::gpu {

const Routes& portable_routes();

// A build without sm_90a has the portable ones here too.
const Routes& hopper_routes();

}  // namespace foveal::gpu
