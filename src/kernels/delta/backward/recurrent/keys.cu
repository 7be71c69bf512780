// The gradients that are sums over a state's rows: d_q, d_k and d_g.
//
// A block takes one piece of tokens and one key head, and a thread one key channel. For each row of
// each of the group's states, it brings S from the checkpoint before the piece and E from the one
// after it. It then runs S through the piece, keeping every S', and E back. No sum leaves a thread
// until the norms, and a gate that all channels share.
#include <algorithm>
#include <cstdint>

#include "arch/launch.cuh"
#include "arch/sm80/math.cuh"
#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "core/delta_backward_problem.h"
#include "core/delta_problem.h"
#include "core/delta_scans.h"
#include "core/tile_slots.h"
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

constexpr int kPanelRows = 32;  // in shared memory
constexpr int kOwnRows = 8;     // in registers

using PerToken = float[kPieceTokens];

// One row's numbers at one token.
struct alignas(16) RowTerm {
  float update;
  float d_out;  // times the scale
  float d_value;
};

struct KeyStorage {
  RowTerm terms[kDeltaChunkTokens][kPanelRows];  // zeros past the sequence's end and the head's
  PerToken warp_sums[kMaxDeltaHeadSize / tile::kWarpThreads];
};

class KeyGradients {
 public:
  FOVEAL_DEVICE explicit KeyGradients(const Params& params)
      : params_(params),
        problem_(params.problem.forward),
        shared_(arch::shared_storage<KeyStorage>()),
        key_(arch::thread_index()),
        threads_(round_up(problem_.key_dim, int{tile::kWarpThreads})),
        key_head_(arch::block_index() % problem_.heads),
        slot_(arch::block_index() / problem_.heads) {
    const TileSlots& pieces = params.pieces;
    const TilePlace place =
        pieces.locate(slot_ / pieces.entry_slots(), slot_ % pieces.entry_slots());
    const TokenRange tokens = problem_.tokens_of(place.sequence);
    const int first = place.tile_idx * kPieceTokens;
    sequence_ = place.sequence;
    batch_ = problem_.batch_of(sequence_);
    chunk_ = first / kDeltaChunkTokens;
    begin_ = first % kDeltaChunkTokens;
    first_token_ = tokens.first + first - begin_;
    const int rest = tokens.count - (first - begin_);
    count_ = std::min(rest, int{kDeltaChunkTokens});
    is_last_chunk_ = rest == count_;
  }

  FOVEAL_DEVICE void run() {
#pragma unroll
    for (int t = 0; t < kPieceTokens; ++t) {
      queries_[t] = operand(params_.queries, begin_ + t, key_head_, key_, 0);
      keys_[t] = operand(params_.keys, begin_ + t, key_head_, key_, 0);
    }
    const int group = problem_.value_heads / problem_.heads;
#pragma unroll 1
    for (int head = key_head_ * group; head < (key_head_ + 1) * group; ++head) {
#pragma unroll
      for (int t = 0; t < kPieceTokens; ++t) {
        decays_[t] = decay(begin_ + t, head);
        d_gates_[t] = 0;
      }
      if (begin_ < count_) add_head(head);
      finish_gates(head);
    }
    finish(d_queries_, queries_, params_.queries, params_.problem.d_q);
    finish(d_keys_, keys_, params_.keys, params_.problem.d_k);
  }

 private:
  // Here and below, `index` counts from the chunk's first token.
  [[nodiscard]] FOVEAL_DEVICE float operand(const Rows& rows, int index, int head, int channel,
                                            float outside) const {
    return index < count_ && key_ < problem_.key_dim
               ? fp32_row(rows, batch_, first_token_ + index, head)[channel]
               : outside;
  }

  [[nodiscard]] FOVEAL_DEVICE float decay(int index, int head) const {
    return operand(params_.decays, index, head, problem_.gate.per_channel ? key_ : 0, 1);
  }

