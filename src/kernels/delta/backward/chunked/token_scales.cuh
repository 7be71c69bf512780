// One warp turns what the reverse scan left of each token into the factors that the block needs.
// Lane l has tokens 2 l and 2 l + 1.
#pragma once

#include "arch/sm80/async_copy.cuh"
#include "arch/sm80/math.cuh"
#include "arch/sm80/thread.cuh"
#include "core/delta_problem.h"
#include "kernels/delta/backward/chunked/place.cuh"
#include "kernels/delta/backward/chunked/storage.cuh"
#include "kernels/delta/chunked/records.h"
#include "tile/warp.cuh"

namespace foveal::gpu::delta::backward::chunked {

// The next commit takes these too.
FOVEAL_DEVICE void request_token_factors(PairStorage& shared, int step, int lane) {
  const Span span = shared.itinerary.span(step, kTokenFactors);
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int token = 2 * lane + i;
    arch::copy_async(&shared.token_factors[token], span.data + token * sizeof(TokenFactors),
                     token < span.chunks);
  }
}

FOVEAL_DEVICE void publish_decays(HeadStorage& shared, const TokenFactors (&factors)[2], int lane) {
  constexpr int kChunkLanes = kChunkTokens / 2;
  float before = 0;
  float total = 0;
#pragma unroll
  for (int end = kChunkLanes; end <= tile::kWarpThreads; end += kChunkLanes) {
    total += arch::shuffle(factors[1].exponent, end - 1);
    if (lane >= end) before = total;
  }
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int token = 2 * lane + i;
    const float exponent = before + factors[i].exponent;
    shared.exponents.at(token) = exponent;
    shared.end_scales.at(token) = arch::exp2(total - exponent);
#pragma unroll
    for (int reader = 0; reader < 2; ++reader)
      shared.start_scales[reader].at(token) =
          shared.scales[reader].at(token) * arch::exp2(exponent);
  }
}

template <class Shared>
FOVEAL_DEVICE void publish_token_scales(Shared& shared, const DeltaProblem& problem, int lane) {
  const TokenFactors factors[2]{shared.token_factors[2 * lane], shared.token_factors[2 * lane + 1]};
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int token = 2 * lane + i;
    const float query_norm = factors[i].query_norm;
    const float key_norm = factors[i].key_norm;
    shared.scales[kByQuery].at(token) = query_norm * problem.scale;
    shared.scales[kByKey].at(token) = -key_norm;
    shared.squared_norms[kByQuery].at(token) = query_norm * query_norm;
    shared.squared_norms[kByKey].at(token) = key_norm * key_norm;
  }
  if constexpr (!Shared::kPerChannel) publish_decays(shared, factors, lane);
}

}  // namespace foveal::gpu::delta::backward::chunked
