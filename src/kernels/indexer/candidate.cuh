// The order of blocks, in integers.
#pragma once

#include <cstdint>

#include "arch/sm80/math.cuh"
#include "arch/sm80/thread.cuh"
#include "core/block_scores.h"
#include "kernels/indexer/params.h"

namespace foveal::gpu::indexer {

// Ranks order as their scores do, and are never 0.
FOVEAL_DEVICE std::uint32_t rank_of(float score) {
  constexpr std::uint32_t kSign = 0x80000000U;
  // The sum turns -0 into 0.
  const std::uint32_t bits = arch::float_bits(score != score ? kNanScore : score + 0.0F);
  return bits ^ (static_cast<std::uint32_t>(static_cast<std::int32_t>(bits) >> 31) | kSign);
}

// A tag is larger for the lower block, which wins a tie.
constexpr std::uint32_t tag_of(int block) { return ~static_cast<std::uint32_t>(block); }

constexpr Candidate candidate(std::uint32_t rank, std::uint32_t tag) {
  return Candidate{rank} << 32 | tag;
}

constexpr int block_of(Candidate candidate) { return static_cast<int>(~candidate); }

}  // namespace foveal::gpu::indexer
