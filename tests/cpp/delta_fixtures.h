#pragma once

#include <cmath>
#include <cstdint>
#include <optional>
#include <vector>

#include "delta_reference.h"
#include "fixtures.h"
#include "reference.h"

namespace foveal::test {

struct DeltaShape {
  std::int64_t batch = 2;
  std::int64_t tokens = 5;
  std::int64_t heads = 1;
  std::int64_t value_heads = 2;
  std::int64_t key_dim = 16;
  std::int64_t value_dim = 12;
  DType dtype = DType::float32;
};

class DeltaArrays : public Arrays {
 public:
  // KDA with every transform fused, Gaussian inputs, no states, and an output full of NaN.
  DeltaRuleArgs make_args(const DeltaShape& s = {}) {
    shape_ = s;
    return {.q = gaussian({s.batch, s.tokens, s.heads, s.key_dim}, s.dtype),
            .k = gaussian({s.batch, s.tokens, s.heads, s.key_dim}, s.dtype),
            .v = gaussian({s.batch, s.tokens, s.value_heads, s.value_dim}, s.dtype),
            .g = gaussian({s.batch, s.tokens, s.value_heads, s.key_dim}, s.dtype),
            .beta = gaussian({s.batch, s.tokens, s.value_heads}, s.dtype),
            .out = poisoned({s.batch, s.tokens, s.value_heads, s.value_dim}, s.dtype),
            .normalize_qk = true,
            .sigmoid_beta = true,
            .decay = {.kind = DecayKind::softplus,
                      .A_log = mapped(gaussian({s.value_heads}), [](double x) { return x - 3; }),
                      .dt_bias = gaussian({s.value_heads, s.key_dim})}};
  }

  DeltaRuleArgs with_states(DeltaRuleArgs args) {
    const std::int64_t count = args.cu_seqlens ? args.cu_seqlens->shape[0] - 1 : args.q.shape[0];
    args.initial_state = states(count);
    args.final_state = blank_states(count);
    return args;
  }

  // These two suit the last `make_args`.
  Tensor states(std::int64_t count, DType dtype = DType::float32) {
    return gaussian({count, shape_.value_heads, shape_.value_dim, shape_.key_dim}, dtype);
  }
  Tensor blank_states(std::int64_t count) {
    return poisoned({count, shape_.value_heads, shape_.value_dim, shape_.key_dim});
  }

  // Takes a batch of one apart into sequences.
  DeltaRuleArgs packed(DeltaRuleArgs args, const Index& offsets, DType dtype = DType::int32) {
    for (Tensor* tensor : {&args.q, &args.k, &args.v, &args.g, &args.beta, &args.out}) {
      *tensor = selected(*tensor, 0, 0);
    }
    args.cu_seqlens = integers(offsets, dtype);
    return args;
  }

  // It is stored by columns, to test its strides.
  Tensor table(const std::vector<Index>& rows, DType dtype = DType::int32) {
    const Tensor tensor =
        transposed(filled({std::ssize(rows[0]), std::ssize(rows)}, 0, dtype), 0, 1);
    for (const Index& at : indices_of(tensor)) {
      set(tensor, at, static_cast<double>(rows[at[0]][at[1]]));
    }
    return tensor;
  }

  template <class Function>
  static Tensor mapped(const Tensor& tensor, Function function) {
    for (const Index& at : indices_of(tensor)) set(tensor, at, function(get(tensor, at)));
    return tensor;
  }

 private:
  DeltaShape shape_;
};

inline double delta_bound(DType dtype) {
  return dtype == DType::float32 ? 1e-5 : error_bound(dtype);
}

// Slot by slot. One that must not be written is compared exactly, NaN included.
inline void expect_states(const char* name, const std::optional<Tensor>& pool,
                          const std::vector<double>& before, const std::vector<double>& expected) {
  const auto same = [](double a, double b) { return a == b || (std::isnan(a) && std::isnan(b)); };
  for (std::int64_t slot = 0; pool && slot < pool->shape[0]; ++slot) {
    const Tensor state = selected(*pool, 0, slot);
    const std::int64_t size = std::ssize(expected) / pool->shape[0];
    const std::vector wanted(expected.begin() + slot * size, expected.begin() + (slot + 1) * size);
    if (std::equal(wanted.begin(), wanted.end(), before.begin() + slot * size, same)) {
      EXPECT_TRUE(std::ranges::equal(values_of(state), wanted, same)) << name << ' ' << slot;
    } else {
      EXPECT_LE(error_of(state, wanted), delta_bound(pool->dtype)) << name << ' ' << slot;
    }
  }
}

// Makes the call, and compares all that it writes with the reference.
inline void expect_delta_rule(const DeltaRuleArgs& args) {
  const auto contents = [](const auto& pool) {
    return pool ? values_of(*pool) : std::vector<double>{};
  };
  const ExpectedDelta before{
      {}, contents(args.final_state), contents(args.chunk_states), contents(args.step_states)};
  const ExpectedDelta expected = reference_delta_rule(args);
  delta_rule(args);
  EXPECT_LE(error_of(args.out, expected.out), delta_bound(args.out.dtype));
  expect_states("final_state", args.final_state, before.final_state, expected.final_state);
  expect_states("chunk_states", args.chunk_states, before.chunk_states, expected.chunk_states);
  expect_states("step_states", args.step_states, before.step_states, expected.step_states);
}

}  // namespace foveal::test
