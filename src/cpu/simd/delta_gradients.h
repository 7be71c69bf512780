// A chunk's gradients, from what the scans left. A lane holds one key channel, so the sums over a
// state's rows need none across lanes.
#pragma once

#include <cstdint>

#include "core/delta_backward_problem.h"
#include "core/delta_problem.h"
#include "core/delta_scans.h"
#include "cpu/kernels.h"
#include "cpu/simd/delta_input_gradients.h"
#include "cpu/simd/delta_tokens.h"
#include "cpu/simd/elements.h"
#include "cpu/simd/vector.h"

namespace foveal::cpu::FOVEAL_ISA {

class DeltaGradientsKernel {
 public:
  void run(const DeltaBackwardProblem& problem, const DeltaScans& scans,
           const DeltaChunkTask& task) {
    const DeltaProblem& forward = problem.forward;
    problem_ = &problem;
    scans_ = &scans;
    task_ = &task;
    first_ = task.chunk * kDeltaChunkTokens;
    count_ = smaller(kDeltaChunkTokens, task.sequence.tokens.count - first_);
    __builtin_memset(sums_, 0, sizeof(sums_[0]) * count_);

    const int group = forward.value_heads / forward.heads;
    for (int head = task.key_head * group; head < (task.key_head + 1) * group; ++head) {
      add_head(head);
    }
    for (int index = 0; index < count_; ++index) {
      const RowIndex row = row_of(index, task.key_head);
      write_key_gradient(forward, forward.q, problem.d_q, row, forward.scale, sums_[index].d_query);
      write_key_gradient(forward, forward.k, problem.d_k, row, 1, sums_[index].d_key);
    }
  }

 private:
  static constexpr int kRows = 4;  // of a state, which hide each other's latency

  struct RowTerms {
    float update[kRows];
    float d_out[kRows];
    float d_value[kRows];
  };

  struct alignas(Floats) TokenSums {
    DeltaRow d_query;
    DeltaRow d_key;
    DeltaRow d_gate;
    float spare[kMaxLanes];  // so that tokens fall in different sets of the cache
  };

  [[nodiscard]] RowIndex row_of(int index, int head) const {
    return {task_->sequence.batch, task_->sequence.tokens.first + first_ + index, head};
  }

  void add_head(int head) {
    DeltaProblem mirrored = problem_->forward;
    mirrored.v = problem_->d_out;
    const DeltaTask rows{task_->sequence, head, task_->key_head, 0, mirrored.value_dim};
    const DeltaTokenReader reader(mirrored, rows);
    reader.read_run(first_, count_, tokens_);
    for (int index = 0; index < count_; ++index) finish_values(index, head);

    for (int key = 0; key < mirrored.key_dim; key += kLanes) {
      for (int index = 0; index < count_; ++index) store(sums_[index].d_gate + key, Floats{});
      for (int row = 0; row < mirrored.value_dim; row += kRows) add_rows(head, row, key);
    }

    GateTerms terms{};
    for (int index = 0; index < count_; ++index) {
      write_gate_gradient(*problem_, reader, row_of(index, head), sums_[index].d_gate, terms);
    }
    const std::int64_t gates = mirrored.gate.per_channel ? mirrored.key_dim : 1;
    const auto keep = [&](float* target, const float* source) {
      if (target != nullptr) __builtin_memcpy(target + head * gates, source, gates * sizeof(float));
    };
    keep(task_->a_log_terms, terms.a_log);
    keep(task_->dt_bias_terms, terms.dt_bias);
  }

  // Writes a token's d_v and d_beta, and sets its `terms_`.
  void finish_values(int index, int head) {
    const int width = problem_->forward.value_dim;
    const RowIndex row = row_of(index, head);
    const DeltaToken& token = tokens_[index];
    DeltaRow updates;
    DeltaRow d_values;
    DeltaRow d_betas;
    read_row(scans_->residuals, row, width, updates);
    read_row(scans_->d_updates, row, width, d_values);
    for (int at = 0; at < width; at += kLanes) {
      store(d_betas + at, load(updates + at) * load(d_values + at));
      store(updates + at, load(updates + at) * load(token.beta + at));
      store(d_values + at, load(d_values + at) * load(token.beta + at));
    }
    write_row(problem_->d_v, row, width, d_values);
    write_beta_gradient(*problem_, row, d_betas);
    for (int at = 0; at < width; at += kRows) {
      RowTerms& terms = terms_[at / kRows][index];
      __builtin_memcpy(terms.update, updates + at, sizeof(terms.update));
      __builtin_memcpy(terms.d_out, token.value + at, sizeof(terms.d_out));
      __builtin_memcpy(terms.d_value, d_values + at, sizeof(terms.d_value));
    }
  }

