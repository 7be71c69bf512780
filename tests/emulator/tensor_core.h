// What a product reads and computes. `wgmma.cpp` decides when.
#pragma once

#include <cstdint>
#include <vector>

#include "arch/sm90/wgmma.cuh"
#include "machine.h"
#include "shared_memory.h"

namespace foveal::emulator {

inline constexpr int kProductRows = 64;

struct Position {
  int row;
  int column;
};

// The element of a 64-row matrix that a thread of a warpgroup holds as its number `index`.
constexpr Position fragment_position(int thread, int index) {
  const int lane = thread % kWarpLanes;
  return {.row = thread / kWarpLanes * 16 + lane / 4 + (index & 2) * 4,
          .column = index / 4 * 8 + lane % 4 * 2 + index % 2};
}

// The shared offsets of the 16-byte chunks of an operand that has `extent` rows (A) or columns (B).
// If it is K-major they are ordered as [extent][16 / 8], and otherwise as [16][extent / 8].
// An FP8 operand has the chunks of a 16-bit one, with twice the elements in each.
std::vector<int> operand_chunks(std::uint64_t descriptor, arch::Major major, int extent);

// Adds the product to its accumulator's sums, or replaces them.
void multiply(const Product& product, const SharedMemory& shared);

}  // namespace foveal::emulator
