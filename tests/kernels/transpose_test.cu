#include "kernels/common/fp8/sm90/transpose.h"

#include <algorithm>
#include <cstdint>
#include <random>
#include <vector>

#include "arch/runtime.h"
#include "core/attention_problem.h"
#include "core/half.h"
#include "device.h"

namespace foveal::testing {
namespace {

using Transpose = KernelTest;
using Bytes = std::vector<std::uint8_t>;
using Indices = std::vector<std::int32_t>;

struct Case {
  int batch = 2;
  int tokens = 0;
  int heads = 3;
  int value_dim = 0;
  int padded_dim = value_dim;
  int margin_groups = 0;
  Indices offsets{};
  Indices lengths{};
  int block_keys = 0;
  Indices block_sizes{};

  [[nodiscard]] bool packed() const { return !offsets.empty(); }

  // Rows have gaps between them, and heads are the outermost axis.
  [[nodiscard]] Strides strides() const {
    const std::int64_t token = value_dim + 16;
    return {token * tokens, token, token * tokens * (packed() ? 1 : batch)};
  }

  [[nodiscard]] TokenRange keys(int sequence) const {
    TokenRange range =
        packed() ? TokenRange{offsets[sequence], offsets[sequence + 1] - offsets[sequence]}
                 : TokenRange{0, tokens};
    if (!lengths.empty()) range.count = std::min(range.count, lengths[sequence]);
    return range;
  }

  [[nodiscard]] bool is_padding(int key) const {
    return block_keys > 0 && key % block_keys >= block_sizes[key / block_keys];
  }
};

struct Result {
  Bytes v;
  AttentionProblem problem{};
  gpu::TransposedValues layout{};
  Bytes bytes{};
};

Result transpose(const Case& it) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): tests repeat
  const int size = static_cast<int>(it.strides().head) * it.heads;
  Result result{tabulate<std::uint8_t>(size + 4096, [&](int i) {
    return i < size && i % it.strides().token < it.value_dim ? 1 + random() % 254 : 0xFF;
  })};
  const DeviceArray<std::uint8_t> v(result.v);
  std::vector<DeviceArray<std::int32_t>> arrays;
  const auto upload = [&](const Indices& indices) {
    if (indices.empty()) return IndexVector{};
    return IndexVector{.narrow = arrays.emplace_back(indices).data(), .stride = 1};
  };
  AttentionProblem& problem = result.problem;
  problem.batch = it.batch;
  problem.kv_tokens = it.tokens;
  problem.kv_heads = it.heads;
  problem.value_dim = it.value_dim;
  problem.v = {v.data(), E4M3::kDType, it.strides()};
  problem.cu_seqlens_k = upload(it.offsets);
  problem.kv_lens = upload(it.lengths);
  problem.blocks.block_rows = problem.blocks.block_keys = it.block_keys;
  problem.blocks.columns = static_cast<int>(it.block_sizes.size());
  problem.blocks.key_sizes = upload(it.block_sizes);

  const DeviceArray<std::uint32_t> counter(2, 77);
  Scratch scratch;
  result.layout = gpu::transpose_values(problem, it.padded_dim, it.margin_groups, scratch.context(),
                                        counter.data());
  synchronize();
  EXPECT_EQ(counter.read(), (std::vector<std::uint32_t>{0, 77}));
  const std::int64_t groups =
      it.margin_groups + result.layout.batch_stride * (it.packed() ? 1 : it.batch);
  result.bytes.resize(groups * it.padded_dim * 16);
  arch::copy_to_host(result.bytes.data(), result.layout.data, result.bytes.size(), nullptr);
  return result;
}

void check(const Case& it) {
  constexpr int kKeyOfByte[16] = {0, 1, 8, 9, 2, 3, 10, 11, 4, 5, 12, 13, 6, 7, 14, 15};
  const Result result = transpose(it);
  Bytes expected(result.bytes.size(), 0);
  for (int slice = 0; slice < it.batch * it.heads; ++slice) {
    const int sequence_idx = slice / it.heads;
    const int head = slice % it.heads;
    const Sequence sequence{.kv_batch = it.packed() ? 0 : sequence_idx,
                            .keys = it.keys(sequence_idx)};
    const std::int64_t first =
        result.layout.first_group(result.problem, sequence_idx, sequence, head);
    ASSERT_GE(first, it.margin_groups);
    for (int place = 0; place < sequence.keys.count + 15; ++place) {
      const int key = place / 16 * 16 + kKeyOfByte[place % 16];
      if (key >= sequence.keys.count || it.is_padding(key)) continue;
      const std::int64_t row =
          it.strides().offset(sequence.kv_batch, sequence.keys.first + key, head);
      for (int channel = 0; channel < it.value_dim; ++channel) {
        std::uint8_t& byte =
            expected.at(((first + place / 16) * it.padded_dim + channel) * 16 + place % 16);
        ASSERT_EQ(byte, 0) << "two sequences share a group";
        byte = result.v[row + channel];
      }
    }
  }
  EXPECT_EQ(count_differences(result.bytes, expected), 0);
}

TEST_F(Transpose, HeadSizes) {
  check({.tokens = 64, .value_dim = 128});
  check({.tokens = 37, .value_dim = 48, .padded_dim = 64, .margin_groups = 3});
  check({.tokens = 83, .value_dim = 96});
  check({.batch = 1, .tokens = 17, .value_dim = 256, .margin_groups = 16});
}

TEST_F(Transpose, NoKeys) { check({.value_dim = 16, .margin_groups = 1}); }

TEST_F(Transpose, Lengths) {
  check({.batch = 4, .tokens = 50, .value_dim = 32, .lengths = {0, 16, 21, 99}});
}

TEST_F(Transpose, PackedSequences) {
  Case packed{.batch = 6,
              .tokens = 100,
              .value_dim = 64,
              .margin_groups = 2,
              .offsets = {19, 20, 20, 47, 64, 80, 97}};
  check(packed);
  packed.lengths = {1, 1, 9, 17, 0, 16};
  check(packed);
  check({.batch = 3, .tokens = 15, .value_dim = 16, .offsets = {0, 1, 2, 15}});
}

TEST_F(Transpose, PaddedBlocks) {
  check({.tokens = 90,
         .value_dim = 16,
         .lengths = {90, 43},
         .block_keys = 40,
         .block_sizes = {7, 99, 4}});
  check({.tokens = 19, .value_dim = 16, .block_keys = 3, .block_sizes = {3, 0, 1, -5, 2, 2, 3}});
}

// The bytes after V's rows and in fresh scratch memory are 0xFF, which V never holds.
TEST_F(Transpose, BadOffsetsStillFillTheResultFromV) {
  const Result result = transpose(
      {.batch = 5, .tokens = 40, .value_dim = 16, .offsets = {-7, 35, 3, 1 << 30, 20, 41}});
  EXPECT_EQ(std::ranges::count(result.bytes, 0xFF), 0);
}

}  // namespace
}  // namespace foveal::testing
