// The two scans, in one launch. A block holds some rows of one state, or of its gradient:
//
//   forwards:   S <- S diag(exp(g));      r = v - S k;   S <- S + (beta r) k^T
//   backwards:  E <- E + scale d_out q^T;   d_u = E k;   E <- (E - (beta d_u) k^T) diag(exp(g))
//
// It copies a piece of tokens to shared memory between two barriers, and then runs through them.
#include <algorithm>
#include <cstdint>

#include "arch/launch.cuh"
#include "arch/sm80/math.cuh"
#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "core/delta_backward_problem.h"
#include "core/delta_problem.h"
#include "core/delta_scans.h"
#include "core/views.h"
#include "foveal/delta_rule.h"
#include "kernels/common/block_count.h"
#include "kernels/delta/activations.cuh"
#include "kernels/delta/backward/recurrent/inputs.cuh"
#include "kernels/delta/backward/recurrent/params.h"
#include "tile/elements.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::delta::backward::recurrent {
namespace {

constexpr int kThreads = 128;
constexpr int kOwnRows = 4;
constexpr int kOwnKeys = 8;

// For heads of up to `Keys` key channels.
template <int Keys>
struct ScanShape {
  static constexpr int kKeys = Keys;
  static constexpr int kRowLanes = Keys / kOwnKeys;  // neighbouring threads that share their rows
  static constexpr int kRows = kThreads / kRowLanes * kOwnRows;
};

// Zeros lie past the ends of the head.
template <class Shape>
struct alignas(16) SharedToken {
  float query[Shape::kKeys];
  float key[Shape::kKeys];
  float decay[Shape::kKeys];
  float value[Shape::kRows];  // v, or scale d_out
  float beta[Shape::kRows];
};

template <class Shape>
struct ScanStorage {
  SharedToken<Shape> tokens[kPieceTokens];
};

template <class Shape, bool Backwards>
class Scan {
 public:
  FOVEAL_DEVICE Scan(const Params& params, int sequence, int head, int first_row)
      : params_(params),
        problem_(params.problem.forward),
        sequence_(sequence),
        batch_(problem_.batch_of(sequence)),
        head_(head),
        first_row_(first_row),
        lane_(arch::thread_index() % Shape::kRowLanes),
        own_rows_(arch::thread_index() / Shape::kRowLanes * kOwnRows) {}

  FOVEAL_DEVICE void run() {
    auto& shared = arch::shared_storage<ScanStorage<Shape>>();
    const TokenRange tokens = problem_.tokens_of(sequence_);
    const int pieces = ceil_div(tokens.count, kPieceTokens);
    load(Backwards ? params_.problem.d_final_state : problem_.initial_state);
#pragma unroll 1
    for (int piece = 0; piece < pieces; ++piece) {
      const int first = (Backwards ? pieces - 1 - piece : piece) * kPieceTokens;
      const int count = std::min(tokens.count - first, int{kPieceTokens});
      if (!Backwards) save_checkpoint(params_.scans.states, first);
      arch::sync_block();
      share_keys(shared, tokens.first + first, count);
      share_values(shared, tokens.first + first, count);
      arch::sync_block();
#pragma unroll 2
      for (int step = 0; step < count; ++step) {
        const int index = Backwards ? count - 1 - step : step;
        advance(shared.tokens[index], tokens.first + first + index);
      }
      if (Backwards) save_checkpoint(params_.scans.d_states, first);
    }
    if (Backwards) store(params_.problem.d_initial_state, sequence_);
  }

 private:
  // In two runs of four, so that neighbouring threads read neighbouring banks.
  [[nodiscard]] FOVEAL_DEVICE int own_key(int index) const {
    return index / 4 * (Shape::kKeys / 2) + lane_ * 4 + index % 4;
  }

  FOVEAL_DEVICE void read_own_keys(const float* row, float (&target)[kOwnKeys]) const {
#pragma unroll
    for (int run = 0; run < kOwnKeys; run += 4) {
      const auto vector = tile::load_vector<4>(row + own_key(run));
#pragma unroll
      for (int i = 0; i < 4; ++i) target[run + i] = vector.elements[i];
    }
  }

  template <class Visit>
  FOVEAL_DEVICE void for_each_element(const StatePool& pool, std::int64_t slot,
                                      const Visit& visit) {
    if (!pool.present()) return;
#pragma unroll
    for (int i = 0; i < kOwnRows * kOwnKeys; ++i) {
      const int row = first_row_ + own_rows_ + i / kOwnKeys;
      const int key = own_key(i % kOwnKeys);
      if (row < problem_.value_dim && key < problem_.key_dim) {
        visit(state_[i / kOwnKeys][i % kOwnKeys], pool.offset(slot, head_, row, key));
      }
    }
  }

  FOVEAL_DEVICE void load(const StatePool& pool) {
    for_each_element(pool, sequence_, [&](float& element, std::int64_t offset) {
      element = tile::load_element(pool.data, pool.dtype, offset);
    });
  }

  FOVEAL_DEVICE void store(const StatePool& pool, std::int64_t slot) {
    for_each_element(pool, slot, [&](float element, std::int64_t offset) {
      tile::store_as<1>(pool.data, pool.dtype, offset, {element});
    });
  }

  // `index` counts the sequence's tokens before it.
  FOVEAL_DEVICE void save_checkpoint(const StatePool& pool, int index) {
    if (index == 0 || index % kDeltaChunkTokens != 0) return;
    store(pool, first_checkpoint(problem_, sequence_) + index / kDeltaChunkTokens - 1);
  }

