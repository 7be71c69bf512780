// Clusters: neighbouring blocks that run at the same time, and write to each other's shared memory.
#pragma once

#include <cstdint>

#include "arch/launch.cuh"
#include "arch/runtime.h"
#include "arch/sm80/barrier.cuh"
#include "arch/sm80/memory.cuh"
#include "arch/sm80/thread.cuh"
#include "arch/sm90/launch_clusters.h"

namespace foveal::arch {

// As `launch`. A block's rank in its cluster is its index modulo `cluster_blocks`.
template <auto Kernel, class Params>
void launch_clusters(const LaunchShape& shape, int cluster_blocks, void* stream,
                     const Params& params) {
  void (*const kernel)(Params) = Kernel;
  static KernelRecord record{&trace::kNameOf<Kernel>};
  launch_clusters_untyped(reinterpret_cast<const void*>(kernel), shape, cluster_blocks, stream,
                          &params, record);
}

// The halves of a barrier for all the cluster's warps. Between blocks it orders only barriers that
// were published: ordering all memory would cost a fence across the whole GPU.
FOVEAL_DEVICE void arrive_at_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
}

FOVEAL_DEVICE void wait_for_cluster() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// Writes to the same place in block `rank` asynchronously, and counts 16 bytes at that block's
// `barrier`. That block must not exit before they land.
FOVEAL_DEVICE void send_to_block(int rank, void* destination, const Bytes16& value,
                                 Barrier& barrier) {
  const auto in_block = [rank](const void* pointer) {
    std::uint32_t address;
    asm("mapa.shared::cluster.u32 %0, %1, %2;"
        : "=r"(address)
        : "r"(shared_address(pointer)), "r"(rank));
    return address;
  };
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32"
      " [%0], {%2, %3, %4, %5}, [%1];" ::"r"(in_block(destination)),
      "r"(in_block(&barrier)), "r"(value.words[0]), "r"(value.words[1]), "r"(value.words[2]),
      "r"(value.words[3])
      : "memory");
}

}  // namespace foveal::arch
