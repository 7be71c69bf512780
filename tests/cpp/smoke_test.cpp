// Each operation once through the C++ API, on inputs whose results can be worked out by hand.
// python/foveal/check has the numeric cases.
#include <array>
#include <cmath>
#include <cstddef>
#include <numbers>
#include <vector>

#include "backward_fixtures.h"
#include "fixtures.h"

namespace foveal::test {
namespace {

using std::numbers::ln2;
using Values = std::vector<double>;

class Smoke : public BackwardTest<InstructionSetTest> {
 protected:
  // All channels of a row have one value.
  Tensor rows(const Index& shape, const Values& values) {
    const Tensor tensor = filled(shape, 0);
    std::int64_t element = 0;
    for (const Index& at : indices_of(tensor)) set(tensor, at, values.at(element++ / shape.back()));
    return tensor;
  }

  static void expect_rows(const Tensor& tensor, const Values& wanted) {
    const Values values = values_of(tensor);
    for (std::size_t i = 0; i < values.size(); ++i)
      ASSERT_NEAR(values[i], wanted[i * wanted.size() / values.size()], 2e-5) << "element " << i;
  }

  // The logits are 0 and ln 3, so the weights are 1/4 and 3/4.
  AttentionArgs two_keys() {
    return {.q = filled({1, 1, 1, 8}, 1),
            .k = rows({1, 2, 1, 8}, {0, std::log(3)}),
            .v = rows({1, 2, 1, 8}, {1, 5}),
            .out = poisoned({1, 1, 1, 8}),
            .lse = lse,
            .scale = 0.125F};
  }

