// The delta rule, 16 tokens at a time. With G the running sum of the chunk's log decays, n the
// keys' norm factors, and m the queries' with the scale:
//
//   A_ij = beta_i n_i^2 sum_d k_id k_jd e^(G_id - G_jd)   for j < i
//   P_ij = m_i sum_d q_id k_jd e^(G_id - G_jd)            for j <= i
//   T    = (I + A)^-1 diag(n beta)
//   Qs   = diag(m) Q e^G      Ks = diag(n) K e^G      Ke = K e^(G_end - G)
//
// One warp prepares these for a chunk. None needs the state, and both directions of scanner.cuh
// use the same ones.
#pragma once

#include <cstdint>

#include "arch/sm80/thread.cuh"
#include "core/delta_problem.h"
#include "core/half.h"
#include "core/views.h"
#include "foveal/delta_rule.h"
#include "foveal/tensor.h"
#include "kernels/delta/activations.cuh"
#include "kernels/delta/chunked/channel_decay.cuh"
#include "kernels/delta/chunked/chunk_system.cuh"
#include "kernels/delta/chunked/gates.cuh"
#include "kernels/delta/chunked/head_decay.cuh"
#include "kernels/delta/chunked/inputs.cuh"
#include "kernels/delta/chunked/item.cuh"
#include "kernels/delta/chunked/params.h"
#include "tile/fragments.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::delta::chunked {

template <bool Reverse>
FOVEAL_DEVICE RunFacts facts_of(const Params& params, const Item<Reverse>& item) {
  const DeltaProblem& problem = params.problem;
  const std::int64_t first_head = std::int64_t{item.first_record} * problem.value_heads + item.head;
  const bool stores = Reverse && !item.maps && item.first_row == 0;
  return {
      .tokens = item.tokens,
      .batch = problem.batch_of(item.sequence),
      .head = item.head,
      .key_head = problem.key_head(item.head),
      .first_row = item.first_row,
      .values = item.values,
      .rate = gate_rate(problem.gate, item.head),
      .head_bias = gate_bias(problem.gate, item.head, 0),
      .token_factors = stores ? params.token_factors + first_head * kDeltaChunkTokens : nullptr};
}

// Every thread calls it, before the block synchronises.
template <class Shared, bool Reverse>
FOVEAL_DEVICE void set_up_preparation(const Params& params, Shared& shared,
                                      const Item<Reverse>& item) {
  const DeltaProblem& problem = params.problem;
  const int thread = arch::thread_index();
  if (Shared::kPerChannel && thread < Shared::kKeyDim) {
    const DeltaGate& gate = problem.gate;
    const float bias = thread < problem.key_dim ? gate_bias(gate, item.head, thread) : 0;
    shared.gate_bias[thread / 32][thread % 8].elements[thread / 8 % 4] =
        bias * gate_input_scale(gate, gate_rate(gate, item.head));
  }
  if (thread == kStateWarps * tile::kWarpThreads) locate_inputs(shared.inputs, problem, item);
  if (thread == (kStateWarps + 1) * tile::kWarpThreads) shared.run = facts_of(params, item);
}

template <class Shared, Use For>
class Preparation {
 public:
  FOVEAL_DEVICE Preparation(const Params& params, Shared& shared)
      : params_(params), problem_(params.problem), shared_(shared) {}

  [[nodiscard]] FOVEAL_DEVICE Run<For == Use::reverse> run() const { return {shared_.run.tokens}; }

  // Nothing waits for these until `prepare` has its products.
  [[nodiscard]] FOVEAL_DEVICE TokenNumbers load_numbers(int step) const {
    TokenNumbers numbers;
    numbers.load(problem_, shared_, run().tokens_at(step), tile::lane_index());
    return numbers;
  }

  FOVEAL_DEVICE void prefetch(int step) const {
    if (step < run().chunks())
      prefetch_chunk(shared_.inputs, run().tokens_at(step), tile::lane_index());
  }

  // The raw tiles have landed. Tokens past the end are zeros there, and get no decay and no beta.
  FOVEAL_DEVICE void prepare(int slot, int step, const TokenNumbers& numbers) {
    const RunFacts& facts = shared_.run;
    const auto is_real = [&] { return tile::lane_index() < run().tokens_at(step).count; };
    auto& factors = shared_.factors[slot];
    ChunkProducts products;
    if constexpr (Shared::kPerChannel) {
      products = ChannelDecay<Shared, For>(shared_, slot, run().tokens_at(step).count)
                     .prepare(problem_, facts.rate);
    } else {
      auto& tiles = shared_.tiles[slot];
      products = problem_.q.dtype == DType::float16 ? plain_products<Half, For>(tiles)
                                                    : plain_products<BFloat16, For>(tiles);
      const float x = numbers.gate.value(problem_.g.dtype) + facts.head_bias;
      apply_head_decay(products, factors, is_real() ? log_decay(problem_.gate, x, facts.rate) : 0);
    }
    float beta = activated_beta(problem_, numbers.beta.value(problem_.beta.dtype));
    if (params_.saved.states.present()) beta = trained_beta(beta);
    if (!is_real()) beta = 0;
    publish<For>(
        factors, problem_, products,
        {arch::shuffle(beta, tile::fragment_row(0)), arch::shuffle(beta, tile::fragment_row(1))},
        token_factors_at(step));
  }

 private:
  [[nodiscard]] FOVEAL_DEVICE TokenFactors* token_factors_at(int step) const {
    if (For != Use::reverse || shared_.run.token_factors == nullptr) return nullptr;
    const int chunk = run().chunk_at(step);
    const std::int64_t records = chunk / kRecordChunks;
    return shared_.run.token_factors + records * problem_.value_heads * kDeltaChunkTokens +
           chunk % kRecordChunks * kChunkTokens;
  }

  const Params& params_;
  const DeltaProblem& problem_;
  Shared& shared_;
};

}  // namespace foveal::gpu::delta::chunked
