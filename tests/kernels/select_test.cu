// The indexer, on small whole numbers: its products are then exact, and many of them tie.
#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>
#include <numeric>
#include <random>
#include <utility>
#include <vector>

#include "arch/runtime.h"
#include "core/arithmetic.h"
#include "core/paged_problem.h"
#include "device.h"
#include "kernels/common/route.h"
#include "kernels/dispatch/routes.h"

namespace foveal::testing {
namespace {

using Select = KernelTest;
using Indices = std::vector<std::int32_t>;
using Floats = std::vector<float>;

constexpr int kPageKeys = 128;
constexpr int kUntouched = -77;
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

enum class Form : std::uint8_t { blocks, both, raw_scores, from_scores };

struct Case {
  Indices rows{};  // of each request
  Indices keys{};
  int heads = 4;
  int head_dim = 16;
  int topk = 16;
  int init_blocks = 0;
  int local_blocks = 1;
  int columns = 2048;  // so wide that lists are the smaller scratch
  int padding = 0;     // rows of no request
  bool offsets = true;
  bool rising = false;
  bool spoiled = false;  // some visible keys hold NaN, and some pages are missing
  Form form = Form::blocks;
  int num_sms = 5;
  bool hopper = true;

  [[nodiscard]] int tokens() const { return std::reduce(rows.begin(), rows.end()) + padding; }
};

struct Inputs {
  Floats q{};
  Floats cache{};
  Indices table{};
  Indices offsets{0};
};

Inputs make_inputs(const Case& it) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): tests repeat
  const auto draw = [&](int) { return static_cast<int>(random() % 9) - 4; };
  Inputs inputs{.q = tabulate<float>(it.tokens() * it.heads * it.head_dim, draw),
                .cache = Floats(kPageKeys * it.head_dim, kNan),
                .table = Indices(it.keys.size() * it.columns + 1, 1 << 30)};
  for (std::size_t i = 0; it.rising && i < inputs.q.size(); i += it.head_dim) inputs.q[i] = 256;
  for (std::size_t request = 0; request < it.keys.size(); ++request) {
    inputs.offsets.push_back(inputs.offsets.back() + it.rows[request]);
    for (int block = 0; block * kPageKeys < it.keys[request]; ++block) {
      const auto page = static_cast<int>(inputs.cache.size()) / kPageKeys / it.head_dim;
      inputs.table[request * it.columns + block] = it.spoiled && block % 5 == 2 ? -1 : page;
      for (int i = 0; i < kPageKeys * it.head_dim; ++i) {
        const bool stored = block * kPageKeys + i / it.head_dim < it.keys[request];
        const bool spoiled = it.spoiled && block % 3 == 1 && i == block * it.head_dim;
        const int value = it.rising && i % it.head_dim == 0 ? block : draw(i);
        inputs.cache.push_back(stored && !spoiled ? static_cast<float>(value) : kNan);
      }
    }
  }
  return inputs;
}

Floats row_scores(const Case& it, const Inputs& inputs, int request, int row, int key_end) {
  Floats scores(ceil_div(key_end, kPageKeys), -kInfinity);
  for (int key = 0; key < key_end; ++key) {
    const int page = inputs.table[request * it.columns + key / kPageKeys];
    if (page < 0) continue;
    const float* const query = &inputs.q[row * it.head_dim];
    const float product = std::transform_reduce(
        query, query + it.head_dim,
        &inputs.cache[(page * kPageKeys + key % kPageKeys) * it.head_dim], 0.0F);
    float& score = scores[key / kPageKeys];
    if (std::isnan(product) || product > score) score = product;
  }
  return scores;
}

struct Outputs {
  Indices blocks;  // [topk, rows]
  Floats scores;   // [columns, rows]
};

Outputs untouched_outputs(const Case& it) {
  const int rows = it.tokens() * it.heads;
  return {Indices(it.topk * rows, kUntouched),
          Floats(it.form == Form::blocks ? 1 : it.columns * rows, kUntouched)};
}

