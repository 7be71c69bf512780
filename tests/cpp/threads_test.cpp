#include <sys/wait.h>
#include <unistd.h>

#include <cfenv>
#include <filesystem>
#include <iostream>
#include <iterator>
#include <thread>
#include <vector>

#include "backward_fixtures.h"
#include "delta_fixtures.h"
#include "fixtures.h"
#include "paged_fixtures.h"

namespace foveal::test {
namespace {

constexpr Shape kPrefill{.batch = 1, .queries = 250, .keys = 400, .heads = 6, .head_dim = 32};
constexpr Shape kDecode{.queries = 1, .keys = 5000, .heads = 6, .head_dim = 32};

// It writes into memory of its own, so any thread may call it.
std::vector<float> result_of(AttentionArgs args) {
  std::vector<float> out(args.out.shape[0] * args.out.strides[0], -1);
  args.out.data = out.data();
  args.lse.reset();
  attention(args);
  return out;
}

class Threads : public BackwardTest<InstructionSetTest> {
 protected:
  void TearDown() override { set_cpu_threads(threads_before_); }

  template <class Compute>
  static void expect_one_result(Compute compute) {
    set_cpu_threads(1);
    const auto alone = compute();
    for (const int threads : {2, 3, 16}) {
      set_cpu_threads(threads);
      EXPECT_EQ(info().cpu_threads, threads);
      EXPECT_TRUE(compute() == alone) << threads << " threads";
    }
  }