  FOVEAL_INLINE void load_rows(const StatePool& pool, std::int64_t slot, int head, int first_row,
                               int key, Floats (&target)[kRows]) const {
    if (pool.slots == 0) return;
    const DeltaProblem& forward = problem_->forward;
    with_typed(pool.data, pool.dtype, [&](const auto* data) {
      data += slot * pool.slot_stride + head * pool.head_stride + key * pool.key_stride;
      FOVEAL_UNROLL
      for (int i = 0; i < kRows; ++i) {
        if (first_row + i >= forward.value_dim) break;
        target[i] = load_some(data + (first_row + i) * pool.value_stride, pool.key_stride,
                              forward.key_dim - key);
      }
    });
  }

  // Runs S through the chunk, keeping every S', and then E back.
  void add_rows(int head, int first_row, int key) {
    const DeltaSequence& sequence = task_->sequence;
    const std::int64_t next = sequence.first_chunk + task_->chunk;
    const RowTerms* const terms = terms_[first_row / kRows];
    const int count = count_;

    Floats states[kRows] = {};
    const bool is_first = first_ == 0;
    load_rows(is_first ? problem_->forward.initial_state : scans_->states,
              is_first ? sequence.slots.initial : next - 1, head, first_row, key, states);
    for (int index = 0; index < count; ++index) {
      const Floats decay = load(tokens_[index].decay + key);
      const Floats keys = load(tokens_[index].key + key);
      Floats d_query = load(sums_[index].d_query + key);
      FOVEAL_UNROLL
      for (int i = 0; i < kRows; ++i) {
        const Floats decayed = decayed_[index][i] = states[i] * decay;
        states[i] = decayed + terms[index].update[i] * keys;
        d_query += states[i] * terms[index].d_out[i];
      }
      store(sums_[index].d_query + key, d_query);
    }

    Floats d_states[kRows] = {};
    const bool is_last = first_ + count == sequence.tokens.count;
    load_rows(is_last ? problem_->d_final_state : scans_->d_states,
              is_last ? sequence.slots.final : next, head, first_row, key, d_states);
    for (int index = count - 1; index >= 0; --index) {
      const DeltaToken& token = tokens_[index];
      const Floats queries = load(token.query + key);
      const Floats keys = load(token.key + key);
      const Floats decay = load(token.decay + key);
      Floats d_key = load(sums_[index].d_key + key);
      Floats d_gate = load(sums_[index].d_gate + key);
      FOVEAL_UNROLL
      for (int i = 0; i < kRows; ++i) {
        const Floats decayed = decayed_[index][i];
        const Floats after = d_states[i] + terms[index].d_out[i] * queries;
        const Floats before = after - terms[index].d_value[i] * keys;
        d_key += after * terms[index].update[i];
        d_key -= decayed * terms[index].d_value[i];
        d_gate += before * decayed;
        d_states[i] = before * decay;
      }
      store(sums_[index].d_key + key, d_key);
      store(sums_[index].d_gate + key, d_gate);
    }
  }

  DeltaToken tokens_[kDeltaChunkTokens];  // whose `value` is d_out
  TokenSums sums_[kDeltaChunkTokens];
  Floats decayed_[kDeltaChunkTokens][kRows];
  RowTerms terms_[kMaxDeltaHeadSize / kRows][kDeltaChunkTokens];

  const DeltaBackwardProblem* problem_;
  const DeltaScans* scans_;
  const DeltaChunkTask* task_;
  int first_;  // of the sequence's tokens
  int count_;
};

}  // namespace foveal::cpu::FOVEAL_ISA
