#include <array>
#include <cmath>
#include <numeric>
#include <vector>

#include "fixtures.h"
#include "reference.h"

namespace foveal::test {
namespace {

class Merge : public InstructionSetTest {
 protected:
  static constexpr std::int64_t kKeys = 60;

  // Equal shares of the keys, stacked. Under the causal mask, many rows of the last are empty.
  State stacked_states(std::int64_t parts, bool normalized) {
    State stack{poisoned({parts, 2, 40, 4, 24}), poisoned({parts, 2, 40, 4})};
    if (!normalized) stack.row_sum = poisoned({parts, 2, 40, 4});
    for (std::int64_t part = 0; part < parts; ++part) {
      const State state = entry(stack, part);
      const std::int64_t first = part * kKeys / parts;
      AttentionArgs args = whole_;
      args.k = sliced(args.k, 1, first, kKeys / parts);
      args.v = sliced(args.v, 1, first, kKeys / parts);
      args.q_offset = kKeys - 40 - first;
      args.out = state.acc;
      if (state.row_sum) {
        attention_state(args, {state.row_max, *state.row_sum});
      } else {
        args.lse = state.row_max;
        attention(args);
      }
    }
    return stack;
  }

  static State entry(const State& stack, std::int64_t index) {
    State state{selected(stack.acc, 0, index), selected(stack.row_max, 0, index)};
    if (stack.row_sum) state.row_sum = selected(*stack.row_sum, 0, index);
    return state;
  }

  void expect_whole(std::span<const State> states) {
    const Tensor lse = poisoned_scalars(whole_.out);
    fill(whole_.out, kNaN);
    merge({.states = states, .out = whole_.out, .lse = lse, .sinks = whole_.sinks});
    const Expected expected = reference_attention(whole_);
    EXPECT_LE(error_of(whole_.out, expected.out), kBound);
    EXPECT_LE(error_of(lse, expected.lse), kBound);
  }

  // Merging one state copies it, which shows the conversions alone.
  Tensor converted(const Tensor& source, DType dtype) {
    const State state{source, filled({source.shape[0], 1}, 0)};
    const Tensor out = poisoned({source.shape[0], 1, source.shape[2]}, dtype);
    merge({.states = {&state, 1}, .out = out});
    return out;
  }

  static void expect_same_values(const Tensor& actual, const Tensor& expected) {
    const std::vector<double> left = values_of(actual);
    const std::vector<double> right = values_of(expected);
    for (std::size_t i = 0; i < left.size(); ++i) {
      ASSERT_TRUE(left[i] == right[i] || (std::isnan(left[i]) && std::isnan(right[i])))
          << "element " << i << " is " << left[i] << ", not " << right[i];
    }
  }

  const double kBound = error_bound(DType::float32);
  AttentionArgs whole_ = [this] {
    AttentionArgs args = make_args({.queries = 40, .keys = kKeys, .value_dim = 24});
    args.causal = true;
    return args;
  }();
};
FOVEAL_FOR_EACH_INSTRUCTION_SET(Merge);

TEST_P(Merge, PartsGiveTheWhole) {
  for (const bool normalized : {false, true}) {
    for (const std::int64_t parts : {1, 3, 12}) {
      const State stack = stacked_states(parts, normalized);
      expect_whole({&stack, 1});
      std::vector<State> list(parts);
      for (std::int64_t part = 0; part < parts; ++part) list[part] = entry(stack, part);
      expect_whole(list);
    }
  }
}

TEST_P(Merge, ASinkJoinsOnce) {
  const State stack = stacked_states(3, false);
  whole_.sinks = gaussian({4}, DType::bfloat16);
  expect_whole({&stack, 1});
}

TEST_P(Merge, GivesAStateInPlace) {
  const Expected expected = reference_attention(whole_);
  for (const bool as_stack : {false, true}) {
    const State stack = stacked_states(2, false);
    const std::array list{entry(stack, 0), entry(stack, 1)};
    const RowStatistics statistics{list[1].row_max, list[1].row_sum.value_or(Tensor{})};
    merge({.states = as_stack ? std::span(&stack, 1) : std::span<const State>(list),
           .out = list[1].acc,
           .statistics = statistics});
    EXPECT_LE(error_of(list[1].acc, expected.acc), kBound);
    EXPECT_LE(error_of(statistics.row_max, expected.row_max), kBound);
    EXPECT_LE(error_of(statistics.row_sum, expected.row_sum), kBound);
  }
}

TEST_P(Merge, GivesTheLseAlone) {
  const State stack = stacked_states(3, false);
  const Tensor lse = poisoned_scalars(whole_.out);
  merge({.states = {&stack, 1}, .lse = lse});
  EXPECT_LE(error_of(lse, reference_attention(whole_).lse), kBound);
}

TEST_P(Merge, SkipsStatesOfNoWeight) {
  const auto state = [&](double value, double lse) {
    return State{filled({3, 2, 8}, value), filled({3, 2}, lse)};
  };
  // Each step up is too small to erase the state before it, but the first counts for nothing.
  const std::array states{state(kNaN, -kInf), state(kNaN, kInf), state(kNaN, -150), state(1, -75),
                          state(5, 0)};
  const Tensor out = poisoned({3, 2, 8});
  const Tensor lse = poisoned({3, 2});
  merge({.states = states, .out = out, .lse = lse});
  EXPECT_EQ(values_of(out), std::vector<double>(48, 5));
  EXPECT_EQ(values_of(lse), std::vector<double>(6, 0));

  const State no_states{poisoned({0, 3, 2, 8}), poisoned({0, 3, 2})};
  for (const auto empty : {std::span<const State>(states).first(2), {&no_states, 1}}) {
    fill(out, kNaN);
    fill(lse, kNaN);
    merge({.states = empty, .out = out, .lse = lse});
    EXPECT_EQ(values_of(out), std::vector<double>(48, 0));
    EXPECT_EQ(values_of(lse), std::vector<double>(6, -kInf));
  }
}

TEST_P(Merge, ConvertsEvery16BitNumberAndRoundsToNearestEven) {
  for (const DType dtype : {DType::float16, DType::bfloat16}) {
    const Tensor all = poisoned({256, 1, 256}, dtype);
    auto* bits = static_cast<std::uint16_t*>(all.data);
    std::iota(bits, bits + 65536, std::uint16_t{0});
    expect_same_values(converted(all, DType::float32), all);
    expect_same_values(converted(all, dtype), all);

    // At, just below and just above each point half-way between neighbours.
    const std::vector<double> values = values_of(all);
    for (const double share : {0.5, 0.499, 0.501}) {
      const Tensor between = poisoned({256, 1, 256});
      const Tensor expected = poisoned({256, 1, 256}, dtype);
      for (std::int64_t i = 1; i + 1 < 65536; ++i) {
        const bool is_largest = std::isinf(values[i + 1]);
        const double step = is_largest ? values[i] - values[i - 1] : values[i + 1] - values[i];
        const Index at{i / 256, 0, i % 256};
        set(between, at, values[i] + share * step);
        set(expected, at, get(between, at));
      }
      expect_same_values(converted(between, dtype), expected);
    }
  }
}

}  // namespace
}  // namespace foveal::test
