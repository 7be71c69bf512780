// Copies for a ring whose producer gathers its tiles, and does not wait for them.
#pragma once

#include <cstdint>

#include "arch/sm80/barrier.cuh"
#include "arch/sm80/thread.cuh"
#include "arch/sm90/tensor_map.h"
#include "arch/sm90/tma.cuh"

namespace foveal::arch {

// Unless `present`, a zero lands and `source` is not read.
FOVEAL_DEVICE void copy_float_async(float* destination, const float* source, bool present) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(shared_address(destination)),
               "l"(source), "r"(present ? 4 : 0)
               : "memory");
}

// Makes the barrier's phase also wait for all this thread's copies so far. It is not an arrival.
// After the phase, wgmma may read what they wrote.
FOVEAL_DEVICE void report_copies(Barrier& barrier) {
  asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(shared_address(&barrier))
               : "memory");
}

// `stream_box` if `once`, and otherwise `load_box`, with no branch.
FOVEAL_DEVICE void load_box_once(void* destination, const TensorMap& map, const BoxOrigin& origin,
                                 Barrier& barrier, bool once) {
  std::uint64_t first;
  std::uint64_t normal;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(first));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(normal));
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%3, %4, %5, %6, %7}], [%2], %8;" ::"r"(shared_address(destination)),
      "l"(&map), "r"(shared_address(&barrier)), "r"(origin.at[0]), "r"(origin.at[1]),
      "r"(origin.at[2]), "r"(origin.at[3]), "r"(origin.at[4]), "l"(once ? first : normal)
      : "memory");
}

}  // namespace foveal::arch
