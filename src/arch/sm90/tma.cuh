// Copies by TMA. One thread issues each. The whole box counts at the barrier, zeros
// included. A box is aligned to 128 bytes, and its address decides the swizzle's phase.
#pragma once

#include "arch/sm80/thread.cuh"
#include "arch/sm90/barrier.cuh"
#include "arch/sm90/tensor_map.h"

namespace foveal::arch {

// A box's first element, axis 0 first. It may lie outside the tensor, on either side.
struct BoxOrigin {
  int at[kTensorMapRank];
};

FOVEAL_DEVICE void prefetch_tensor_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

FOVEAL_DEVICE void prefetch_box_to_l2(const TensorMap& map, const BoxOrigin& origin) {
  asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {%1, %2, %3, %4, %5}];" ::"l"(&map),
               "r"(origin.at[0]), "r"(origin.at[1]), "r"(origin.at[2]), "r"(origin.at[3]),
               "r"(origin.at[4])
               : "memory");
}

FOVEAL_DEVICE void load_box(void* destination, const TensorMap& map, const BoxOrigin& origin,
                            Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %4, %5, %6, %7}], [%2];" ::"r"(shared_address(destination)),
      "l"(&map), "r"(shared_address(&barrier)), "r"(origin.at[0]), "r"(origin.at[1]),
      "r"(origin.at[2]), "r"(origin.at[3]), "r"(origin.at[4])
      : "memory");
}

// Copies adjacent bytes, with no tensor map. Both addresses and `bytes` are multiples of 16.
FOVEAL_DEVICE void load_bytes(void* destination, const void* source, int bytes, Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(shared_address(destination)),
      "l"(source), "r"(bytes), "r"(shared_address(&barrier))
      : "memory");
}

// Elements outside the tensor are not written. No coordinate may be negative.
FOVEAL_DEVICE void store_box(const TensorMap& map, const BoxOrigin& origin, const void* source) {
  asm volatile(
      "cp.async.bulk.tensor.5d.global.shared::cta.bulk_group [%0, {%2, %3, %4, %5, %6}], [%1];" ::
          "l"(&map),
      "r"(shared_address(source)), "r"(origin.at[0]), "r"(origin.at[1]), "r"(origin.at[2]),
      "r"(origin.at[3]), "r"(origin.at[4])
      : "memory");
}

FOVEAL_DEVICE void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Returns once this thread's committed stores have read their sources. A block must not exit
// before.
FOVEAL_DEVICE void wait_for_store_sources() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

}  // namespace foveal::arch
