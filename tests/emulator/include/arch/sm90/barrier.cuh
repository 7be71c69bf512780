// Mirrors src/arch/sm90/barrier.cuh.
#pragma once

#include <cstdint>

#include "arch/sm80/thread.cuh"

namespace foveal::arch {

struct alignas(8) Barrier {
  std::uint64_t state;
};

void init_barrier(Barrier& barrier, int arrivals);
void publish_barriers();
void arrive(Barrier& barrier);
void arrive_expecting(Barrier& barrier, int bytes);
void arrive_in_block(Barrier& barrier, int rank);
void send_to_block(std::uint32_t& word, std::uint32_t value, Barrier& barrier, int rank);
void wait(Barrier& barrier, int parity);

}  // namespace foveal::arch
