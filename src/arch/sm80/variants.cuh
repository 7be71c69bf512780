// Variants of common instructions that few kernels need.
#pragma once

#include <cstdint>

#include "arch/sm80/memory.cuh"
#include "arch/sm80/thread.cuh"

namespace foveal::arch {

// As `store_global`, but the caches give its lines up first.
FOVEAL_DEVICE void store_streaming(void* address, const Bytes16& value) {
  asm volatile("st.global.cs.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(address), "r"(value.words[0]),
               "r"(value.words[1]), "r"(value.words[2]), "r"(value.words[3])
               : "memory");
}

// Returns the value before the addition.
FOVEAL_DEVICE std::uint64_t atomic_add(std::uint64_t* address, std::uint64_t value) {
  return atomicAdd(reinterpret_cast<unsigned long long*>(address), value);
}

}  // namespace foveal::arch