  FOVEAL_DEVICE void add_head(int head) {
#pragma unroll 1
    for (int panel = 0; panel < problem_.value_dim; panel += kPanelRows) {
      arch::sync_block();
      share_terms(head, panel);
      arch::sync_block();
#pragma unroll 1
      for (int row = 0; row < kPanelRows && panel + row < problem_.value_dim; row += kOwnRows) {
        float states[kOwnRows];
        float d_states[kOwnRows];
        load_checkpoints(head, panel + row, states, d_states);
        reach_piece(head, row, states, d_states);
#pragma unroll
        for (int i = 0; i < kOwnRows; ++i) add_row(row + i, states[i], d_states[i]);
      }
    }
  }

  FOVEAL_DEVICE void share_terms(int head, int first_row) {
    const DeltaScans& scans = params_.scans;
    const int terms = round_up(count_, int{kPieceTokens}) * kPanelRows;
#pragma unroll 4
    for (int i = key_; i < terms; i += threads_) {
      const Place place{batch_, first_token_ + i / kPanelRows, head, first_row + i % kPanelRows};
      RowTerm term{};
      if (i / kPanelRows < count_ && place.channel < problem_.value_dim) {
        term = {fp32_row(scans.residuals, batch_, place.token, head)[place.channel],
                place.load(params_.problem.d_out) * problem_.scale,
                fp32_row(scans.d_updates, batch_, place.token, head)[place.channel]};
      }
      shared_.terms[i / kPanelRows][i % kPanelRows] = term;
    }
  }

  FOVEAL_DEVICE void load_checkpoints(int head, int first_row, float (&states)[kOwnRows],
                                      float (&d_states)[kOwnRows]) const {
    const auto load = [&](const StatePool& pool, std::int64_t slot, float (&target)[kOwnRows]) {
      tile::with_elements(pool.data, pool.dtype, [&](const auto* data) {
#pragma unroll
        for (int i = 0; i < kOwnRows; ++i) {
          const bool inside =
              pool.present() && first_row + i < problem_.value_dim && key_ < problem_.key_dim;
          target[i] =
              inside ? arch::to_float(data[pool.offset(slot, head, first_row + i, key_)]) : 0;
        }
      });
    };
    const std::int64_t next = first_checkpoint(problem_, sequence_) + chunk_;
    load(chunk_ == 0 ? problem_.initial_state : params_.scans.states,
         chunk_ == 0 ? sequence_ : next - 1, states);
    load(is_last_chunk_ ? params_.problem.d_final_state : params_.scans.d_states,
         is_last_chunk_ ? sequence_ : next, d_states);
  }

  // Runs both through the chunk's other tokens.
  FOVEAL_DEVICE void reach_piece(int head, int first_row, float (&states)[kOwnRows],
                                 float (&d_states)[kOwnRows]) const {
#pragma unroll 4
    for (int index = 0; index < begin_; ++index) {
      const float key = operand(params_.keys, index, key_head_, key_, 0);
      const float kept = decay(index, head);
#pragma unroll
      for (int i = 0; i < kOwnRows; ++i) {
        states[i] = arch::fma(shared_.terms[index][first_row + i].update, key, states[i] * kept);
      }
    }
#pragma unroll 4
    for (int index = count_ - 1; index >= begin_ + kPieceTokens; --index) {
      const float query = operand(params_.queries, index, key_head_, key_, 0);
      const float key = operand(params_.keys, index, key_head_, key_, 0);
      const float kept = decay(index, head);
#pragma unroll
      for (int i = 0; i < kOwnRows; ++i) {
        const RowTerm term = shared_.terms[index][first_row + i];
        d_states[i] =
            arch::fma(-term.d_value, key, arch::fma(term.d_out, query, d_states[i])) * kept;
      }
    }
  }

  FOVEAL_DEVICE void add_row(int row, float state, float d_state) {
    PerToken decayed;
#pragma unroll
    for (int t = 0; t < kPieceTokens; ++t) {
      const RowTerm term = shared_.terms[begin_ + t][row];
      decayed[t] = state * decays_[t];
      state = arch::fma(term.update, keys_[t], decayed[t]);
      d_queries_[t] = arch::fma(state, term.d_out, d_queries_[t]);
    }
#pragma unroll
    for (int t = kPieceTokens - 1; t >= 0; --t) {
      const RowTerm term = shared_.terms[begin_ + t][row];
      d_state = arch::fma(term.d_out, queries_[t], d_state);
      d_keys_[t] =
          arch::fma(d_state, term.update, arch::fma(-term.d_value, decayed[t], d_keys_[t]));
      d_state = arch::fma(-term.d_value, keys_[t], d_state);
      d_gates_[t] = arch::fma(d_state, decayed[t], d_gates_[t]);
      d_state *= decays_[t];
    }
  }

