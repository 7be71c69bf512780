// Prefill with lists against fp64, in what small calls of the API cannot reach: many passes, and
// other numbers of SMs.
#include <algorithm>
#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <random>
#include <set>
#include <vector>

#include "arch/sm80/min_magnitudes.cuh"
#include "core/paged_problem.h"
#include "device.h"
#include "foveal/context.h"
#include "foveal/tensor.h"
#include "kernels/common/target.h"
#include "kernels/paged/topk_prefill/launch.h"
#include "kernels/paged/topk_prefill/layout.h"

namespace foveal::testing {
namespace {

namespace topk_prefill = gpu::paged::topk_prefill;
using Bits = std::vector<std::uint16_t>;

// The parameter is `Target::sm90`.
class Listed : public KernelTest, public ::testing::WithParamInterface<bool> {};
INSTANTIATE_TEST_SUITE_P(BothKernels, Listed, ::testing::Bool());

constexpr int kWidth = 128;
constexpr int kKvHeads = 3;
constexpr int kGroup = 6;
constexpr int kHeads = kKvHeads * kGroup;
constexpr int kEntries = 5;
constexpr int kColumns = 4;
constexpr int kPages = 3 * kColumns;
constexpr int kTokens = 70;
constexpr int kShortRows = 4;
constexpr std::uint16_t kNan = 0xFFFF;
constexpr float kScale = 0.09F;

double value_of(std::uint16_t bits) { return std::bit_cast<float>(std::uint32_t{bits} << 16); }

// Two long requests, a short one between them, and a row of padding at each end.
struct Batch {
  std::vector<int> offsets{1, 41, 45, 69};
  std::vector<int> lengths{400, 200, 140};
  std::mt19937 random{1};  // NOLINT(bugprone-random-generator-seed): the test must repeat
  std::vector<int> table = tabulate<int>(kPages, [](int i) { return i * 5 % kPages; });
  std::vector<int> lists = tabulate<int>(kTokens * kKvHeads * kEntries, [&](int) {
    return static_cast<int>(random() % (kColumns + 2)) - 1;
  });
  Bits q = gaussian(kTokens * kHeads * kWidth);
  Bits k = cache();
  Bits v = cache();

  Bits gaussian(int count) {
    std::normal_distribution<float> normal;
    return tabulate<std::uint16_t>(
        count, [&](int) { return std::bit_cast<std::uint32_t>(normal(random)) >> 16; });
  }

  [[nodiscard]] int slot(int request, int key) const {
    const int page = table[request * kColumns + key / kListBlockKeys];
    return (page * kListBlockKeys + key % kListBlockKeys) * kKvHeads * kWidth;
  }

  Bits cache() {
    Bits values = gaussian(kPages * kListBlockKeys * kKvHeads * kWidth);
    for (int request = 0; request < 3; ++request) {
      for (int key = lengths[request]; key < kColumns * kListBlockKeys; ++key) {
        std::fill_n(&values[slot(request, key)], kKvHeads * kWidth, kNan);
      }
    }
    return values;
  }

  [[nodiscard]] std::vector<double> expected(int request, int token, int head) const {
    const int* const list = &lists[(token * kKvHeads + head / kGroup) * kEntries];
    const std::set<int> blocks(list, list + kEntries);
    std::vector<double> row(kWidth);
    double sum = 0;
    for (int key = 0; key <= lengths[request] - offsets[request + 1] + token; ++key) {
      if (!blocks.contains(key / kListBlockKeys)) continue;
      const int first = slot(request, key) + head / kGroup * kWidth;
      double score = 0;
      for (int i = 0; i < kWidth; ++i) {
        score += value_of(q[(token * kHeads + head) * kWidth + i]) * value_of(k[first + i]);
      }
      const double weight = std::exp(score * kScale);
      sum += weight;
      for (int i = 0; i < kWidth; ++i) row[i] += weight * value_of(v[first + i]);
    }
    for (double& value : row) value /= std::max(sum, std::numeric_limits<double>::min());
    return row;
  }

