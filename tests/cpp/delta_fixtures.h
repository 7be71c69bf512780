#pragma once

#include <cstdint>
#include <vector>

#include "fixtures.h"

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
                      .A_log = filled({s.value_heads}, -3),
                      .dt_bias = gaussian({s.value_heads, s.key_dim})}};
  }

  // It suits the last `make_args`.
  Tensor states(std::int64_t count, DType dtype = DType::float32) {
    return gaussian({count, shape_.value_heads, shape_.value_dim, shape_.key_dim}, dtype);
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

 private:
  DeltaShape shape_;
};

}  // namespace foveal::test
