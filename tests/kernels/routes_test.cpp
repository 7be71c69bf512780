// A route is never handed an option that it has not declared.
#include <gtest/gtest.h>

#include <array>
#include <string>

#include "core/attention_problem.h"
#include "foveal/context.h"
#include "foveal/error.h"
#include "kernels/common/needs.h"
#include "kernels/common/route.h"
#include "kernels/common/target.h"

namespace foveal::gpu {
namespace {

void never_launch(const AttentionProblem& /*problem*/, const Call& /*call*/) { ADD_FAILURE(); }

bool is_long(const AttentionProblem& problem, const Target& /*target*/) {
  return problem.q_tokens > 100;
}

constexpr Route<AttentionProblem> kLong{"long", Needs::causal, is_long, never_launch};
constexpr Route<AttentionProblem> kGeneral{"general", Needs::causal | Needs::window, nullptr,
                                           never_launch};
constexpr std::array kTable{&kLong, &kGeneral};

AttentionProblem causal_problem(int tokens) {
  AttentionProblem problem{.q_tokens = tokens, .options = {.window_right = 0}};
  problem.q.dtype = DType::bfloat16;
  problem.outputs.out.dtype = DType::bfloat16;
  return problem;
}

const char* route_of(const AttentionProblem& problem) {
  return choose<AttentionProblem>(kTable, problem, {}).name;
}

TEST(Routes, TakeTheFirstThatFitsAndKnowsEveryOption) {
  EXPECT_STREQ(route_of(causal_problem(50)), "general");
  AttentionProblem problem = causal_problem(200);
  EXPECT_STREQ(route_of(problem), "long");
  problem.options.window_left = 10;
  EXPECT_STREQ(route_of(problem), "general");
}

TEST(Routes, RefuseAnUndeclaredOptionByName) {
  AttentionProblem problem = causal_problem(200);
  problem.options.softcap = 30;
  try {
    run<AttentionProblem>(kTable, problem, {{}, Routes{}, Context{}});
    FAIL() << "no error";
  } catch (const Error& error) {
    EXPECT_EQ(error.kind(), ErrorKind::not_implemented);
    EXPECT_NE(std::string(error.what()).find("'softcap'"), std::string::npos) << error.what();
  }
}

}  // namespace
}  // namespace foveal::gpu