  [[nodiscard]] Bits attend(int num_sms, bool hopper, topk_prefill::Limits limits) const {
    limits.short_rows = kShortRows;
    const gpu::Target target{num_sms, 228 * 1024, hopper};
    const DeviceArray<int> indices[] = {DeviceArray(offsets), DeviceArray(lengths),
                                        DeviceArray(table), DeviceArray(lists)};
    const DeviceArray<std::uint16_t> tensors[] = {
        DeviceArray(q), DeviceArray(k), DeviceArray(v), {q.size(), kNan}};
    const auto vector = [&](int i) { return IndexVector{indices[i].data(), nullptr, 1}; };
    const auto rows = [&](int i, int heads) {
      return Rows{tensors[i].data(), DType::bfloat16,
                  RowsShape{1, kListBlockKeys, heads, kWidth}.contiguous_strides()};
    };
    const PagedProblem problem{
        .batch = {.requests = 3,
                  .tokens = kTokens,
                  .cu_seqlens_q = vector(0),
                  .seq_lens = vector(1),
                  .table = vector(2),
                  .table_stride = kColumns,
                  .table_columns = kColumns,
                  .pages = kPages,
                  .page_slots = Divisor(kListBlockKeys)},
        .heads = kHeads,
        .kv_heads = kKvHeads,
        .head_dim = kWidth,
        .value_dim = kWidth,
        .q = rows(0, kHeads),
        .k = {rows(1, kKvHeads)},
        .v = {rows(2, kKvHeads)},
        .lists = {vector(3), RowsShape{1, 0, kKvHeads, kEntries}.contiguous_strides(), kEntries},
        .outputs = {.out = rows(3, kHeads)},
        .options = {.scale = kScale, .window_right = 0}};
    Scratch scratch;
    const auto kernels =
        target.hopper ? topk_prefill::kSm90Kernels : topk_prefill::sm80_kernels(target);
    topk_prefill::launch_long(problem, kernels, target.num_sms, scratch.context(), limits);
    synchronize();
    return tensors[3].read();
  }
};

TEST_P(Listed, WritesTheLongRequestsAlone) {
  const Batch batch;
  const Bits out = batch.attend(3, GetParam(), {});
  double error = 0;
  double norm = 0;
  for (const int request : {0, 2}) {
    for (int row = batch.offsets[request] * kHeads; row < batch.offsets[request + 1] * kHeads;
         ++row) {
      const std::vector<double> expected = batch.expected(request, row / kHeads, row % kHeads);
      for (int i = 0; i < kWidth; ++i) {
        error += std::pow(value_of(out[row * kWidth + i]) - expected[i], 2);
        norm += std::pow(expected[i], 2);
      }
    }
  }
  EXPECT_LT(std::sqrt(error / norm), 2.5e-3);
  EXPECT_EQ(std::ranges::count(out, kNan), (2 + kShortRows) * kHeads * kWidth);
}

TEST_P(Listed, PassesAndSharesChangeNoBit) {
  const Batch batch;
  const Bits whole = batch.attend(1, GetParam(), {});
  constexpr std::int64_t kPackBytes = std::int64_t{2} * kGroup * kWidth;
  EXPECT_EQ(count_differences(batch.attend(29, GetParam(), {}), whole), 0);
  EXPECT_EQ(count_differences(
                batch.attend(2, GetParam(), {.query_bytes = kPackBytes * kTokens * 2}), whole),
            0);
  EXPECT_EQ(count_differences(batch.attend(3, GetParam(), {.scratch_bytes = 300'000}), whole), 0);
}

TEST_P(Listed, ANanAmongTheValuesSurvivesThePartialResults) {
  Batch batch;
  std::ranges::fill(batch.lists, 0);
  batch.v[batch.slot(0, 7) + 100] = kNan;
  const Bits out = batch.attend(2, GetParam(), {});
  const std::size_t first = std::size_t{kHeads} * kWidth * batch.offsets[0] + 100;
  EXPECT_TRUE(std::isnan(value_of(out[first])));
  EXPECT_FALSE(std::isnan(value_of(out[first + std::size_t{kGroup} * kWidth])));
}

FOVEAL_KERNEL(32, 1) void take_min_magnitudes(std::uint32_t* pairs) {
  pairs[0] = arch::min_magnitudes(pairs[0], pairs[1]);
}

using MinMagnitudes = KernelTest;

TEST_F(MinMagnitudes, IgnoresSignsAndOneNanAndKeepsSubnormals) {
  const auto of = [](std::uint32_t a, std::uint32_t b) {
    const DeviceArray<std::uint32_t> pairs(std::vector{a, b});
    run<take_min_magnitudes>({.threads = 1}, pairs.data());
    return pairs.read()[0];
  };
  EXPECT_EQ(of(0xC000'3C00, 0x3C00'C200), 0x3C00'3C00U);  // -2, 1 and 1, -3
  EXPECT_EQ(of(0x7E00'8001, 0xFC00'FE00), 0x7C00'0001U);
}

TEST(ListedLayout, ScratchIsBoundedAtAnyLength) {
  for (const int tokens : {1, 300, 8192, 1 << 20}) {
    for (const int heads : {8, 64, 512}) {
      for (const int entries : {1, 16, 2048}) {
        const PagedProblem problem{
            .batch = {.requests = 256, .tokens = tokens, .table_columns = 8192},
            .heads = heads,
            .kv_heads = 8,
            .head_dim = kWidth,
            .q = {.dtype = DType::float16},
            .lists = {.length = entries}};
        const topk_prefill::Layout layout = topk_prefill::choose_layout(problem, {});
        ASSERT_GT(layout.range_tokens, 0);
        const std::int64_t edges = std::int64_t{layout.packs} * layout.range_tokens * entries;
        EXPECT_LT(layout.partial_bytes + 40 * edges + 4 * layout.counters, 640'000'000);
      }
    }
  }
}

}  // namespace
}  // namespace foveal::testing
