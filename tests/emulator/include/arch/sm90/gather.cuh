// Mirrors src/arch/sm90/gather.cuh.
#pragma once

#include "arch/sm80/barrier.cuh"
#include "arch/sm90/tensor_map.h"
#include "arch/sm90/tma.cuh"

namespace foveal::arch {

void copy_float_async(float* destination, const float* source, bool present);
void report_copies(Barrier& barrier);

inline void load_box_once(void* destination, const TensorMap& map, const BoxOrigin& origin,
                          Barrier& barrier, bool /*once*/) {
  load_box(destination, map, origin, barrier);
}

}  // namespace foveal::arch