 private:
  int threads_before_ = [] {
    const ScopedVariable any_instruction_set("FOVEAL_CPU_ISA", "");
    return info().cpu_threads;
  }();
};
FOVEAL_FOR_EACH_INSTRUCTION_SET(Threads);

TEST_P(Threads, TheirNumberDoesNotChangeABit) {
  for (const Shape& shape : {kPrefill, kDecode}) {
    AttentionArgs args = make_args(shape);
    args.window = {shape.keys * 2 / 3, 3};
    args.mask = gaussian({1, 1, shape.queries, shape.keys}, DType::boolean);
    // The caller's rounding mode must reach workers that were started under another.
    for (const int rounding : {FE_TONEAREST, FE_UPWARD}) {
      std::fesetround(rounding);
      expect_one_result([&] { return result_of(args); });
      std::fesetround(FE_TONEAREST);
    }
  }
}

TEST_P(Threads, TheirNumberDoesNotChangeABitUnderABlockMask) {
  for (const std::int64_t block : {1, 5, 64, 200}) {
    AttentionArgs args = make_args(kPrefill);
    const Index blocks{1, 1, (kPrefill.queries - 1) / block + 1, (kPrefill.keys - 1) / block + 1};
    args.block_mask = {block, block, uniform_integers(blocks, 0, 3, DType::boolean)};
    expect_one_result([&] { return result_of(args); });
  }
}

TEST_P(Threads, TheirNumberDoesNotChangeABitOfVideoAttention) {
  const AttentionArgs inputs = make_args({.queries = 378, .keys = 378});
  expect_one_result([&] {
    fill(inputs.out, kNaN);
    video_sparse_attention({.q = inputs.q,
                            .k = inputs.k,
                            .v = inputs.v,
                            .out = inputs.out,
                            .grid = VideoShape{6, 7, 9},
                            .topk = 3});
    return values_of(inputs.out);
  });
}

TEST_P(Threads, TheirNumberDoesNotChangeABitOfAPagedCall) {
  PagedArrays arrays;
  const PagedShape shape{.rows = {1, 150}, .keys = {5000, 900}, .heads = 6, .kv_heads = 1};
  PagedAttentionArgs args = arrays.make_paged(shape);
  const SelectBlocksArgs selection = arrays.make_select(shape, {.topk = 4});
  const auto attend = [&] {
    fill(args.out, kNaN);
    paged_attention(args);
    return values_of(args.out);
  };
  expect_one_result(attend);
  expect_one_result([&] {
    fill(present(selection.out), -7);
    fill(present(selection.scores), 0);
    select_blocks(selection);
    return std::pair(values_of(present(selection.out)), values_of(present(selection.scores)));
  });
  args.blocks = sliced(present(selection.out), 1, 0, 1);
  expect_one_result(attend);
}

TEST_P(Threads, TheirNumberDoesNotChangeABitOfAGradient) {
  const auto all_of = [](const auto& gradients) {
    return std::vector{values_of(gradients.d_q), values_of(gradients.d_k),
                       values_of(gradients.d_v)};
  };
  AttentionArgs args = make_args({1, 512, 512, 4, 1, 16});
  args.causal = true;
  const AttentionGradients gradients = gradients_for(args);
  for (const bool sparse : {false, true}) {
    if (sparse) args.block_mask = {16, 16, gaussian({1, 4, 32, 32}, DType::boolean)};
    attention(args);
    expect_one_result([&] {
      attention_backward(args, gradients);
      return all_of(gradients);
    });
  }

  VideoSparseAttentionArgs video = video_args({1, 512, 512, 4, 1, 16}, 8, 8);
  video.grid = {8, 8, 8};
  const VideoGradients video_gradients = gradients_for(video);
  video_sparse_attention(video);
  expect_one_result([&] {
    video_sparse_attention_backward(video, video_gradients);
    return all_of(video_gradients);
  });
}

TEST_P(Threads, TheirNumberDoesNotChangeABitOfTheDeltaRule) {
  DeltaArrays arrays;
  const DeltaRuleArgs args = arrays.make_args(
      {.batch = 1, .tokens = 200, .value_heads = 1, .key_dim = 128, .value_dim = 100});
  expect_one_result([&] {
    fill(args.out, kNaN);
    delta_rule(args);
    return values_of(args.out);
  });
}

TEST_P(Threads, TheRestOfTheBatchDoesNotChangeABit) {
  AttentionArgs args = make_args(kDecode);
  std::vector<float> together = result_of(args);
  for (Tensor* tensor : {&args.q, &args.k, &args.v, &args.out}) tensor->shape[0] = 1;
  together.resize(together.size() / 2);
  EXPECT_TRUE(result_of(args) == together);
}

TEST_P(Threads, ManyMayCallAtOnce) {
  set_cpu_threads(3);
  std::vector<std::jthread> callers;
  for (int i = 0; i < 4; ++i) {
    const AttentionArgs args = make_args(i % 2 == 0 ? kPrefill : kDecode);
    callers.emplace_back([args, expected = result_of(args)] {
      for (int call = 0; call < 10; ++call) EXPECT_TRUE(result_of(args) == expected);
    });
  }
}

TEST_P(Threads, AForkedChildStartsItsOwnWorkers) {
  set_cpu_threads(3);
  const AttentionArgs args = make_args(kPrefill);
  const std::vector<float> expected = result_of(args);
  const std::jthread busy([&](const std::stop_token& stop) {
    while (!stop.stop_requested()) result_of(args);
  });

  for (int child = 0; child < 5; ++child) {
    const pid_t pid = fork();
    ASSERT_GE(pid, 0);
    if (pid == 0) {
      alarm(30);
      const bool same = result_of(args) == expected;
      const auto threads =
          std::distance(std::filesystem::directory_iterator("/proc/self/task"), {});
      _exit(same && threads == 3 ? 0 : 1);
    }
    int status = -1;
    ASSERT_EQ(waitpid(pid, &status, 0), pid);
    EXPECT_EQ(status, 0);
  }
}

// The variable is read once, so each case needs a fresh process.
TEST(ThreadsDeathTest, TheEnvironmentSetsTheirNumber) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto exit_with_count = [](const char* setting) {
    const ScopedVariable threads("FOVEAL_NUM_THREADS", setting);
    try {
      _exit(info().cpu_threads);
    } catch (const Error& error) {
      std::cerr << error.what();
      _exit(0);
    }
  };
  EXPECT_EXIT(exit_with_count("37"), testing::ExitedWithCode(37), "");
  EXPECT_EXIT(exit_with_count("4x"), testing::ExitedWithCode(0), "FOVEAL_NUM_THREADS is '4x'");
}

}  // namespace
}  // namespace foveal::test
