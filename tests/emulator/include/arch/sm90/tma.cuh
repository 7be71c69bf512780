// Mirrors src/arch/sm90/tma.cuh.
#pragma once

#include "arch/sm80/thread.cuh"
#include "arch/sm90/barrier.cuh"
#include "arch/sm90/tensor_map.h"

namespace foveal::arch {

struct BoxOrigin {
  int at[kTensorMapRank];
};

inline void prefetch_tensor_map(const TensorMap& /*map*/) {}
void prefetch_box_to_l2(const TensorMap& map, const BoxOrigin& origin);
void load_box(void* destination, const TensorMap& map, const BoxOrigin& origin, Barrier& barrier);
void load_bytes(void* destination, const void* source, int bytes, Barrier& barrier);
void store_box(const TensorMap& map, const BoxOrigin& origin, const void* source);
void commit_stores();
void wait_for_store_sources();

}  // namespace foveal::arch
