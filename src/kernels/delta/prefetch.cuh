#pragma once

#include <cstdint>

#include "arch/sm80/memory.cuh"
#include "arch/sm80/thread.cuh"
#include "core/views.h"

namespace foveal::gpu::delta {

// So that an index arrives while the offsets do, and not after them.
FOVEAL_DEVICE void prefetch(const IndexVector& indices, std::int64_t index) {
  if (indices.narrow != nullptr) arch::prefetch_global(indices.narrow + index * indices.stride);
  if (indices.wide != nullptr) arch::prefetch_global(indices.wide + index * indices.stride);
}

}  // namespace foveal::gpu::delta