  FOVEAL_DEVICE void share_keys(ScanStorage<Shape>& shared, int first_token, int count) const {
    const int key_head = problem_.key_head(head_);
#pragma unroll 8
    for (int i = arch::thread_index(); i < kPieceTokens * Shape::kKeys; i += kThreads) {
      const int index = i / Shape::kKeys;
      const int key = i % Shape::kKeys;
      const auto read = [&](const Rows& rows, int head, int channel) {
        return index < count && key < problem_.key_dim
                   ? fp32_row(rows, batch_, first_token + index, head)[channel]
                   : 0;
      };
      SharedToken<Shape>& token = shared.tokens[index];
      if (Backwards) token.query[key] = read(params_.queries, key_head, key);
      token.key[key] = read(params_.keys, key_head, key);
      token.decay[key] = read(params_.decays, head_, problem_.gate.per_channel ? key : 0);
    }
  }

  FOVEAL_DEVICE void share_values(ScanStorage<Shape>& shared, int first_token, int count) const {
#pragma unroll 2
    for (int i = arch::thread_index(); i < kPieceTokens * Shape::kRows; i += kThreads) {
      const int index = i / Shape::kRows;
      const int row = i % Shape::kRows;
      const Place place{batch_, first_token + index, head_, first_row_ + row};
      float value = 0;
      float beta = 0;
      if (index < count && place.channel < problem_.value_dim) {
        value = place.load(Backwards ? params_.problem.d_out : problem_.v);
        beta = activated_beta(problem_, raw_beta(problem_, place));
      }
      shared.tokens[index].value[row] = Backwards ? value * problem_.scale : value;
      shared.tokens[index].beta[row] = beta;
    }
  }

  FOVEAL_DEVICE void advance(const SharedToken<Shape>& token, int token_idx) {
    float queries[kOwnKeys] = {};
    float keys[kOwnKeys];
    float decays[kOwnKeys];
    if (Backwards) read_own_keys(token.query, queries);
    read_own_keys(token.key, keys);
    read_own_keys(token.decay, decays);
    const auto values = tile::load_vector<kOwnRows>(token.value + own_rows_);
    const auto betas = tile::load_vector<kOwnRows>(token.beta + own_rows_);

    float own_result = 0;
#pragma unroll
    for (int row = 0; row < kOwnRows; ++row) {
      const float value = values.elements[row];
      float product = 0;
#pragma unroll
      for (int key = 0; key < kOwnKeys; ++key) {
        float& element = state_[row][key];
        element = Backwards ? arch::fma(value, queries[key], element) : element * decays[key];
        product = arch::fma(element, keys[key], product);
      }
      product = tile::sum_over_lanes<Shape::kRowLanes>(product);
      const float result = Backwards ? product : value - product;
      const float update = betas.elements[row] * (Backwards ? -result : result);
#pragma unroll
      for (int key = 0; key < kOwnKeys; ++key) {
        float& element = state_[row][key];
        element = arch::fma(update, keys[key], element);
        if (Backwards) element *= decays[key];
      }
      if (row == lane_) own_result = result;
    }
    const int row = first_row_ + own_rows_ + lane_;
    if (lane_ >= kOwnRows || row >= problem_.value_dim) return;
    const DeltaScans& scans = params_.scans;
    fp32_row(Backwards ? scans.d_updates : scans.residuals, batch_, token_idx, head_)[row] =
        own_result;
  }

  const Params& params_;
  const DeltaProblem& problem_;
  int sequence_;
  int batch_;
  int head_;
  int first_row_;
  int lane_;      // among the threads that share its rows
  int own_rows_;  // the first, counted from the block's
  float state_[kOwnRows][kOwnKeys] = {};
};

template <class Shape>
FOVEAL_KERNEL(kThreads, 3)
void scans_kernel(const FOVEAL_GRID_CONSTANT Params params) {
  const DeltaProblem& problem = params.problem.forward;
  const int parts = ceil_div(problem.value_dim, int{Shape::kRows});
  const int item = arch::block_index() / 2;
  const int sequence = item / parts / problem.value_heads;
  const int head = item / parts % problem.value_heads;
  const int first_row = item % parts * Shape::kRows;
  if (arch::block_index() % 2 == 0) {
    Scan<Shape, false>(params, sequence, head, first_row).run();
  } else {
    Scan<Shape, true>(params, sequence, head, first_row).run();
  }
}

template <class Shape>
void launch_scans(const Params& params, void* stream) {
  const DeltaProblem& problem = params.problem.forward;
  const std::int64_t items = std::int64_t{problem.sequences} * problem.value_heads *
                             ceil_div(problem.value_dim, Shape::kRows);
  arch::launch<scans_kernel<Shape>>({block_count(2 * items), kThreads, sizeof(ScanStorage<Shape>)},
                                    stream, params);
}

}  // namespace

void scan_both_ways(const Params& params, void* stream) {
  const int key_dim = params.problem.forward.key_dim;
  if (key_dim <= 64) return launch_scans<ScanShape<64>>(params, stream);
  if (key_dim <= 128) return launch_scans<ScanShape<128>>(params, stream);
  launch_scans<ScanShape<kMaxDeltaHeadSize>>(params, stream);
}

}  // namespace foveal::gpu::delta::backward::recurrent
