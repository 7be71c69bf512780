#pragma once

#include <cstdint>
#include <functional>
#include <initializer_list>

#include "fixtures.h"
#include "reference.h"

namespace foveal::test {

// With two query heads to a KV head: one count for the kernel of few rows, and one for that of
// many.
inline constexpr std::initializer_list<std::int64_t> kQueryCounts{3, 53};

class AttentionTest : public InstructionSetTest {
 protected:
  void check(AttentionArgs args) {
    const Expected expected = reference_attention(args);
    const double bound = error_bound(args.out.dtype);
    const double fp32_bound = error_bound(DType::float32);
    const Tensor lse = poisoned_scalars(args.out);
    args.lse = lse;
    fill(args.out, kNaN);
    attention(args);
    EXPECT_LE(error_of(args.out, expected.out), bound);
    EXPECT_LE(error_of(lse, expected.lse), fp32_bound);
    if (args.sinks) return;

    const RowStatistics statistics = poisoned_statistics(args.out);
    fill(args.out, kNaN);
    fill(lse, kNaN);
    attention_state(args, statistics);
    EXPECT_LE(error_of(args.out, expected.acc), bound);
    EXPECT_LE(error_of(lse, expected.lse), fp32_bound);
    EXPECT_LE(error_of(statistics.row_max, expected.row_max), fp32_bound);
    EXPECT_LE(error_of(statistics.row_sum, expected.row_sum), fp32_bound);
  }

  // Checks both kernels, on arguments that `change` has adjusted.
  void check_with(const std::function<void(AttentionArgs&)>& change, Shape shape = {.keys = 150}) {
    for (const std::int64_t queries : kQueryCounts) {
      SCOPED_TRACE(testing::Message() << queries << " queries");
      shape.queries = queries;
      AttentionArgs args = make_args(shape);
      change(args);
      check(args);
    }
  }

  static void poison_keys(const AttentionArgs& args, std::int64_t first, std::int64_t count) {
    for (const Tensor& tensor : {args.k, args.v}) {
      fill(sliced(tensor, tensor.rank - 3, first, count), kNaN);
    }
  }
};

}  // namespace foveal::test
