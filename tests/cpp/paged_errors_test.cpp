// Bad uses of what only the C++ API and the drop-ins offer. The Python tests cover the rest.
#include <algorithm>
#include <cmath>

#include "paged_fixtures.h"

namespace foveal::test {
namespace {

class PagedErrors : public testing::Test, protected PagedArrays {};

TEST_F(PagedErrors, Prefixes) {
  PagedAttentionArgs args = make_paged();
  const auto call = [&] { paged_attention(args); };
  args.rows.prefix_lens = integers({0});
  expect_error(call, ErrorKind::value, {"prefix_lens has shape [1]", "[2]"});
  args.rows.prefix_lens = integers({0, -1});
  expect_error(call, ErrorKind::value, {"prefix_lens[1] is -1", "0 to 384"});
  EXPECT_TRUE(std::ranges::all_of(values_of(args.out), [](double x) { return std::isnan(x); }));
}

TEST_F(PagedErrors, Scores) {
  SelectBlocksArgs args = make_select({}, {.topk = 2});
  const auto call = [&] { select_blocks(args); };
  args.scores = poisoned({3, 4, 1});
  expect_error(call, ErrorKind::value, {"seq_lens[0] is 200", "0 to 128", "scores"});
  args.scores = poisoned({3, 4, 0});
  expect_error(call, ErrorKind::value, {"columns in scores is 0"});
  args.scores = poisoned({4, 3, 2});
  expect_error(call, ErrorKind::value, {"scores has shape [4, 3, 2]", "[3, 4, 2]"});
  args.scores = args.index_q;
  expect_error(call, ErrorKind::value, {"scores overlaps index_q"});
  EXPECT_EQ(std::ranges::count(values_of(present(args.out)), -7), 3 * 4 * 2);
  args.out = args.scores = std::nullopt;
  expect_error(call, ErrorKind::value, {"out and scores are both absent"});
}

TEST_F(PagedErrors, Ranking) {
  RankBlocksArgs args{.scores = gaussian({2, 1, 3}),
                      .out = filled({2, 1, 2}, -7, DType::int32),
                      .rows = {.request_tokens = 2},
                      .selection = {.topk = 2}};
  const auto call = [&] { rank_blocks(args); };
  expect_error(call, ErrorKind::value, {"prefix_lens is absent"});
  args.rows.prefix_lens = integers({383});
  expect_error(call, ErrorKind::value, {"prefix_lens[0] is 383", "0 to 382", "scores"});
  EXPECT_EQ(std::ranges::count(values_of(args.out), -7), 4);
}

TEST_F(PagedErrors, ScalesToFind) {
  AppendKvArgs args = make_append({0}, DType::float32, DType::float8_e5m2);
  const auto call = [&] { append_kv(args); };
  args.find_v_scale = true;
  expect_error(call, ErrorKind::value, {"v_scale is absent"});
  args.v_scale = poisoned({3, 4, 1, 1});
  expect_error(call, ErrorKind::value, {"v_scale has shape [3, 4, 1, 1]", "[3, 4, 2, 1]"});
  args.k_scale = args.v_scale = poisoned({3, 4, 2, 1});
  expect_error(call, ErrorKind::value, {"v_scale overlaps k_scale"});
  EXPECT_EQ(std::ranges::count(values_of(args.k_cache), 5), 3 * 4 * 2 * 24);
}

}  // namespace
}  // namespace foveal::test
