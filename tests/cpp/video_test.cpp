#include <algorithm>
#include <cmath>
#include <cstdint>
#include <functional>
#include <vector>

#include "fixtures.h"
#include "reference.h"
#include "video_reference.h"

namespace foveal::test {
namespace {

using VideoArgs = VideoSparseAttentionArgs;

// Its eight tiles of 4 x 4 x 4 have eight sizes.
constexpr VideoShape kGrid{5, 6, 7};

class Video : public InstructionSetTest {
 protected:
  VideoArgs raster_args(const VideoShape& grid, Shape shape = {}) {
    shape.queries = shape.keys = grid[0] * grid[1] * grid[2];
    const AttentionArgs args = make_args(shape);
    return {args.q, args.k, args.v, args.out, grid};
  }

  // Tiles of 64 tokens. The padding of k and v is NaN.
  VideoArgs padded_args(const Index& query_sizes, const Index& key_sizes, Shape shape = {}) {
    shape.queries = 64 * std::ssize(query_sizes);
    shape.keys = 64 * std::ssize(key_sizes);
    const AttentionArgs args = make_args(shape);
    for (std::int64_t tile = 0; tile < std::ssize(key_sizes); ++tile) {
      for (const Tensor& tensor : {args.k, args.v}) {
        fill(sliced(tensor, 1, 64 * tile + key_sizes[tile], 64 - key_sizes[tile]), kNaN);
      }
    }
    return {.q = args.q,
            .k = args.k,
            .v = args.v,
            .out = args.out,
            .q_block_sizes = integers(query_sizes),
            .kv_block_sizes =
                flipped(integers({key_sizes.rbegin(), key_sizes.rend()}, DType::int64), 0)};
  }

  static void check(const VideoArgs& args) {
    const ExpectedVideo expected = reference_video(args);
    fill(args.out, kNaN);
    video_sparse_attention(args);
    EXPECT_LE(error_of(args.out, expected.out), error_bound(args.out.dtype));
    if (args.selected) {
      EXPECT_EQ(values_of(*args.selected), expected.selected);
    }
  }

  Tensor select(VideoArgs& args, std::int64_t query_tiles, std::int64_t topk) {
    args.topk = topk;
    args.selected = filled({args.q.shape[0], args.q.shape[2], query_tiles, topk}, -7, DType::int32);
    return *args.selected;
  }

