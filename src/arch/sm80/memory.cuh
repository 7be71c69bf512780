// Wide and warp-wide accesses. Every address is aligned to 16 bytes.
#pragma once

#include <cstdint>

#include "arch/sm80/thread.cuh"

namespace foveal::arch {

struct alignas(16) Bytes16 {
  std::uint32_t words[4];
};

FOVEAL_DEVICE Bytes16 load_shared(const void* address) {
  Bytes16 value;
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(value.words[0]), "=r"(value.words[1]), "=r"(value.words[2]),
                 "=r"(value.words[3])
               : "r"(shared_address(address))
               : "memory");
  return value;
}

FOVEAL_DEVICE void store_shared(void* address, const Bytes16& value) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(address)),
               "r"(value.words[0]), "r"(value.words[1]), "r"(value.words[2]), "r"(value.words[3])
               : "memory");
}

// For global memory that is read once: the caches give its lines up first.
FOVEAL_DEVICE Bytes16 load_streaming(const void* address) {
  const uint4 value = __ldcs(static_cast<const uint4*>(address));
  return {{value.x, value.y, value.z, value.w}};
}

// Starts to bring a global address, of any alignment, into the L2 cache.
FOVEAL_DEVICE void prefetch_global(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

FOVEAL_DEVICE void store_global(void* address, const Bytes16& value) {
  asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(address), "r"(value.words[0]),
               "r"(value.words[1]), "r"(value.words[2]), "r"(value.words[3])
               : "memory");
}

// Loads four 8 x 8 matrices of 16-bit elements. Lane 8 * m + r names row r of matrix m. Lane l
// receives, in fragment[m], elements 2 * (l % 4) and the next of row l / 4.
FOVEAL_DEVICE void load_matrices(std::uint32_t (&fragment)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(fragment[0]), "=r"(fragment[1]), "=r"(fragment[2]), "=r"(fragment[3])
               : "r"(shared_address(row))
               : "memory");
}

// As `load_matrices`, but each matrix arrives transposed.
FOVEAL_DEVICE void load_transposed_matrices(std::uint32_t (&fragment)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(fragment[0]), "=r"(fragment[1]), "=r"(fragment[2]), "=r"(fragment[3])
               : "r"(shared_address(row))
               : "memory");
}

}  // namespace foveal::arch
