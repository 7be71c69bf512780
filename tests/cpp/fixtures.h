#pragma once

#include <gtest/gtest.h>

#include <cstdlib>
#include <functional>
#include <initializer_list>
#include <optional>
#include <string>
#include <utility>

#include "array.h"
#include "foveal/foveal.h"

namespace foveal::test {

class ScopedVariable {
 public:
  ScopedVariable(const char* name, const std::string& value) : name_(name) {
    if (const char* previous = std::getenv(name)) previous_ = previous;
    setenv(name, value.c_str(), 1);
  }
  ScopedVariable(const ScopedVariable&) = delete;
  ScopedVariable& operator=(const ScopedVariable&) = delete;
  ~ScopedVariable() { previous_ ? setenv(name_, previous_->c_str(), 1) : unsetenv(name_); }

 private:
  const char* name_;
  std::optional<std::string> previous_;
};

struct Shape {
  std::int64_t batch = 2;
  std::int64_t queries = 5;
  std::int64_t keys = 7;
  std::int64_t heads = 4;
  std::int64_t kv_heads = 2;
  std::int64_t head_dim = 16;
  std::int64_t value_dim = head_dim;
  DType dtype = DType::float32;
};

class ApiTest : public testing::Test, protected Arrays {
 protected:
  // Gaussian inputs, and an output and an LSE full of NaN.
  AttentionArgs make_args(const Shape& s = {}) {
    const DType out_dtype = size_of(s.dtype) == 1 ? DType::float32 : s.dtype;
    return {.q = gaussian({s.batch, s.queries, s.heads, s.head_dim}, s.dtype),
            .k = gaussian({s.batch, s.keys, s.kv_heads, s.head_dim}, s.dtype),
            .v = gaussian({s.batch, s.keys, s.kv_heads, s.value_dim}, s.dtype),
            .out = poisoned({s.batch, s.queries, s.heads, s.value_dim}, out_dtype),
            .lse = poisoned({s.batch, s.queries, s.heads})};
  }

  // One number for each row of `rows`.
  Tensor poisoned_scalars(const Tensor& rows) {
    return poisoned({rows.shape.begin(), rows.shape.begin() + rows.rank - 1});
  }

  RowStatistics poisoned_statistics(const Tensor& rows) {
    return {poisoned_scalars(rows), poisoned_scalars(rows)};
  }

  // These two take a batch of one apart into sequences.
  void pack_queries(AttentionArgs& args, const Index& offsets) {
    args.q = selected(args.q, 0, 0);
    args.out = selected(args.out, 0, 0);
    args.lse = poisoned_scalars(args.out);
    args.cu_seqlens_q = integers(offsets);
  }

  void pack_keys(AttentionArgs& args, const Index& offsets) {
    args.k = selected(args.k, 0, 0);
    args.v = selected(args.v, 0, 0);
    args.cu_seqlens_k = integers(offsets, DType::int64);
  }
};

// Runs once for each instruction set, and skips those that this processor lacks.
class InstructionSetTest : public ApiTest, public testing::WithParamInterface<std::string> {
 protected:
  void SetUp() override {
    try {
      ASSERT_EQ(info().cpu_instruction_set, GetParam());
    } catch (const Error& error) {
      if (GetParam() == "baseline") throw;
      GTEST_SKIP() << error.what();
    }
  }

 private:
  ScopedVariable instruction_set_{"FOVEAL_CPU_ISA", GetParam()};
};

#define FOVEAL_FOR_EACH_INSTRUCTION_SET(suite)                                        \
  INSTANTIATE_TEST_SUITE_P(Cpu, suite, testing::Values("baseline", "avx2", "avx512"), \
                           [](const auto& instance) { return instance.param; })

inline void expect_error(const std::function<void()>& call, ErrorKind kind,
                         std::initializer_list<const char*> phrases) {
  try {
    call();
    ADD_FAILURE() << "no error, where one with '" << *phrases.begin() << "' was due";
  } catch (const Error& error) {
    EXPECT_EQ(error.kind(), kind) << error.what();
    for (const char* phrase : phrases)
      EXPECT_PRED_FORMAT2(testing::IsSubstring, phrase, error.what());
  }
}

}  // namespace foveal::test
