// Mirrors src/arch/sm90/cluster.cuh.
#pragma once

#include "arch/launch.cuh"
#include "arch/runtime.h"
#include "arch/sm80/barrier.cuh"
#include "arch/sm80/memory.cuh"
#include "arch/sm80/thread.cuh"
#include "arch/sm90/launch_clusters.h"

namespace foveal::arch {

template <auto Kernel, class Params>
void launch_clusters(const LaunchShape& shape, int cluster_blocks, void* /*stream*/,
                     const Params& params) {
  const auto body = [](const void* untyped) { Kernel(*static_cast<const Params*>(untyped)); };
  emulator::run_grid(trace::kNameOf<Kernel>, shape, cluster_blocks, body, &params);
}

void arrive_at_cluster();
void wait_for_cluster();
void send_to_block(int rank, void* destination, const Bytes16& value, Barrier& barrier);

}  // namespace foveal::arch
