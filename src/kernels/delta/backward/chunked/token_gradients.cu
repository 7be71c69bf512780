// The gradients that each token has once: beta's, and with a decay per head the gate's. A warp
// takes a record and value head, and lane l its tokens 2 l and 2 l + 1.
#include <cstdint>

#include "arch/launch.cuh"
#include "arch/sm80/math.cuh"
#include "arch/sm80/overlap.cuh"
#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "core/delta_problem.h"
#include "core/delta_scans.h"
#include "core/views.h"
#include "kernels/delta/activations.cuh"
#include "kernels/delta/backward/chunked/params.h"
#include "kernels/delta/backward/chunked/place.cuh"
#include "kernels/delta/chunked/gates.cuh"
#include "tile/elements.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::delta::backward::chunked {
namespace {

constexpr int kBlockHeads = 16;
constexpr int kBlockThreads = kBlockHeads * tile::kWarpThreads;

// In global memory a token's heads are neighbours, so they pass through here. Each input's gradient
// takes its place.
struct TokenStorage {
  float betas[kBlockHeads][kTokens + 2];
  float gates[kBlockHeads][kTokens + 2];
};

class TokenGradients {
 public:
  FOVEAL_DEVICE explicit TokenGradients(const GradientParams& params)
      : params_(params), problem_(params.problem.forward) {}

  FOVEAL_DEVICE void run() {
    const bool has_gates = !problem_.gate.per_channel;
    for_each_of_block([&](int own, int token) {
      shared_.betas[own][token] = load(problem_.beta, own, token);
      if (has_gates) shared_.gates[own][token] = load(problem_.g, own, token);
    });
    arch::sync_block();
    arch::wait_for_previous_kernel();
    if (head_ < problem_.value_heads) take_head();
    arch::sync_block();
    for_each_of_block([&](int own, int token) {
      store(params_.problem.d_beta, own, token, shared_.betas[own][token]);
      if (has_gates) store(params_.problem.d_g, own, token, shared_.gates[own][token]);
    });
  }

 private:
  template <class Visit>
  FOVEAL_DEVICE void for_each_of_block(const Visit& visit) const {
    const int own = arch::thread_index() % kBlockHeads;
#pragma unroll
    for (int first = 0; first < kTokens; first += tile::kWarpThreads) {
      const int token = first + arch::thread_index() / kBlockHeads;
      if (token < place_.tokens.count && first_head_ + own < problem_.value_heads)
        visit(own, token);
    }
  }

  template <class Visit>
  FOVEAL_DEVICE void for_each_token(const Visit& visit) const {
#pragma unroll
    for (int i = 0; i < 2; ++i)
      if (2 * lane_ + i < place_.tokens.count) visit(i, 2 * lane_ + i);
  }

  [[nodiscard]] FOVEAL_DEVICE std::int64_t offset(const Rows& rows, int own, int token) const {
    return rows.strides.offset(place_.batch, place_.tokens.first + token, first_head_ + own);
  }

  [[nodiscard]] FOVEAL_DEVICE float load(const Rows& rows, int own, int token) const {
    return tile::load_element(rows.data, rows.dtype, offset(rows, own, token));
  }

  FOVEAL_DEVICE void store(const Rows& rows, int own, int token, float value) const {
    tile::store_as<1>(rows.data, rows.dtype, offset(rows, own, token), {value});
  }

  FOVEAL_DEVICE void take_head() {
    if (place_.tokens.count == 0) return store_terms({}, gate_width(problem_));
    const TokenSums& sums = params_.token_sums[params_.state_of(record_, head_)];
    const float own_total =
        lane_ < params_.parts * kWarps ? sums.totals[lane_ / kWarps][lane_ % kWarps] : 0;
    differentiate_betas(sums, shared_.betas[warp_]);
    const float total = tile::sum_over_lanes<tile::kWarpThreads>(own_total);
    if (problem_.gate.per_channel) return store_terms({0, total}, 0);
    store_terms(differentiate_gates(sums, shared_.gates[warp_], total), 1);
  }