void expect_row(const Case& it, int row, Floats scores, Outputs& outputs) {
  const int rows = it.tokens() * it.heads;
  const auto count = static_cast<int>(scores.size());
  for (int block = 0; block < count; ++block) {
    const float raw = scores[block];
    if (block < it.init_blocks) scores[block] = 1e30F;
    if (block >= count - it.local_blocks) scores[block] = 1e29F;
    if (it.form != Form::blocks) {
      outputs.scores[block * rows + row] = it.form == Form::both ? scores[block] : raw;
    }
    if (std::isnan(scores[block])) scores[block] = -1e30F;
  }
  Indices order = tabulate<std::int32_t>(count, [](int block) { return block; });
  std::ranges::sort(order, {}, [&](int block) { return std::pair(-scores[block], block); });
  for (int entry = 0; entry < std::min(it.topk, count); ++entry) {
    outputs.blocks[entry * rows + row] = order[entry];
  }
}

Outputs expected_outputs(const Case& it, const Inputs& inputs) {
  Outputs outputs = untouched_outputs(it);
  std::ranges::fill(outputs.blocks, -1);
  for (int request = 0; request < std::ssize(it.keys); ++request) {
    const int end = inputs.offsets[request + 1];
    for (int row = inputs.offsets[request] * it.heads; row < end * it.heads; ++row) {
      const int key_end = std::max(it.keys[request] - (end - 1 - row / it.heads), 0);
      expect_row(it, row, row_scores(it, inputs, request, row, key_end), outputs);
    }
  }
  if (it.form == Form::raw_scores) outputs.blocks = untouched_outputs(it).blocks;
  return outputs;
}

DeviceArray<std::uint16_t> as_bfloat16(const Floats& values) {
  return DeviceArray(tabulate<std::uint16_t>(static_cast<int>(values.size()), [&](int i) {
    return std::bit_cast<std::uint32_t>(values[i]) >> 16;
  }));
}

Outputs run_case(const Case& it, const Inputs& inputs, const Floats& given_scores) {
  const auto q = as_bfloat16(inputs.q);
  const auto cache = as_bfloat16(inputs.cache);
  const DeviceArray table(inputs.table);
  const DeviceArray offsets(inputs.offsets);
  const DeviceArray keys(it.keys);
  const Outputs untouched = untouched_outputs(it);
  const DeviceArray blocks(untouched.blocks);
  const DeviceArray scores(it.form == Form::from_scores ? given_scores : untouched.scores);
  const int rows = it.tokens() * it.heads;
  const SelectProblem problem{
      .batch = {.requests = static_cast<int>(it.keys.size()),
                .tokens = it.tokens(),
                .request_tokens = it.rows[0],
                .cu_seqlens_q = {.narrow = it.offsets ? offsets.data() : nullptr, .stride = 1},
                .seq_lens = {.narrow = keys.data(), .stride = 1},
                .table = {.narrow = table.data(), .stride = 1},
                .table_stride = it.columns,
                .table_columns = it.columns,
                .pages = static_cast<int>(inputs.cache.size()) / kPageKeys / it.head_dim,
                .page_slots = Divisor(kListBlockKeys)},
      .heads = it.heads,
      .head_dim = it.head_dim,
      .q = {it.form == Form::from_scores ? nullptr : q.data(),
            DType::bfloat16,
            {0, it.heads * it.head_dim, it.head_dim}},
      .keys = {cache.data(), DType::bfloat16, {kPageKeys * it.head_dim, it.head_dim, 0}},
      .topk = it.topk,
      .init_blocks = it.init_blocks,
      .local_blocks = it.local_blocks,
      .blocks = it.form == Form::raw_scores ? nullptr : blocks.data(),
      .blocks_strides = {0, it.heads, 1},
      .entry_stride = rows,
      .scores = it.form == Form::blocks ? nullptr : scores.data(),
      .scores_strides = {0, it.heads, 1},
      .score_stride = rows,
      .score_columns = it.columns,
      .stores_forced_scores = it.form == Form::both};
  Scratch scratch;
  const gpu::Routes& routes = it.hopper ? gpu::hopper_routes() : gpu::portable_routes();
  gpu::run(routes.indexer, problem,
           {{it.num_sms, 228 * 1024, it.hopper}, routes, scratch.context()});
  synchronize();
  return {blocks.read(), scores.read()};
}

