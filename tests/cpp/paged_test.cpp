#include <algorithm>
#include <cmath>
#include <cstdint>
#include <functional>
#include <vector>

#include "paged_fixtures.h"
#include "paged_reference.h"
#include "reference.h"

namespace foveal::test {
namespace {

Tensor row_of(const Tensor& tensor, const Index& row) {
  return selected(selected(tensor, 0, row[0]), 0, row[1]);
}

class Paged : public InstructionSetTest {
 protected:
  static void check(const PagedAttentionArgs& args) {
    const Expected expected = reference_paged_attention(args);
    paged_attention(args);
    EXPECT_LE(error_of(args.out, expected.out), error_bound(args.out.dtype));
    EXPECT_LE(error_of(present(args.lse), expected.lse), error_bound(DType::float32));
  }

  // Groups for the kernel of few rows and for that of many, each with and without lists. The lists
  // have repeats, gaps and blocks after their tokens.
  void check_with(const std::function<void(PagedAttentionArgs&)>& change, PagedShape shape = {}) {
    for (const std::int64_t group : {2, 13}) {
      for (const bool listed : {false, true}) {
        SCOPED_TRACE(testing::Message() << "group " << group << ", listed " << listed);
        shape.heads = group * shape.kv_heads;
        PagedAttentionArgs args = arrays.make_paged(shape);
        if (listed) args.blocks = uniform_integers({args.q.shape[0], shape.kv_heads, 4}, -1, 2);
        change(args);
        check(args);
      }
    }
  }

  // Lists are checked against the call's own scores, so that rounding cannot reorder them.
  static void check(const SelectBlocksArgs& args) {
    select_blocks(args);
    for (const Index& row : indices_of(selected(args.index_q, 2, 0))) {
      const std::vector<double> expected = reference_scores(args, row[0], row[1]);
      const std::vector<double> written = values_of(row_of(present(args.scores), row));
      const std::vector<double> scores(written.begin(), written.begin() + std::ssize(expected));
      for (std::size_t block = 0; block < written.size(); ++block) {
        if (block < expected.size()) {
          EXPECT_NEAR(written[block], expected[block], 1e-5);
        } else {
          EXPECT_TRUE(std::isnan(written[block]));
        }
      }
      EXPECT_EQ(values_of(row_of(present(args.out), row)), reference_list(scores, args.selection));
    }
  }