  Tensor lse = poisoned({1, 1, 1});
};
FOVEAL_FOR_EACH_INSTRUCTION_SET(Smoke);

TEST_P(Smoke, Attention) {
  AttentionArgs args = two_keys();
  attention(args);
  expect_rows(args.out, {4});
  expect_rows(lse, {2 * ln2});

  args.block_mask = {
      .block_rows = 1, .block_keys = 1, .indices = filled({1, 1, 1, 1}, 1, DType::int32)};
  attention(args);
  expect_rows(args.out, {5});
}

TEST_P(Smoke, AStateAndItsMerge) {
  const AttentionArgs args = two_keys();
  const RowStatistics statistics = poisoned_statistics(args.out);
  attention_state(args, statistics);
  expect_rows(args.out, {16.0 / 3});
  expect_rows(statistics.row_max, {std::log(3)});
  expect_rows(statistics.row_sum, {4.0 / 3});

  const std::array states{State{args.out, statistics.row_max, statistics.row_sum},
                          State{filled({1, 1, 1, 8}, 10), filled({1, 1, 1}, 2 * ln2)}};
  const Tensor out = poisoned({1, 1, 1, 8});
  merge({.states = states, .out = out, .lse = lse});
  expect_rows(out, {7});
  expect_rows(lse, {3 * ln2});
}

// A logit's gradient is its weight times 8 (v - 4): -6 and 6.
TEST_P(Smoke, AttentionBackward) {
  const AttentionArgs args = two_keys();
  const AttentionGradients gradients = gradients_for(args);
  fill(gradients.d_out, 1);
  attention(args);
  attention_backward(args, gradients);
  expect_rows(gradients.d_q, {0.75 * std::log(3)});
  expect_rows(gradients.d_k, {-0.75, 0.75});
  expect_rows(gradients.d_v, {0.25, 0.75});
}

TEST_P(Smoke, EmptyProblems) {
  for (const Shape& shape : {Shape{.batch = 0}, {.queries = 0}, {.keys = 0}, {.heads = 0}}) {
    const AttentionArgs args = make_args(shape);
    const AttentionGradients gradients = gradients_for(args);
    attention(args);
    attention_backward(args, gradients);
    for (const Tensor& result : {args.out, gradients.d_q, gradients.d_k, gradients.d_v})
      expect_rows(result, {0});
  }
  EXPECT_NO_THROW(attention(make_args({.heads = 0, .kv_heads = 0})));
}

// With equal keys, both stages give the values' mean, and each value has 1/64 of each.
TEST_P(Smoke, Video) {
  VideoSparseAttentionArgs args = video_args({1, 64, 64, 1, 1}, 1, 1);
  args.grid = {4, 4, 4};
  args.blocks = filled({1, 1, 1, 1}, 0, DType::int32);
  fill(args.k, 0);
  fill(args.v, 0);
  fill(sliced(args.v, 1, 5, 1), 64);
  video_sparse_attention(args);
  expect_rows(args.out, {2});

  const VideoGradients gradients = gradients_for(args);
  fill(gradients.d_out, 1);
  video_sparse_attention_backward(args, gradients);
  expect_rows(gradients.d_q, {0});
  expect_rows(gradients.d_v, {2});
}

TEST_P(Smoke, Quantize) {
  const QuantizeArgs args{rows({2, 1, 8}, {-896, 3}), poisoned({2, 1, 8}, DType::float8_e4m3),
                          poisoned({})};
  quantize(args);
  expect_rows(args.scale, {2});
  expect_rows(args.out, {-448, 1.5});
}

// The request's last key is on page 0, and has the largest product.
TEST_P(Smoke, SelectTokens) {
  const Tensor cache = filled({2, 2, 1, 128}, 1);
  append_kv({filled({1, 1, 128}, 2), {}, cache, {}, integers({0})});
  const Tensor table = Tensor::contiguous(integers({1, 0}).data, DType::int32, {1, 2});
  const Tensor best = filled({1, 1}, -7, DType::int32);
  select_tokens({.index_q = filled({1, 1, 128}, 1),
                 .weights = filled({1, 1}, 1, DType::float32),
                 .keys = {.cache = cache, .block_table = table, .seq_lens = integers({3})},
                 .out = best,
                 .topk = 1});
  expect_rows(best, {2});
}

// The request's second block is on page 0, and has the one key that is not zero.
TEST_P(Smoke, AppendSelectAndAttend) {
  const Tensor k_cache = filled({2, 128, 1, 8}, 0);
  const Tensor v_cache = filled({2, 128, 1, 8}, 1);
  const Tensor q = filled({1, 1, 8}, 1);
  append_kv({q, filled({1, 1, 8}, 7), k_cache, v_cache, integers({0})});

  const Tensor table = Tensor::contiguous(integers({1, 0}).data, DType::int32, {1, 2});
  const Tensor blocks = filled({1, 1, 1}, -7, DType::int32);
  select_blocks({q, k_cache, table, integers({129}), {}, {.topk = 1, .local_blocks = 0}, blocks});
  expect_rows(blocks, {1});

  PagedAttentionArgs args{q, k_cache, v_cache, table, integers({129}), poisoned({1, 1, 8})};
  args.scale = 7 * ln2 / 8;  // so that key weighs as much as the other 128
  paged_attention(args);
  expect_rows(args.out, {4});
  args.blocks = blocks;
  paged_attention(args);
  expect_rows(args.out, {7});
}

TEST_P(Smoke, RankBlocks) {
  const Values given{kNaN, 2, -kInf, -0.0, 0, 2, -5, 9};
  const Tensor scores = poisoned({2, 1, 8});
  for (const Index& at : indices_of(scores)) set(scores, at, given[at[2]]);
  const Tensor out = filled({2, 1, 8}, -7, DType::int32);
  rank_blocks({.scores = scores,
               .out = out,
               .rows = {.request_tokens = 2, .prefix_lens = integers({7 * 128 - 1})},
               .selection = {.topk = 8}});
  EXPECT_EQ(values_of(out), (Values{6, 1, 5, 3, 4, 0, 2, -1, 7, 1, 5, 3, 4, 6, 0, 2}));
}

// The state is one number. Each token halves it, and then moves it half of the way to v.
TEST_P(Smoke, DeltaRule) {
  const Tensor state = filled({1, 1, 1, 1}, 8);
  DeltaRuleArgs args{.q = filled({1, 2, 1, 1}, 3),
                     .k = filled({1, 2, 1, 1}, 1),
                     .v = rows({1, 2, 1, 1}, {8, -1}),
                     .g = filled({1, 2, 1}, -ln2),
                     .beta = filled({1, 2, 1}, 0.5),
                     .out = poisoned({1, 2, 1, 1})};
  args.initial_state = args.final_state = state;
  delta_rule(args);
  expect_rows(args.out, {18, 3});
  expect_rows(state, {1});
}

}  // namespace
}  // namespace foveal::test
