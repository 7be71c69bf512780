// Turns the delta rule's inputs into fp32 operands: norms, gate activations and the decay.
#pragma once

#include <cstdint>

#include "core/delta_problem.h"
#include "cpu/kernels.h"
#include "cpu/simd/elements.h"
#include "cpu/simd/softmax.h"
#include "cpu/simd/vector.h"

namespace foveal::cpu::FOVEAL_ISA {

FOVEAL_INLINE Floats exp_of_minus_size(Floats x) {
  return exp_of(bits_as<Floats>(bits_as<Words>(x) | 0x80000000U));
}

FOVEAL_INLINE Floats sigmoid(Floats x) {
  const Floats small = exp_of_minus_size(x);
  return (x < 0 ? small : splat(1)) / (1 + small);
}

// ln(1 + e) is 2 atanh(e / (2 + e)), whose series keeps its precision however small e is.
FOVEAL_INLINE Floats softplus(Floats x) {
  const Floats small = exp_of_minus_size(x);
  const Floats ratio = small / (2 + small);
  Floats series{};
  FOVEAL_UNROLL
  for (int power = 13; power > 0; power -= 2) {
    series = series * (ratio * ratio) + 2.0F / static_cast<float>(power);
  }
  return larger(Floats{}, x) + ratio * series;
}

FOVEAL_INLINE float total_of(Floats x) {
  return across_lanes(x, [](Floats a, Floats b) { return a + b; })[0];
}

// The arrays are filled to a whole number of vectors with zeros.
FOVEAL_INLINE float inner_product(const float* a, const float* b, int count) {
  Floats sum{};
  for (int at = 0; at < count; at += kLanes) sum += load(a + at) * load(b + at);
  return total_of(sum);
}

// Converts `count` elements, and fills `target` to a whole number of vectors with zeros.
inline void convert_elements(const void* data, DType dtype, std::int64_t offset,
                             std::int64_t stride, int count, float* target) {
  with_typed(data, dtype, [&](const auto* elements) {
    for (int at = 0; at < count; at += kLanes) {
      store(target + at, load_some(elements + offset + at * stride, stride, count - at));
    }
  });
}

// Its arrays are set to a whole number of vectors; those by row count from the task's first.
struct alignas(Floats) DeltaToken {
  float query[kMaxDeltaHeadSize];  // times the scale
  float key[kMaxDeltaHeadSize];
  float decay[kMaxDeltaHeadSize];  // exp(g)
  float value[kMaxDeltaHeadSize];
  float beta[kMaxDeltaHeadSize];
  float query_dot_key;
};

class DeltaTokenReader {
 public:
  DeltaTokenReader(const DeltaProblem& problem, const DeltaTask& task)
      : problem_(problem), task_(task), gates_(problem.gate.per_channel ? problem.key_dim : 1) {
    const DeltaGate& gate = problem.gate;
    if (gate.a_log.data != nullptr) rate_ = __builtin_expf(element_of(gate.a_log, task.head));
    if (gate.dt_bias.data != nullptr) {
      convert_elements(gate.dt_bias.data, gate.dt_bias.dtype, task.head * gate.dt_bias.stride,
                       gate.dt_bias_channel_stride, gates_, bias_);
    }
  }

  // `first` counts from the sequence's first token.
  void read_run(int first, int count, DeltaToken* tokens) const {
    for (int i = 0; i < count; ++i) {
      const int ahead = first + i + kPrefetchTokens;
      if (ahead < task_.sequence.tokens.count) prefetch(ahead, tokens[i]);
      read(first + i, tokens[i]);
    }
  }

  [[nodiscard]] float rate() const { return rate_; }
  [[nodiscard]] const float* bias() const { return bias_; }

 private:
  static constexpr int kPrefetchTokens = 4;

  void read(int index, DeltaToken& token) const {
    for_each_input(index, token, [](const Rows& rows, std::int64_t offset, int count, float* to) {
      convert_elements(rows.data, rows.dtype, offset, 1, count, to);
    });
    scale_query_and_key(token);
    activate_decay(token.decay);
    activate_beta(token.beta);
  }

  // Rows of one head lie far apart, so the processor does not foresee them.
  void prefetch(int index, DeltaToken& token) const {
    for_each_input(index, token, [](const Rows& rows, std::int64_t offset, int count, float*) {
      prefetch_row(rows, offset, count);
    });
  }

  template <class Function>
  FOVEAL_INLINE void for_each_input(int index, DeltaToken& token, Function function) const {
    const auto visit = [&](const Rows& rows, int head, int first, int count, float* target) {
      const RowIndex row{task_.sequence.batch, task_.sequence.tokens.first + index, head};
      function(rows, offset_of(rows.strides, row) + first, count, target);
    };
    visit(problem_.q, task_.key_head, 0, problem_.key_dim, token.query);
    visit(problem_.k, task_.key_head, 0, problem_.key_dim, token.key);
    visit(problem_.g, task_.head, 0, gates_, token.decay);
    visit(problem_.v, task_.head, task_.first_row, task_.row_count, token.value);
    visit(problem_.beta, task_.head, problem_.beta_per_channel ? task_.first_row : 0, betas(),
          token.beta);
  }

  [[nodiscard]] int betas() const { return problem_.beta_per_channel ? task_.row_count : 1; }

  [[nodiscard]] float dot(const float* a, const float* b) const {
    return inner_product(a, b, problem_.key_dim);
  }

  void scale_query_and_key(DeltaToken& token) const {
    float query_factor = problem_.scale;
    float key_factor = 1;
    if (problem_.normalize_qk) {
      query_factor /= __builtin_sqrtf(dot(token.query, token.query) + kNormEpsilon);
      key_factor /= __builtin_sqrtf(dot(token.key, token.key) + kNormEpsilon);
    }
    for (int at = 0; at < problem_.key_dim; at += kLanes) {
      store(token.query + at, load(token.query + at) * query_factor);
      store(token.key + at, load(token.key + at) * key_factor);
    }
    token.query_dot_key = dot(token.query, token.key);
  }

  void activate_decay(float* decay) const {
    const DeltaGate& gate = problem_.gate;
    if (gate.kind != DecayKind::given) {
      for (int at = 0; at < gates_; at += kLanes) {
        const Floats x = load(decay + at) + load(bias_ + at);
        store(decay + at, gate.kind == DecayKind::softplus ? -rate_ * softplus(x)
                                                           : gate.lower_bound * sigmoid(rate_ * x));
      }
    }
    for (int at = 0; at < gates_; at += kLanes) {
      store(decay + at, exp_of(smaller(splat(kLargestExponent), load(decay + at))));
    }
    if (!gate.per_channel) spread_first(decay, problem_.key_dim);
  }

  void activate_beta(float* beta) const {
    for (int at = 0; problem_.sigmoid_beta && at < betas(); at += kLanes) {
      store(beta + at, problem_.beta_factor * sigmoid(load(beta + at)));
    }
    if (!problem_.beta_per_channel) spread_first(beta, task_.row_count);
  }

  static void spread_first(float* numbers, int count) {
    const Floats first = splat(numbers[0]);
    for (int at = 0; at < count; at += kLanes) store(numbers + at, first);
  }

  // A positive g makes the state grow. Past this, `exp_of` would wrap round and hide that.
  static constexpr float kLargestExponent = 88;

  const DeltaProblem& problem_;
  const DeltaTask& task_;
  int gates_;
  float rate_ = 1;  // exp(A_log)
  float bias_[kMaxDeltaHeadSize] = {};
};

}  // namespace foveal::cpu::FOVEAL_ISA
