// Mirrors src/arch/sm90/memory.cuh.
#pragma once

#include <cstdint>

#include "arch/sm80/thread.cuh"

namespace foveal::arch {

void store_matrices(void* row, const std::uint32_t (&fragment)[4]);
void store_transposed_matrices(void* row, const std::uint32_t (&fragment)[4]);
void fence_async_proxy();

}  // namespace foveal::arch
