// Mirrors src/arch/sm80/variants.cuh.
#pragma once

#include <cstdint>
#include <utility>

#include "arch/sm80/memory.cuh"

namespace foveal::arch {

inline void store_streaming(void* address, const Bytes16& value) { store_global(address, value); }

inline std::uint64_t atomic_add(std::uint64_t* address, std::uint64_t value) {
  return std::exchange(*address, *address + value);
}

}  // namespace foveal::arch
