// Mirrors src/arch/sm80/memory.cuh.
#pragma once

#include <cstdint>

#include "arch/sm80/thread.cuh"

namespace foveal::arch {

struct alignas(16) Bytes16 {
  std::uint32_t words[4];
};

Bytes16 load_shared(const void* address);
void store_shared(void* address, const Bytes16& value);
Bytes16 load_streaming(const void* address);
inline void prefetch_global(const void* /*address*/) {}
void store_global(void* address, const Bytes16& value);
void load_matrices(std::uint32_t (&fragment)[4], const void* row);
void load_transposed_matrices(std::uint32_t (&fragment)[4], const void* row);

}  // namespace foveal::arch
