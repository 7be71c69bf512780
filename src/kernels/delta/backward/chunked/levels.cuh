// The constant matrices of channel_terms.cuh, which each lane keeps in shared memory.
#pragma once

#include <cstdint>

#include "arch/sm80/math.cuh"
#include "arch/sm80/thread.cuh"
#include "core/half.h"
#include "kernels/delta/backward/chunked/storage.cuh"
#include "kernels/delta/chunked/gates.cuh"
#include "kernels/delta/chunked/token_square.cuh"

namespace foveal::gpu::delta::backward::chunked {

// Constants for 8 by 8 tokens, as right operands. Gate t is in the exponent of token i if
// `counts(i, t)`.
struct LevelWeights {
  std::uint32_t to_exponents;
  std::uint32_t to_gates;

  template <class Counts>
  FOVEAL_DEVICE static LevelWeights of(const Counts& counts) {
    const std::uint32_t transposed = token_mask([&](int t, int i) { return counts(i, t); });
    return {gate_weights(counts), transposed & arch::pack<BFloat16>(1, 1)};
  }
};

// Warps 0 to 2 fill in levels 1, 2 and 4: their weights, and their pairs as the later token and as
// the earlier one sees them. Warp 3 has the weights of a later group, and of an earlier one.
FOVEAL_DEVICE void set_up_levels(ChannelStorage& shared, int warp, int lane) {
  if (warp < 3) {
    const int block = 1 << warp;
    const auto [to_exponents, to_gates] = LevelWeights::of(
        [&](int i, int t) { return (i ^ t) < block && ((i & block) != 0 ? t <= i : t > i); });
    shared.levels[warp][lane] = {
        {to_exponents, to_gates,
         token_mask([&](int i, int j) { return (i ^ j) / block == 1 && i > j; }),
         token_mask([&](int j, int i) { return (i ^ j) / block == 1 && i > j; })}};
  } else if (warp == 3) {
    const auto later = LevelWeights::of([](int i, int t) { return t <= i; });
    const auto earlier = LevelWeights::of([](int i, int t) { return t > i; });
    shared.levels[warp][lane] = {
        {later.to_exponents, later.to_gates, earlier.to_exponents, earlier.to_gates}};
  }
}

}  // namespace foveal::gpu::delta::backward::chunked