  // Gives every thread the sums.
  FOVEAL_DEVICE void sum_over_keys(PerToken& values) {
    arch::sync_block();
#pragma unroll
    for (int t = 0; t < kPieceTokens; ++t) {
      const float sum = tile::sum_over_lanes<tile::kWarpThreads>(values[t]);
      if (tile::lane_index() == 0) shared_.warp_sums[key_ / tile::kWarpThreads][t] = sum;
      values[t] = 0;
    }
    arch::sync_block();
#pragma unroll 1
    for (int warp = 0; warp < threads_ / tile::kWarpThreads; ++warp) {
#pragma unroll
      for (int t = 0; t < kPieceTokens; ++t) values[t] += shared_.warp_sums[warp][t];
    }
  }

  FOVEAL_DEVICE void finish_gates(int head) {
    const DeltaGate& gate = problem_.gate;
    if (!gate.per_channel) sum_over_keys(d_gates_);
    if (key_ >= gate_width(problem_)) return;
    const float rate = rate_of(gate, head);
    const float bias = bias_of(gate, head, key_);
    GateGradient total{};
#pragma unroll
    for (int t = 0; t < kPieceTokens; ++t) {
      if (begin_ + t >= count_) continue;
      const Place place{batch_, first_token_ + begin_ + t, head, key_};
      const GateGradient own =
          gate_gradient(gate, place.load(problem_.g) + bias, rate, d_gates_[t]);
      place.store(params_.problem.d_g, own.d_x);
      total = {total.d_x + own.d_x, total.d_a_log + own.d_a_log};
    }
    const std::int64_t term =
        (std::int64_t{head} * gate_width(problem_) + key_) * params_.pieces.count() + slot_;
    if (params_.a_log_terms != nullptr) params_.a_log_terms[term] = total.d_a_log;
    if (params_.dt_bias_terms != nullptr) params_.dt_bias_terms[term] = total.d_x;
  }

  // Back through the norm, which takes away the gradient's part along the row itself.
  FOVEAL_DEVICE void finish(const PerToken& gradients, const PerToken& units, const Rows& operands,
                            const Rows& target) {
    PerToken along;
#pragma unroll
    for (int t = 0; t < kPieceTokens; ++t) {
      along[t] = problem_.normalize_qk ? gradients[t] * units[t] : 0;
    }
    sum_over_keys(along);
#pragma unroll
    for (int t = 0; t < kPieceTokens; ++t) {
      if (begin_ + t >= count_ || key_ >= problem_.key_dim) continue;
      const float factor = operand(operands, begin_ + t, key_head_, problem_.key_dim, 0);
      Place{batch_, first_token_ + begin_ + t, key_head_, key_}.store(
          target, factor * arch::fma(-along[t], units[t], gradients[t]));
    }
  }

  const Params& params_;
  const DeltaProblem& problem_;
  KeyStorage& shared_;
  int key_;
  int threads_;
  int key_head_;
  int slot_;  // a spare one has no tokens, and only zeroes its terms
  int sequence_;
  int batch_;
  int chunk_;        // of the sequence
  int first_token_;  // of the chunk
  int count_;        // the chunk's tokens
  int begin_;        // the piece's first token
  bool is_last_chunk_;

  PerToken queries_, keys_, decays_, d_gates_;
  PerToken d_queries_ = {};
  PerToken d_keys_ = {};
};

FOVEAL_KERNEL(kMaxDeltaHeadSize, 1) void keys_kernel(const FOVEAL_GRID_CONSTANT Params params) {
  KeyGradients(params).run();
}

}  // namespace

void find_key_gradients(const Params& params, void* stream) {
  const DeltaProblem& problem = params.problem.forward;
  arch::launch<keys_kernel>({block_count(params.pieces.count() * problem.heads),
                             round_up(problem.key_dim, tile::kWarpThreads), sizeof(KeyStorage)},
                            stream, params);
}

}  // namespace foveal::gpu::delta::backward::recurrent
