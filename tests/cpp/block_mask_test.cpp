#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <vector>

#include "attention_fixtures.h"
#include "reference.h"

namespace foveal::test {
namespace {

struct Block {
  std::int64_t rows;
  std::int64_t keys;
};

// Rows of blocks that share a task, that have one each, and that need several.
constexpr std::array<Block, 7> kBlocks{
    {{1, 1}, {3, 2}, {4, 16}, {16, 7}, {37, 1}, {64, 64}, {128, 100}}};
constexpr Shape kShape{.queries = 140, .keys = 150, .head_dim = 8};

class BlockMasks : public AttentionTest {
 protected:
  static std::int64_t blocks_over(const Tensor& tokens, std::int64_t size) {
    return (tokens.shape[1] + size - 1) / size;
  }

  // One block in `one_in` is present.
  BlockMask map_for(const AttentionArgs& args, Block block, int one_in, Index shape = {1, 1}) {
    shape.insert(shape.end(), {blocks_over(args.q, block.rows), blocks_over(args.k, block.keys)});
    return {block.rows, block.keys, uniform_integers(shape, 2 - one_in, 1, DType::boolean)};
  }

  // Rows are unsorted and of unequal lengths, with repeats and padding. Some are empty.
  BlockMask bsr_for(const AttentionArgs& args, Block block) {
    const std::int64_t columns = blocks_over(args.k, block.keys);
    Index offsets{1};
    const Index rows{blocks_over(args.q, block.rows)};
    for (const double length : values_of(uniform_integers(rows, 0, columns + 3))) {
      offsets.push_back(offsets.back() + static_cast<std::int64_t>(length));
    }
    return {.block_rows = block.rows,
            .block_keys = block.keys,
            .indices = flipped(uniform_integers({offsets.back() + 1}, -1, columns - 1), 0),
            .indptr = integers(offsets, DType::int64)};
  }