  // Z and U each carry a factor of beta, and U and dB one of the key's norm.
  FOVEAL_DEVICE void differentiate_betas(const TokenSums& sums, float* betas) const {
    const TokenFactors* const factors =
        params_.token_factors + params_.state_of(record_, head_) * kTokens;
    for_each_token([&](int /*i*/, int token) {
      const float inverse = arch::reciprocal(trained_beta(activated_beta(problem_, betas[token])));
      const float norm = factors[token].key_norm;
      const float slope =
          -beta_slope(problem_, betas[token]) * inverse * inverse * arch::reciprocal(norm * norm);
      betas[token] = sums.diagonal[token] * slope;
    });
  }

  // `passing` is the sum of the paths from S to E. Returns the record's sums.
  FOVEAL_DEVICE GateGradient differentiate_gates(const TokenSums& sums, float* gates,
                                                 float passing) const {
    constexpr int kLast = tile::kWarpThreads - 1;
    const float* const net = sums.net_paths + 2 * lane_;
    const float* const final = sums.final_paths + 2 * lane_;
    const auto sum_before = [&](float term) {
      const float sum = arch::shuffle(tile::running_sum(term), (lane_ - 1) & kLast);
      return lane_ > 0 ? sum : 0;
    };
    const float after =
        arch::shuffle(sum_before(arch::shuffle(net[0] + net[1], kLast - lane_)), kLast - lane_);
    const float outside = passing + sum_before(final[0] + final[1]);
    const float d_gates[2]{outside + (after + net[1] + net[0]),
                           outside + final[0] + (after + net[1])};

    const DeltaGate& gate = problem_.gate;
    const float rate = gate_rate(gate, head_);
    GateGradient total{};
    for_each_token([&](int i, int token) {
      const float x = gates[token] + gate_bias(gate, head_, 0);
      // Under the floor, d_g is 0 but for the rounding of sums that cancel.
      const GateGradient own = log_decay(gate, x, rate) < kHeadGateFloor
                                   ? GateGradient{}
                                   : gate_gradient(gate, x, rate, d_gates[i]);
      gates[token] = own.d_x;
      total = {total.d_x + own.d_x, total.d_a_log + own.d_a_log};
    });
    return {tile::sum_over_lanes<tile::kWarpThreads>(total.d_x),
            tile::sum_over_lanes<tile::kWarpThreads>(total.d_a_log)};
  }

  // The first half's row takes them, and the other's zeros. Only `bias_terms` of those are set.
  FOVEAL_DEVICE void store_terms(GateGradient sums, int bias_terms) const {
    if (params_.parameter_terms == nullptr) return;
#pragma unroll 1
    for (int half = 0; half < kHalves; ++half, sums = {}) {
      float* const terms = params_.terms_of(record_, half);
      if (lane_ == 0) terms[params_.bias_terms() + head_] = sums.d_a_log;
      for (int i = lane_; i < bias_terms; i += tile::kWarpThreads)
        terms[head_ * bias_terms + i] = sums.d_x;
    }
  }

  const GradientParams& params_;
  const DeltaProblem& problem_;
  TokenStorage& shared_ = arch::shared_storage<TokenStorage>();
  int lane_ = tile::lane_index();
  int warp_ = tile::warp_index();
  int record_ = arch::block_index() % params_.records;
  int first_head_ = arch::block_index() / params_.records * kBlockHeads;
  int head_ = first_head_ + warp_;
  RecordTokens place_ = tokens_of_record(params_, record_);
};

FOVEAL_KERNEL(kBlockThreads, 2)
void token_gradients_kernel(const FOVEAL_GRID_CONSTANT GradientParams params) {
  arch::allow_next_kernel();
  TokenGradients(params).run();
}

}  // namespace

void launch_token_gradients(const GradientParams& params, void* stream) {
  arch::launch<token_gradients_kernel>(
      {.blocks = params.records * ceil_div(params.problem.forward.value_heads, kBlockHeads),
       .threads = kBlockThreads,
       .shared_bytes = sizeof(TokenStorage),
       .overlap_previous = true},
      stream, params);
}

}  // namespace foveal::gpu::delta::backward::chunked
