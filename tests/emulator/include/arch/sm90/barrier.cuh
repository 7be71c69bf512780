// Mirrors src/arch/sm90/barrier.cuh.
#pragma once

#include <cstdint>

#include "arch/sm80/thread.cuh"

namespace foveal::arch {

struct alignas(8) Barrier {
  std::uint64_t state;
};

void init_barrier(Barrier& barrier, int arrivals);
inline void publish_barriers() {}
void arrive(Barrier& barrier);
void arrive_expecting(Barrier& barrier, int bytes);
void wait(Barrier& barrier, int parity);
bool has_completed(Barrier& barrier, int parity);

}  // namespace foveal::arch