  // The choice of a query tile whose mean is (1, 0, ...) among key tiles with these first channels.
  std::vector<double> choice_among(const std::vector<double>& dots, std::int64_t topk,
                                   DType dtype = DType::bfloat16) {
    VideoArgs args = padded_args({1}, Index(dots.size(), 1), {1, 0, 0, 1, 1, 8, 8, dtype});
    fill(args.q, 0);
    set(args.q, {0, 0, 0, 0}, 1);
    for (std::int64_t tile = 0; tile < std::ssize(dots); ++tile) {
      set(args.k, {0, 64 * tile, 0, 0}, dots[tile]);
    }
    const Tensor selected = select(args, 1, topk);
    video_sparse_attention(args);
    return values_of(selected);
  }
};
FOVEAL_FOR_EACH_INSTRUCTION_SET(Video);

TEST_P(Video, RasterOrderInEveryTypeAndTile) {
  for (const DType dtype : {DType::float32, DType::float16, DType::bfloat16}) {
    for (const auto& [tile, tiles] :
         {std::pair{VideoShape{4, 4, 4}, 18}, {{4, 4, 8}, 12}, {{4, 8, 8}, 8}, {{1, 2, 32}, 25}}) {
      SCOPED_TRACE(testing::Message() << tiles << " tiles, type " << static_cast<int>(dtype));
      VideoArgs args = raster_args({5, 9, 10}, {.batch = 1, .head_dim = 24, .dtype = dtype});
      args.tile = tile;
      args.gate = gaussian({1, 450, 4, 24}, dtype);
      select(args, tiles, 3);
      check(args);
    }
  }
}

TEST_P(Video, EveryCountOfTilesFromNoneToAll) {
  VideoArgs args = raster_args(kGrid, {.heads = 2, .head_dim = 8});
  for (std::int64_t topk = 0; topk <= 8; ++topk) {
    select(args, 8, topk);
    check(args);
  }
  args.topk = 1000;
  check(args);
}

TEST_P(Video, AllTilesAndAZeroGateGiveDenseAttention) {
  VideoArgs args = raster_args(kGrid, {.batch = 1, .heads = 2, .head_dim = 256});
  args.topk = 8;
  args.gate = filled({1, 1, 1, 256}, 0);
  video_sparse_attention(args);
  const Expected dense = reference_attention({args.q, args.k, args.v, args.out});
  EXPECT_LE(error_of(args.out, dense.out), error_bound(DType::float32));
}

TEST_P(Video, PaddedTilesMayBeEmptyAndUnequalInNumber) {
  for (const DType dtype : {DType::float32, DType::bfloat16}) {
    VideoArgs args = padded_args({64, 0, 17}, {40, 0, 64, 1, 16}, {.dtype = dtype});
    for (const std::int64_t topk : {2, 5}) {
      select(args, 3, topk);
      check(args);
    }
  }
  VideoArgs no_keys = padded_args({9}, {0, 0});
  select(no_keys, 1, 1);
  check(no_keys);
}

TEST_P(Video, NaNInAPaddedQueryStaysInItsRow) {
  VideoArgs args = padded_args({50}, {64, 30});
  args.topk = 1;
  fill(sliced(args.q, 1, 50, 14), kNaN);
  fill(args.out, 0);
  video_sparse_attention(args);
  for (const Index& at : indices_of(args.out))
    ASSERT_EQ(std::isnan(get(args.out, at)), at[1] >= 50);
}

TEST_P(Video, TheCallersBlocksMayRepeatAndPad) {
  for (const Index& shape : {Index{2, 4, 8, 5}, {1, 1, 8, 1}, {2, 1, 8, 0}}) {
    VideoArgs args = raster_args(kGrid);
    args.blocks = uniform_integers(shape, -2, 7, DType::int64);
    check(args);
  }
}

TEST_P(Video, AnyOuterStrides) {
  VideoArgs args = raster_args(kGrid);
  args.q = transposed(gaussian({2, 4, 210, 16}), 1, 2);
  args.k = flipped(sliced(gaussian({2, 210, 2, 19}), 3, 1, 16), 1);
  args.v.strides[0] = 0;
  args.out = flipped(sliced(poisoned({2, 210, 4, 21}), 3, 3, 16), 2);
  args.gate = gaussian({2, 1, 4, 16});
  args.topk = 3;
  args.selected = transposed(filled({2, 8, 4, 3}, -7, DType::int32), 1, 2);
  check(args);
}

TEST_P(Video, ManyTilesAreChosenWithTheSameRoundings) {
  for (const DType dtype : {DType::float16, DType::bfloat16}) {
    const Tensor sizes = uniform_integers({200}, 1, 7);
    const std::vector<double> values = values_of(sizes);
    VideoArgs args =
        padded_args(Index(5, 3), {values.begin(), values.end()}, {1, 0, 0, 4, 1, 8, 8, dtype});
    select(args, 5, 30);
    check(args);
  }
}

TEST_P(Video, TiesGoToTheLowerTileAndNaNRanksLowest) {
  using Tiles = std::vector<double>;
  EXPECT_EQ(choice_among({1, 0, 0, 0, -1.5}, 2), (Tiles{0, 1}));
  EXPECT_EQ(choice_among({kNaN, -kInf, kNaN, -3, kInf}, 3), (Tiles{1, 3, 4}));
  EXPECT_EQ(choice_among({kNaN, kNaN, kNaN, 0}, 2), (Tiles{0, 3}));
  // The first score rounds to -0.
  EXPECT_EQ(choice_among({-0x1p-24, 0}, 1, DType::float16), (Tiles{0}));
  // Over sqrt(8), these neighbours round to one score in bf16, and to two in fp16.
  EXPECT_EQ(choice_among({1.453125, 1.4609375}, 1), (Tiles{0}));
  EXPECT_EQ(choice_among({1.453125, 1.4609375}, 1, DType::float16), (Tiles{1}));
}

TEST_P(Video, ErrorsLeaveTheOutputAlone) {
  const auto expect = [&](VideoArgs args, const std::function<void(VideoArgs&)>& change,
                          std::initializer_list<const char*> phrases) {
    args.topk = 1;
    change(args);
    expect_error([&] { video_sparse_attention(args); }, ErrorKind::value, phrases);
    for (const double value : values_of(args.out)) ASSERT_TRUE(std::isnan(value));
  };
  const VideoArgs raster = raster_args(kGrid);
  expect(raster, [](auto& a) { a.grid = {5, 6, 8}; }, {"grid is [5, 6, 8]", "210 tokens"});
  expect(raster, [](auto& a) { a.tile = {4, 4, 3}; }, {"tile is [4, 4, 3]", "64, 128 or 256"});
  expect(raster, [](auto& a) { a.topk = -1; }, {"topk is -1"});
  expect(raster, [](auto& a) { a.topk.reset(); }, {"neither topk nor blocks"});
  expect(raster, [&](auto& a) { a.gate = gaussian({2, 210, 3, 16}); }, {"gate has shape"});
  const auto list_a_ninth_tile = [&](VideoArgs& a) {
    a.topk.reset();
    a.blocks = filled({1, 1, 8, 1}, 8, DType::int32);
  };
  expect(raster, list_a_ninth_tile, {"blocks[0, 0, 0, 0] is 8", "below 8"});
  const VideoArgs padded = padded_args({64}, {64, 3});
  expect(padded, [&](auto& a) { a.q_block_sizes = integers({65}); }, {"q_block_sizes[0] is 65"});
  expect(padded, [&](auto& a) { a.kv_block_sizes = integers({3}); }, {"kv_block_sizes", "[2]"});
}

}  // namespace
}  // namespace foveal::test
