#include <algorithm>
#include <cmath>
#include <limits>

#include "attention_fixtures.h"
#include "reference.h"

namespace foveal::test {
namespace {

class Attention : public AttentionTest {};
FOVEAL_FOR_EACH_INSTRUCTION_SET(Attention);

TEST_P(Attention, EveryHeadSizeAndType) {
  for (std::int64_t size = 8; size <= 256; size += 8) {
    for (const DType dtype : {DType::float32, DType::float16, DType::bfloat16}) {
      SCOPED_TRACE(testing::Message() << "size " << size << ", type " << static_cast<int>(dtype));
      for (const std::int64_t queries : {3, 17}) {
        check(make_args({1, queries, 19, 1, 1, size, 264 - size, dtype}));
      }
    }
  }
}

TEST_P(Attention, EveryRowCountUpToSeveralPanels) {
  for (std::int64_t rows = 1; rows <= 100; ++rows) {
    SCOPED_TRACE(rows);
    check(make_args({.batch = 1, .queries = rows, .keys = 101 - rows, .heads = 1, .kv_heads = 1}));
  }
}

TEST_P(Attention, AGroupOfHeadsMayStraddleTasks) {
  AttentionArgs args = make_args({.batch = 1, .queries = 90, .keys = 130, .heads = 14});
  args.causal = true;
  check(args);
}

TEST_P(Attention, Windows) {
  for (const Window window : {Window{0, 0}, {9, -1}, {-1, 2}, {70, 5}, {INT64_MAX, INT64_MAX}}) {
    for (const bool causal : {false, true}) {
      for (const auto offset : {std::optional<std::int64_t>{}, {0}, {-2}, {149}, {1LL << 40}}) {
        SCOPED_TRACE(testing::Message() << window.left << " " << window.right << " " << causal
                                        << " " << offset.value_or(-999));
        const auto change = [&](AttentionArgs& args) {
          args.window = window;
          args.causal = causal;
          args.q_offset = offset;
        };
        check_with(change, {.batch = 1, .keys = 150});
      }
    }
  }
}

TEST_P(Attention, ScaleAndSoftcap) {
  for (const float scale : {0.0F, -0.3F, 0.5F}) {
    for (const float softcap : {0.0F, 0.5F, 30.0F, 1e6F}) {
      check_with([&](AttentionArgs& args) {
        args.scale = scale;
        args.softcap = softcap;
      });
    }
  }
}

TEST_P(Attention, SinksJoinFullAndEmptyRows) {
  for (const DType dtype : {DType::float32, DType::float16, DType::bfloat16}) {
    check_with([&](AttentionArgs& args) {
      args.sinks = flipped(gaussian({4}, dtype), 0);
      args.kv_lens = integers({0, 9});
    });
  }
}

TEST_P(Attention, NoKeysGiveZeroAndMinusInfinity) {
  AttentionArgs args = make_args({.keys = 0});
  args.mask = filled({1, 1, 5, 0}, 1, DType::boolean);
  ASSERT_EQ(args.k.data, nullptr);
  check(args);
}

TEST_P(Attention, AnyOuterStrides) {
  check_with([&](AttentionArgs& args) {
    const std::int64_t queries = args.q.shape[1];
    args.q = flipped(transposed(gaussian({2, 4, queries, 16}), 1, 2), 0);
    args.k = flipped(sliced(gaussian({2, 150, 2, 19}), 3, 1, 16), 1);
    args.v.strides[0] = args.v.strides[2] = 0;
    args.out = flipped(sliced(poisoned({2, queries, 4, 21}, DType::bfloat16), 3, 3, 16), 1);
  });
}

TEST_P(Attention, MasksOfEveryTypeAndLayout) {
  for (const DType dtype : {DType::boolean, DType::float32, DType::float16, DType::bfloat16}) {
    const auto check_mask = [&](const std::function<Tensor(std::int64_t)>& make_mask) {
      check_with([&](AttentionArgs& args) {
        args.mask = make_mask(args.q.shape[1]);
        args.softcap = 3;
        args.window = {120, 1};
      });
    };
    check_mask([&](std::int64_t queries) { return gaussian({2, 4, queries, 150}, dtype); });
    check_mask([&](std::int64_t) { return flipped(gaussian({2, 1, 1, 150}, dtype), 3); });
    check_mask([&](std::int64_t queries) { return gaussian({1, 4, queries, 1}, dtype); });
    check_mask([&](std::int64_t queries) {
      return transposed(gaussian({1, 1, 150, queries}, dtype), 2, 3);
    });
  }
}

TEST_P(Attention, MaskedKeysMayHoldNaN) {
  for (const DType dtype : {DType::boolean, DType::bfloat16}) {
    check_with([&](AttentionArgs& args) {
      args.mask = filled({1, 1, 1, 150}, 1, dtype);
      for (const auto& [first, count] : {std::pair{0, 70}, {100, 1}, {149, 1}}) {
        fill(sliced(*args.mask, 3, first, count), -kInf);
        poison_keys(args, first, count);
      }
    });
  }
}

TEST_P(Attention, PaddingMayHoldNaN) {
  check_with([&](AttentionArgs& args) {
    const std::int64_t live = args.q.shape[1] - 2;
    args.q_lens = integers({live, 0}, DType::int64);
    args.kv_lens = integers({131, 77});
    args.causal = true;
    args.window.left = 20;
    fill(sliced(args.q, 1, live, 2), kNaN);
    poison_keys(args, 131, 19);
    poison_keys(args, 0, 131 - live - 20);
  });
}

TEST_P(Attention, NaNReachesExactlyTheRowsThatSeeIt) {
  for (const std::int64_t queries : kQueryCounts) {
    for (const auto poisoned_input : {&AttentionArgs::k, &AttentionArgs::v}) {
      AttentionArgs args = make_args({.batch = 1, .queries = queries, .keys = queries});
      args.window = {0, 0};
      fill(sliced(args.*poisoned_input, 1, 1, 1), kNaN);
      fill(args.out, 0);
      attention(args);
      for (const Index& index : indices_of(args.out)) {
        ASSERT_EQ(std::isnan(get(args.out, index)), index[1] == 1);
      }
    }
  }
}

TEST_P(Attention, TheLowestFiniteBiasIsStillAScore) {
  check_with([&](AttentionArgs& args) {
    args.mask = filled({1, 1, args.q.shape[1], 150}, std::numeric_limits<float>::lowest());
    fill(sliced(sliced(*args.mask, 2, 1, 1), 3, 140, 10), 0);
  });
}

TEST_P(Attention, PackedSequencesWithGapsAndEmptyOnes) {
  AttentionArgs args = make_args({.batch = 1, .queries = 90, .keys = 200});
  pack_queries(args, {2, 3, 3, 70, 80, 87});
  pack_keys(args, {5, 75, 80, 120, 120, 190});
  args.causal = true;
  poison_keys(args, 0, 5);
  poison_keys(args, 75, 5);
  poison_keys(args, 190, 10);
  check(args);
}

TEST_P(Attention, OnlyOneSideIsPacked) {
  AttentionArgs packed_queries = make_args({.batch = 1, .queries = 30});
  packed_queries.k = gaussian({2, 70, 2, 16});
  packed_queries.v = gaussian({2, 70, 2, 16});
  pack_queries(packed_queries, {0, 1, 30});
  packed_queries.kv_lens = integers({70, 41});
  check(packed_queries);

  AttentionArgs packed_keys = make_args();
  pack_keys(packed_keys, {0, 3, 7});
  check(packed_keys);
}

TEST_P(Attention, PackedRowsWithNoSequenceAtAll) {
  AttentionArgs args = make_args({.batch = 1});
  pack_queries(args, {3});
  pack_keys(args, {0});
  args.kv_lens = integers({});
  check(args);
}

TEST_P(Attention, SplitKeysCountASinkOnce) {
  AttentionArgs args = make_args({.batch = 1, .queries = 24, .keys = 9000, .head_dim = 8});
  pack_queries(args, {1, 3, 23});
  pack_keys(args, {0, 5000, 9000});
  args.causal = true;
  args.window.left = 4100;
  check(args);
  args.sinks = filled({4}, 9);
  check(args);
}

// Equal weights and values make every rounding error point the same way.
TEST_P(Attention, ErrorDoesNotGrowWithLength) {
  for (const std::int64_t queries : {1, 50}) {
    AttentionArgs args = make_args({1, queries, 1, 1, 1, 8});
    const Expected one_key = reference_attention(args);
    for (Tensor* tensor : {&args.k, &args.v}) {
      tensor->shape[1] = 1 << 20;
      tensor->strides[1] = 0;
    }
    attention(args);
    EXPECT_LE(error_of(args.out, one_key.out), error_bound(DType::float32));
  }
  check(make_args({1, 50, 20000, 1, 1, 8}));
}

TEST_P(Attention, TheRowMaximumIsExact) {
  for (const std::int64_t queries : kQueryCounts) {
    AttentionArgs args = make_args({.queries = queries, .keys = 300});
    for (const Tensor& tensor : {args.q, args.k}) {
      for (const Index& at : indices_of(tensor)) set(tensor, at, std::round(8 * get(tensor, at)));
    }
    const RowStatistics statistics = poisoned_statistics(args.out);
    attention_state(args, statistics);
    const Expected expected = reference_attention(args);
    EXPECT_EQ(values_of(statistics.row_max), expected.row_max);
    EXPECT_LE(error_of(args.out, expected.acc), error_bound(DType::float32));
  }
}

TEST_P(Attention, AnEmptyProblemIsAccepted) {
  for (const Shape& shape :
       {Shape{.batch = 0}, {.queries = 0}, {.heads = 0}, {.heads = 0, .kv_heads = 0}}) {
    EXPECT_NO_THROW(attention(make_args(shape)));
  }
}

}  // namespace
}  // namespace foveal::test