void check(Case it) {
  const Inputs inputs = make_inputs(it);
  const Outputs expected = expected_outputs(it, inputs);
  const auto without_nan = [](Floats scores) {
    std::ranges::replace_if(scores, [](float score) { return std::isnan(score); }, 0.5F);
    return scores;
  };
  for (const bool hopper : {true, false}) {
    SCOPED_TRACE(hopper ? "Hopper's kernel" : "the portable kernel");
    it.hopper = hopper;
    const Outputs actual = run_case(it, inputs, expected.scores);
    EXPECT_EQ(count_differences(actual.blocks, expected.blocks), 0);
    EXPECT_EQ(count_differences(without_nan(actual.scores), without_nan(expected.scores)), 0);
  }
}

TEST_F(Select, MixesPrefillDecodeAndPadding) {
  for (const int num_sms : {1, 7}) {
    check({.rows = {1, 0, 3, 85, 2, 9},
           .keys = {5000, 300, 0, 2600, 128, 4},
           .heads = 5,
           .init_blocks = 1,
           .local_blocks = 2,
           .padding = 3,
           .num_sms = num_sms});
  }
}

TEST_F(Select, SplitsOneRequestAmongManyBlocks) {
  check({.rows = {2}, .keys = {9000}, .offsets = false, .num_sms = 40});
}

TEST_F(Select, WeighsMoreRequestsThanThreads) {
  check({.rows = Indices(300, 1),
         .keys = tabulate<std::int32_t>(300, [](int i) { return i % 37 == 5 ? 10 * i : 0; }),
         .heads = 1,
         .topk = 3,
         .offsets = false});
}

TEST_F(Select, FollowsScoresThatRise) {
  check({.rows = {4}, .keys = {6000}, .local_blocks = 0, .rising = true, .num_sms = 2});
}

TEST_F(Select, TakesEveryHeadSize) {
  for (const int head_dim : {128, 144, 256}) {
    check({.rows = {36}, .keys = {400}, .head_dim = head_dim, .topk = 3, .num_sms = 3});
    check({.rows = {1}, .keys = {900}, .head_dim = head_dim, .topk = 3, .num_sms = 2});
  }
}

TEST_F(Select, RanksNanAboveMissingPagesInEveryForm) {
  for (const Form form : {Form::blocks, Form::both, Form::raw_scores, Form::from_scores}) {
    check({.rows = {3, 18},
           .keys = {2400, 2180},
           .init_blocks = 1,
           .padding = 1,
           .spoiled = true,
           .form = form,
           .num_sms = 2});
  }
}

TEST_F(Select, SlicesTokensForALongList) {
  check({.rows = {7, 1, 12}, .keys = {4900, 70, 1500}, .topk = 35, .columns = 8192});
}

TEST_F(Select, RanksLongRowsByWarpOrByBlock) {
  for (const int num_sms : {1, 4}) {
    check({.rows = {1, 1, 1, 1, 1},
           .keys = {300'000, 36'000, 32'768, 1, 0},
           .heads = 1,
           .topk = 40,
           .columns = 2400,
           .form = Form::from_scores,
           .num_sms = num_sms});
  }
}

TEST_F(Select, TakesRandomBatches) {
  for (int seed = 0; seed < 8; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const auto up_to = [&](int most) { return static_cast<int>(random() % (most + 1)); };
    const int requests = 1 + up_to(4);
    check({.rows = tabulate<std::int32_t>(requests, [&](int) { return up_to(up_to(90)); }),
           .keys = tabulate<std::int32_t>(requests, [&](int) { return up_to(up_to(5000)); }),
           .heads = 1 + up_to(6),
           .topk = 1 + up_to(20),
           .init_blocks = up_to(2),
           .local_blocks = up_to(2),
           .padding = 1 + up_to(2),
           .spoiled = up_to(1) == 0,
           .num_sms = 1 + up_to(up_to(131))});
  }
}

TEST_F(Select, WritesEveryRowWhenOffsetsFall) {
  Case it{.rows = {20, 20, 20, 20}, .keys = {700, 2500, 300, 900}};
  Inputs inputs = make_inputs(it);
  inputs.offsets = {0, 70, -5, 1000, 60};
  for (const bool hopper : {true, false}) {
    it.hopper = hopper;
    EXPECT_EQ(std::ranges::count(run_case(it, inputs, {}).blocks, kUntouched), 0);
  }
}

}  // namespace
}  // namespace foveal::testing