  PagedArrays arrays;
};
FOVEAL_FOR_EACH_INSTRUCTION_SET(Paged);

TEST_P(Paged, AnyPageSize) {
  for (const std::int64_t page_size : {1, 16, 256}) {
    check(arrays.make_paged({.rows = {1, 0, 30, 3, 2},
                             .keys = {2100, 9, 70, 1, 0},
                             .page_size = page_size,
                             .heads = 2,
                             .kv_heads = 1,
                             .head_dim = 24,
                             .dtype = DType::bfloat16}));
  }
}

TEST_P(Paged, WindowSoftcapAndSinks) {
  check_with(
      [&](PagedAttentionArgs& args) {
        args.window = {.left = 100};
        args.softcap = 2;
        args.scale = 0.7F;
        args.sinks = gaussian({args.q.shape[1]});
      },
      {.rows = {2, 1, 1}, .keys = {300, 130, 0}, .padding = 2});
}

TEST_P(Paged, AGroupLargerThanATask) {
  PagedAttentionArgs args =
      arrays.make_paged({.rows = {2}, .keys = {130}, .heads = 200, .kv_heads = 1});
  args.blocks = filled({2, 1, 1}, 1, DType::int32);
  check(args);
}

TEST_P(Paged, Fp8ScalesAlongAnyAxes) {
  for (const int axes : {0, 1, 2, 4, 7}) {
    const DType cache_dtype = axes % 2 == 0 ? DType::float8_e5m2 : DType::float8_e4m3;
    check_with(
        [&](PagedAttentionArgs& args) {
          Index shape{1, 1, 1, 1};
          for (int axis = 0; axis < 3; ++axis) {
            if ((axes >> axis & 1) != 0) shape[axis] = args.k_cache.shape[axis];
          }
          args.k_scale = gaussian(shape);
          args.v_scale = gaussian(shape);
          if (axes != 7) return;
          for (const Index& slot : indices_of(*args.k_scale)) {
            if (!std::isnan(get(args.k_cache, slot))) continue;
            set(*args.k_scale, slot, kNaN);
            set(*args.v_scale, slot, kNaN);
          }
        },
        {.cache_dtype = cache_dtype});
  }
}

TEST_P(Paged, PrefixesPlaceTheRows) {
  check_with([&](PagedAttentionArgs& args) { args.rows.prefix_lens = integers({127, 300}); });
}

TEST_P(Paged, EntriesPastTheLiveCountAreNotRead) {
  check_with([&](PagedAttentionArgs& args) {
    if (!args.blocks) return;
    args.stop_at_live_count = true;
    fill(sliced(*args.blocks, 2, 0, 2), 1);
    fill(selected(*args.blocks, 2, 2), 0);
    fill(selected(*args.blocks, 2, 3), 1e9);
  });
}

TEST_P(Paged, PagesThatAreNotReadNeedNoEntry) {
  check_with([&](PagedAttentionArgs& args) {
    if (args.blocks) {
      fill(*args.blocks, 1);
    } else {
      args.window = {.left = 1};
    }
    fill(selected(args.block_table, 1, 0), -1);
  });
}

TEST_P(Paged, PaddingCanBeKept) {
  PagedAttentionArgs args = arrays.make_paged({.padding = 2});
  std::vector<double> expected = reference_paged_attention(args).out;
  expected.resize(expected.size() / 5 * 3);
  const Tensor padding = sliced(args.out, 0, 3, 2);
  fill(padding, 7);
  args.keep_padding = true;
  paged_attention(args);
  EXPECT_LE(error_of(sliced(args.out, 0, 0, 3), expected), error_bound(DType::float32));
  EXPECT_EQ(std::ranges::count(values_of(padding), 7), 2 * 4 * 16);
}

TEST_P(Paged, RequestsOfEqualRowsNeedNoOffsets) {
  PagedAttentionArgs args = arrays.make_paged({.rows = {3, 3}});
  const Expected expected = reference_paged_attention(args);
  args.rows = {.request_tokens = 3};
  paged_attention(args);
  EXPECT_LE(error_of(args.out, expected.out), error_bound(DType::float32));
}

TEST_P(Paged, SelectsBlocks) {
  check(arrays.make_select({.rows = {1, 70, 0, 2, 3},
                            .keys = {4300, 300, 5, 0, 2},
                            .heads = 3,
                            .kv_heads = 1,
                            .head_dim = 8,
                            .dtype = DType::float16,
                            .padding = 1},
                           {.topk = 6, .init_blocks = 1, .local_blocks = 2}));
  SelectBlocksArgs args = arrays.make_select({.head_dim = 40}, {.topk = 1, .local_blocks = 0});
  args.rows.prefix_lens = integers({127, 300});
  check(args);
}

TEST_P(Paged, ScoresAloneCanBeForced) {
  SelectBlocksArgs args = arrays.make_select({.rows = {1}, .keys = {600}}, {.init_blocks = 2});
  args.out.reset();
  args.force_scores = true;
  select_blocks(args);
  const std::vector<double> written =
      values_of(sliced(row_of(present(args.scores), {0, 3}), 0, 0, 5));
  EXPECT_EQ(written, with_forcing(written, args.selection));
  EXPECT_NEAR(written[2], reference_scores(args, 0, 3)[2], 1e-5);
}

TEST_P(Paged, OneNanKeyPutsItsBlockLast) {
  const SelectBlocksArgs args = arrays.make_select({.rows = {1}, .keys = {600}}, {.topk = 5});
  set(args.index_cache, place_of(args.index_cache, args.block_table, 0, 2 * kBlockKeys + 37), kNaN);
  select_blocks(args);
  EXPECT_TRUE(std::isnan(get(present(args.scores), {0, 0, 2})));
  EXPECT_EQ(values_of(selected(present(args.out), 2, 4)), std::vector<double>(4, 2));
}

TEST_P(Paged, RanksGivenScores) {
  const std::vector<double> given{kNaN, 2, -kInf, -0.0, 0, 2, -5, 9};
  const Tensor scores = poisoned({2, 1, 8});
  for (const Index& index : indices_of(scores)) set(scores, index, given[index[2]]);
  const std::vector<double> before = values_of(sliced(scores, 2, 1, 7));
  const Tensor out = filled({2, 1, 8}, -7, DType::int32);
  rank_blocks({.scores = scores,
               .out = out,
               .rows = {.request_tokens = 2, .prefix_lens = integers({7 * kBlockKeys - 1})},
               .selection = {.topk = 8}});
  EXPECT_EQ(values_of(out), (std::vector<double>{6, 1, 5, 3, 4, 0, 2, -1, 7, 1, 5, 3, 4, 6, 0, 2}));
  EXPECT_EQ(values_of(sliced(scores, 2, 1, 7)), before);
}

class LongContext : public testing::Test, protected Arrays {};

TEST_F(LongContext, MoreScoresThanTheScratchHoldsGiveTheSameLists) {
  constexpr std::int64_t kTokens = 300;
  constexpr std::int64_t kBlocks = 1000;
  SelectBlocksArgs args{.index_q = gaussian({kTokens, 8, 8}),
                        .index_cache = gaussian({200, kBlockKeys, 8}),
                        .block_table = uniform_integers({1, kBlocks}, 0, 199),
                        .seq_lens = integers({kBlocks * kBlockKeys}),
                        .rows = {.request_tokens = kTokens},
                        .selection = {.topk = 8},
                        .out = filled({kTokens, 8, 8}, -7, DType::int32)};
  select_blocks(args);
  const std::vector<double> together = values_of(sliced(*args.out, 0, kTokens - 60, 60));
  args.index_q = sliced(args.index_q, 0, kTokens - 60, 60);
  args.rows.request_tokens = 60;
  args.out = filled({60, 8, 8}, -8, DType::int32);
  select_blocks(args);
  EXPECT_EQ(values_of(*args.out), together);
}

// Slot 11 gets the first token and slot 4 the last. `scale` gives a row's scale in the cache.
void expect_appended(const Tensor& x, const Tensor& cache,
                     const std::function<float(Index)>& scale) {
  for (const Index& at : indices_of(cache)) {
    const std::int64_t slot = at[0] * cache.shape[1] + at[1];
    double expected = 5;
    if (slot == 11 || slot == 4) {
      const auto element = static_cast<float>(get(x, {slot == 11 ? 0 : 2, at[2], at[3]}));
      expected = rounded(element / scale(at), cache.dtype);
    }
    ASSERT_EQ(get(cache, at), expected) << "slot " << slot;
  }
}

TEST_P(Paged, AppendsCopies) {
  const AppendKvArgs args = arrays.make_append({11, -1, 4}, DType::bfloat16, DType::bfloat16);
  append_kv(args);
  expect_appended(args.k, args.k_cache, [](const Index&) { return 1.0F; });
  expect_appended(args.v, args.v_cache, [](const Index&) { return 1.0F; });
}

TEST_P(Paged, AppendsWithGivenAndFoundScales) {
  AppendKvArgs args = arrays.make_append({11, -1, 4}, DType::float16, DType::float8_e4m3);
  const Tensor found = filled({3, 4, 2, 1}, -1);
  args.k_scale = filled({}, 0.3);
  args.v_scale = found;
  args.find_v_scale = true;
  append_kv(args);
  expect_appended(args.k, args.k_cache, [](const Index&) { return 0.3F; });
  expect_appended(args.v, args.v_cache,
                  [&](const Index& at) { return static_cast<float>(get(found, at)); });
  const auto [least, most] = std::ranges::minmax(values_of(row_of(args.v, {2, 1})));
  EXPECT_EQ(get(found, {1, 0, 1, 0}), static_cast<float>(std::max(-least, most)) / 448);
  EXPECT_EQ(std::ranges::count(values_of(found), -1), 20);
}

}  // namespace
}  // namespace foveal::test
