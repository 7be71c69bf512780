#pragma once

#include <cstdint>

#include "foveal/context.h"

namespace foveal::gpu {

// Queues a kernel that zeroes a counter in scratch memory. Launch the counter's user next, with
// `overlap_previous`: the two then cost little more than one, which a memset does not allow.
std::uint32_t* zeroed_counter(const Context& context);

}  // namespace foveal::gpu