  // First puts NaN in every key that the mask shows to no query.
  void check_under(AttentionArgs args, const BlockMask& mask) {
    SCOPED_TRACE(testing::Message() << "blocks of " << mask.block_rows << " x " << mask.block_keys);
    const std::int64_t keys = args.k.shape[1];
    std::vector<bool> seen(keys);
    for (const Index& row : indices_of(selected(args.q, 3, 0))) {
      const std::vector<bool> visible = keys_in_blocks(mask, row[0], row[2], row[1], keys);
      for (std::int64_t key = 0; key < keys; ++key) seen[key] = seen[key] || visible[key];
    }
    for (std::int64_t key = 0; key < keys; ++key) {
      if (!seen[key]) poison_keys(args, key, 1);
    }
    args.block_mask = mask;
    check(args);
  }
};
FOVEAL_FOR_EACH_INSTRUCTION_SET(BlockMasks);

TEST_P(BlockMasks, MapsOfEveryBlockSizeAndDensity) {
  for (const Block block : kBlocks) {
    for (const int one_in : {1, 2, 40}) {
      const AttentionArgs args = make_args(kShape);
      check_under(args, map_for(args, block, one_in));
    }
  }
}

TEST_P(BlockMasks, APatternForEachBatchEntryOrHead) {
  for (const Block block : {Block{1, 1}, {5, 9}, {64, 32}}) {
    for (const Index& shape : {Index{2, 1}, {1, 4}, {2, 4}}) {
      const AttentionArgs args = make_args(kShape);
      BlockMask mask = map_for(args, block, 2, shape);
      mask.keep = flipped(flipped(mask.keep.value_or(Tensor{}), 3), 1);
      check_under(args, mask);
    }
  }
}

TEST_P(BlockMasks, ListsMayRepeatAndPadAndAreReadOnlyUpToTheirCounts) {
  for (const Block block : kBlocks) {
    const AttentionArgs args = make_args(kShape);
    const std::int64_t rows = blocks_over(args.q, block.rows);
    const std::int64_t columns = blocks_over(args.k, block.keys);
    const Tensor lists = transposed(uniform_integers({2, 1, 4, rows}, -1, columns - 1), 2, 3);
    check_under(args, {.block_rows = block.rows, .block_keys = block.keys, .indices = lists});

    fill(sliced(lists, 3, 3, 1), INT32_MAX);
    check_under(args, {.block_rows = block.rows,
                       .block_keys = block.keys,
                       .indices = lists,
                       .counts = uniform_integers({1, 4, rows}, 0, 3, DType::int64)});
  }
}

TEST_P(BlockMasks, BsrJoinsTheInnerMasksOfARepeatedBlock) {
  for (const Block block : kBlocks) {
    const AttentionArgs args = make_args(kShape);
    BlockMask mask = bsr_for(args, block);
    check_under(args, mask);
    const Index shape{mask.indices.value_or(Tensor{}).shape[0], block.keys, block.rows};
    mask.inner = transposed(uniform_integers(shape, -1, 1, DType::boolean), 1, 2);
    check_under(args, mask);
  }
}

TEST_P(BlockMasks, PaddedKeysMayHoldNaN) {
  for (const Block block : kBlocks) {
    const AttentionArgs args = make_args(kShape);
    BlockMask mask = bsr_for(args, block);
    mask.kv_block_sizes = uniform_integers({blocks_over(args.k, block.keys)}, 0, block.keys);
    check_under(args, mask);
  }
}

TEST_P(BlockMasks, WindowsUseTruePositions) {
  for (const Block block : kBlocks) {
    for (const Window window : {Window{-1, 0}, {0, 0}, {33, 5}}) {
      AttentionArgs args = make_args(kShape);
      args.window = window;
      if (window.left > 0) args.q_offset = -20;
      check_under(args, bsr_for(args, block));
    }
  }
}

TEST_P(BlockMasks, WithEveryOtherOption) {
  for (const DType dtype : {DType::float16, DType::bfloat16, DType::float8_e4m3}) {
    for (const Block block : {Block{1, 1}, {4, 4}, {64, 64}}) {
      AttentionArgs args = make_args({.queries = 70, .keys = 150, .value_dim = 24, .dtype = dtype});
      args.causal = true;
      args.scale = 0.4F;
      args.softcap = 2;
      args.sinks = gaussian({4});
      args.q_lens = integers({61, 2});
      args.kv_lens = integers({131, 70});
      fill(sliced(args.q, 1, 61, 9), kNaN);
      poison_keys(args, 131, 19);
      check_under(args, map_for(args, block, 2));
    }
  }
}

TEST_P(BlockMasks, AGroupOfHeadsMayStraddleTasks) {
  for (const auto& [queries, heads] : {std::pair{70, 7}, {3, 200}}) {
    const AttentionArgs args = make_args({1, queries, 40, heads, 1, 8});
    BlockMask mask{.block_rows = queries,
                   .block_keys = 16,
                   .indices = integers({2, 0}),
                   .indptr = integers({0, 2})};
    mask.inner = gaussian({2, queries, 16}, DType::boolean);
    check_under(args, mask);
  }
}

TEST_P(BlockMasks, ManyHeadsShareOnePatternOfSmallBlocks) {
  for (const int one_in : {2, 40}) {
    AttentionArgs args = make_args({3, 200, 50, 12, 6, 8, 8, DType::float8_e4m3});
    args.k_scale = gaussian({3, 1, 6, 1});
    args.scale = 0.1F;
    check_under(args, map_for(args, {2, 1}, one_in, {3, 1}));
  }
}

TEST_P(BlockMasks, LongListsOfKeys) {
  for (const Block block : {Block{1, 1}, {20, 64}}) {
    const AttentionArgs args = make_args({1, 20, 12000, 1, 1, 8});
    check_under(args, map_for(args, block, 2));
  }
}

TEST_P(BlockMasks, NoBlocksOrNoKeysGiveZeroAndMinusInfinity) {
  check_under(make_args(),
              {.block_rows = 2, .indices = integers({}), .indptr = integers({0, 0, 0, 0})});
  AttentionArgs no_keys = make_args({.keys = 0});
  no_keys.block_mask = map_for(no_keys, {2, 2}, 1);
  check(no_keys);
}

TEST_P(BlockMasks, ABlockMayBeLargerThanTheSequence) {
  check_under(make_args(kShape), {1LL << 40, 1LL << 40, filled({1, 1, 1, 1}, 1, DType::boolean)});
}

// Nearly equal rows share their keys, and a mask tells them apart.
TEST_P(BlockMasks, NaNReachesExactlyTheRowsThatSelectIt) {
  for (const std::int64_t queries : kQueryCounts) {
    for (const auto poisoned_input : {&AttentionArgs::k, &AttentionArgs::v}) {
      AttentionArgs args = make_args({.queries = queries, .keys = 70});
      const Tensor keep = filled({1, 1, queries, 70}, 1, DType::boolean);
      fill(sliced(keep, 3, 9, 1), 0);
      set(keep, {0, 0, 1, 9}, 1);
      args.block_mask = {1, 1, keep};
      fill(sliced(args.*poisoned_input, 1, 9, 1), kNaN);
      fill(args.out, 0);
      attention(args);
      for (const Index& index : indices_of(args.out)) {
        ASSERT_EQ(std::isnan(get(args.out, index)), index[1] == 1);
      }
    }
  }
}

// A plan or a mask of Lq x Lk elements would not fit in memory.
TEST_P(BlockMasks, WorkAndMemoryFollowTheBlocksPresent) {
  constexpr std::int64_t kQueries = 1 << 14;
  constexpr std::int64_t kKeys = 1 << 23;
  AttentionArgs args = make_args({1, kQueries, 1, 1, 1, 8});
  const Expected one_key = reference_attention(args);
  for (Tensor* tensor : {&args.k, &args.v}) {
    tensor->shape[1] = kKeys;
    tensor->strides[1] = 0;
  }
  args.block_mask = {.block_rows = 1,
                     .block_keys = 1,
                     .indices = uniform_integers({1, 1, kQueries, 3}, 0, kKeys - 1)};
  attention(args);
  EXPECT_LE(error_of(args.out, one_key.out), error_bound(DType::float32));
}

}  // namespace
}  // namespace foveal::test
