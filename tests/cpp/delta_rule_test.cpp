// Results of the delta rule. They run on each instruction set, and again on the emulated GPU.
#include <sys/mman.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <utility>
#include <vector>

#include "delta_fixtures.h"

namespace foveal::test {
namespace {

constexpr DType kTypes[] = {DType::float32, DType::float16, DType::bfloat16};

class DeltaRule : public InstructionSetTest {
 protected:
  DeltaArrays make;
};

#ifdef FOVEAL_TEST_EMULATED
INSTANTIATE_TEST_SUITE_P(Emulated, DeltaRule, testing::Values("baseline"));
#else
FOVEAL_FOR_EACH_INSTRUCTION_SET(DeltaRule);
#endif

TEST_P(DeltaRule, AnyHeadSize) {
  const std::pair<int, int> sizes[] = {{1, 1},     {3, 70},    {20, 36},  {64, 64},  {65, 7},
                                       {100, 100}, {128, 128}, {132, 40}, {255, 33}, {256, 256}};
  for (const auto& [keys, values] : sizes) {
    SCOPED_TRACE(testing::Message() << keys << " x " << values);
    expect_delta_rule(make.with_states(make.make_args({.key_dim = keys, .value_dim = values})));
  }
}

TEST_P(DeltaRule, EveryTypeOfInputAndGate) {
  for (const DType dtype : kTypes) {
    for (const DType gate_type : kTypes) {
      DeltaRuleArgs args = make.with_states(make.make_args({.key_dim = 40, .dtype = dtype}));
      args.g = gaussian({2, 5, 2, 40}, gate_type);
      args.decay.A_log = gaussian({2}, gate_type);
      args.decay.dt_bias = gaussian({80}, dtype);
      expect_delta_rule(args);
      args.beta = gaussian({2, 5, 2}, gate_type);
      args.out = poisoned({2, 5, 2, 12}, gate_type);
      expect_delta_rule(args);
    }
  }
}

TEST_P(DeltaRule, GatedDeltaNetWithGroupedHeads) {
  DeltaRuleArgs args =
      make.with_states(make.make_args({.tokens = 40, .heads = 2, .value_heads = 6}));
  args.g = gaussian({2, 40, 6});
  args.decay.dt_bias = gaussian({6});
  expect_delta_rule(args);
}

TEST_P(DeltaRule, EachTransformIsOptional) {
  const DeltaRuleArgs fused = make.with_states(make.make_args());
  DeltaRuleArgs args = fused;
  args.decay.dt_bias.reset();
  args.allow_neg_eigval = true;
  args.scale = -0.7F;
  expect_delta_rule(args);

  args = fused;
  args.decay.kind = DecayKind::bounded;
  args.decay.lower_bound = -5;
  expect_delta_rule(args);
  args.decay.A_log.reset();
  expect_delta_rule(args);

  args.decay = {};
  args.normalize_qk = args.sigmoid_beta = false;
  DeltaArrays::mapped(args.g, [](double x) { return -std::abs(x) / 4; });
  DeltaArrays::mapped(args.k, [](double x) { return x / 4; });
  expect_delta_rule(args);
}

TEST_P(DeltaRule, BetaForEachValueChannel) {
  DeltaRuleArgs args = make.with_states(make.make_args({.value_dim = 70}));
  args.beta = gaussian({2, 5, 2, 70}, DType::bfloat16);
  expect_delta_rule(args);
}

TEST_P(DeltaRule, ZeroKeysAndQueriesStayZero) {
  const DeltaRuleArgs args = make.with_states(make.make_args());
  fill(selected(args.k, 1, 2), 0);
  fill(selected(args.q, 1, 3), 0);
  expect_delta_rule(args);
}

TEST_P(DeltaRule, InputsAreViewsOfOneProjection) {
  DeltaRuleArgs args = make.with_states(make.make_args({.heads = 2, .dtype = DType::bfloat16}));
  const Tensor projection = transposed(gaussian({5, 2, 2, 63}, DType::bfloat16), 0, 1);
  args.q = sliced(projection, 3, 1, 16);
  args.k = flipped(sliced(projection, 3, 17, 16), 1);
  args.v = flipped(sliced(projection, 3, 33, 12), 2);
  args.g = flipped(sliced(projection, 3, 45, 16), 0);
  args.beta = selected(projection, 3, 62);
  args.decay.A_log = flipped(gaussian({2}), 0);
  args.decay.dt_bias = flipped(transposed(gaussian({16, 2}), 0, 1), 1);
  const Tensor wide = poisoned({2, 5, 2, 14}, DType::bfloat16);
  args.out = flipped(sliced(wide, 3, 1, 12), 1);
  expect_delta_rule(args);
  EXPECT_EQ(std::ranges::count_if(values_of(wide), [](double x) { return std::isnan(x); }), 40);
}

TEST_P(DeltaRule, AnyGateStrength) {
  for (const double rate : {1e-6, 1e-2, 1.0, 200.0}) {
    DeltaRuleArgs args = make.with_states(make.make_args({.batch = 1, .tokens = 70}));
    args.decay.A_log = filled({2}, std::log(rate));
    DeltaArrays::mapped(args.g, [](double x) { return 8 * x - 6; });
    expect_delta_rule(args);
  }
}

TEST_P(DeltaRule, AnInfiniteGateResetsTheState) {
  DeltaRuleArgs args = make.with_states(make.make_args());
  fill(selected(args.g, 1, 2), kInf);
  fill(selected(args.g, 1, 3), -kInf);
  expect_delta_rule(args);
  args.decay = {};
  DeltaArrays::mapped(args.g, [](double x) { return x > 0 ? -200 * x : -0.01; });
  expect_delta_rule(args);
}

TEST_P(DeltaRule, NaNInAGateSpoilsOnlyItsOwnHead) {
  for (const DecayKind kind : {DecayKind::given, DecayKind::softplus, DecayKind::bounded}) {
    DeltaRuleArgs args = make.make_args();
    if (kind != DecayKind::softplus) {
      args.decay = {.kind = kind, .lower_bound = kind == DecayKind::bounded ? -5.0F : 0};
    }
    set(args.g, {1, 3, 0, 15}, kNaN);
    delta_rule(args);
    for (const Index& at : indices_of(args.out)) {
      ASSERT_EQ(std::isnan(get(args.out, at)), at[0] == 1 && at[1] >= 3 && at[2] == 0);
    }
  }
}

TEST_P(DeltaRule, ErrorDoesNotGrowWithLength) {
  DeltaRuleArgs args = make.with_states(make.make_args(
      {.batch = 1, .tokens = 20000, .value_heads = 1, .key_dim = 64, .value_dim = 4}));
  args.decay = {};
  args.g = filled({1, 20000, 1}, -1e-4);
  expect_delta_rule(args);
}

TEST_P(DeltaRule, ARepeatedKey) {
  DeltaRuleArgs args = make.with_states(make.make_args({.batch = 1, .tokens = 500}));
  args.k.strides[1] = 0;
  args.q = args.k;
  args.decay = {.kind = DecayKind::bounded, .lower_bound = -5};
  fill(args.g, -6);
  fill(args.beta, 8);
  expect_delta_rule(args);
}

TEST_P(DeltaRule, PackedSequencesWithEmptyOnesAndUnownedRows) {
  for (const DType index_type : {DType::int32, DType::int64}) {
    DeltaRuleArgs args = make.with_states(make.packed(make.make_args({.batch = 1, .tokens = 215}),
                                                      {3, 3, 131, 131, 132, 197, 197}, index_type));
    for (const Tensor& input : {args.q, args.k, args.v, args.g, args.beta}) {
      fill(sliced(input, 0, 0, 3), kNaN);
      fill(sliced(input, 0, 197, 18), kNaN);
    }
    args.chunk_states = make.blank_states(7);
    expect_delta_rule(args);
  }
}

TEST_P(DeltaRule, NoTokensOrNoSequences) {
  DeltaRuleArgs args = make.with_states(make.make_args({.tokens = 0}));
  expect_delta_rule(args);
  args.initial_state.reset();
  expect_delta_rule(args);
  expect_delta_rule(
      make.with_states(make.packed(make.make_args({.batch = 1, .tokens = 0}), {0, 0, 0})));
  expect_delta_rule(make.with_states(make.packed(make.make_args({.batch = 1}), {2})));
  expect_delta_rule(make.with_states(make.make_args({.batch = 0})));
}

TEST_P(DeltaRule, ChunkStatesOfABatchAndOfManySequences) {
  DeltaRuleArgs args = make.make_args({.tokens = 129, .value_dim = 40});
  args.chunk_states = make.blank_states(6);
  expect_delta_rule(args);

  Index offsets{0};
  for (int i = 0; i < 70; ++i) offsets.push_back(offsets.back() + (i == 40 ? 65 : i % 3));
  args = make.with_states(
      make.packed(make.make_args({.batch = 1, .tokens = offsets.back()}), offsets));
  args.chunk_states = make.states(48, DType::bfloat16);
  expect_delta_rule(args);
}

TEST_P(DeltaRule, StatesOfAnyTypeAndLayout) {
  for (const int keys : {36, 128, 200}) {
    for (const DType dtype : kTypes) {
      DeltaRuleArgs args = make.make_args({.tokens = 2, .key_dim = keys, .value_dim = 44});
      const std::vector layouts{make.states(2, dtype),
                                transposed(gaussian({2, 2, keys, 44}, dtype), 2, 3),
                                flipped(flipped(make.states(2, dtype), 2), 0),
                                sliced(gaussian({2, 2, 44, keys + 4}, dtype), 3, 1, keys),
                                selected(gaussian({2, 2, 44, keys, 2}, dtype), 4, 1)};
      for (const Tensor& layout : layouts) {
        args.initial_state = args.final_state = layout;
        expect_delta_rule(args);
      }
      args.initial_state = layouts[1];
      args.final_state = make.blank_states(2);
      expect_delta_rule(args);
    }
  }
}

TEST_P(DeltaRule, APoolIsUpdatedInPlaceButNotByPadding) {
  for (const DType dtype : {DType::float32, DType::bfloat16}) {
    DeltaRuleArgs args = make.make_args({.batch = 4, .tokens = 1});
    args.initial_state = args.final_state = make.states(5, dtype);
    args.state_slots = integers({-1, 3, 0, -7}, DType::int64);
    expect_delta_rule(args);
  }
}

TEST_P(DeltaRule, APoolMayBeOnlyReadOrOnlyWritten) {
  DeltaRuleArgs args = make.make_args({.batch = 3});
  const Tensor pool = make.states(4);
  const std::vector<double> before = values_of(pool);
  args.initial_state = pool;
  args.state_slots = integers({2, 2, -1});
  expect_delta_rule(args);
  EXPECT_EQ(values_of(pool), before);

  std::swap(args.initial_state, args.final_state);
  args.state_slots = integers({2, 1, -1});
  expect_delta_rule(args);
}

TEST_P(DeltaRule, SlotsLieBeyondFourBillionElements) {
  constexpr std::size_t kBytes = (std::size_t{1} << 33) + (1 << 20);
  void* memory = mmap(nullptr, kBytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  ASSERT_NE(memory, MAP_FAILED);
  DeltaRuleArgs args = make.make_args();
  Tensor pool = make.states(5, DType::bfloat16);
  pool.data = memory;
  pool.strides[0] = 1 << 30;
  fill(pool, 0.5);
  args.initial_state = args.final_state = pool;
  args.state_slots = integers({4, 2});
  expect_delta_rule(args);
  munmap(memory, kBytes);
}

TEST_P(DeltaRule, StepsAreSavedToAnotherPool) {
  DeltaRuleArgs args = make.make_args({.batch = 3, .tokens = 3, .value_dim = 40});
  args.initial_state = make.states(4);
  args.state_slots = integers({3, -1, 0});
  args.step_states = make.blank_states(10);
  args.step_slots = make.table({{9, 0, 4, 1}, {2, 3, 5, 1}, {6, -1, 7, 1}});
  expect_delta_rule(args);
}

TEST_P(DeltaRule, AcceptedTokensChooseTheStartInOnePool) {
  for (const DType dtype : {DType::float32, DType::bfloat16}) {
    DeltaRuleArgs args =
        make.packed(make.make_args({.batch = 1, .tokens = 10}), {0, 3, 5, 8, 9, 10});
    args.initial_state = args.step_states = make.states(13, dtype);
    args.step_slots =
        make.table({{4, 0, 2}, {1, 3, 5}, {6, 7, 8}, {9, -1, 10}, {11, 12, -1}}, DType::int64);
    args.accepted_tokens = integers({1, 3, 0, 2, 2});
    expect_delta_rule(args);
    args.step_states.reset();
    args.final_state = make.blank_states(5);
    expect_delta_rule(args);
  }
}

#ifdef FOVEAL_TEST_EMULATED

TEST_P(DeltaRule, UncheckedIndicesOutOfRangeAreSkipped) {
  const ScopedVariable unchecked("FOVEAL_CHECK", "0");
  DeltaRuleArgs args = make.packed(make.make_args({.batch = 1, .tokens = 8}), {0, 1, 5, 7, 8});
  args.initial_state = args.final_state = make.states(3);
  args.state_slots = integers({3, 1, 2, std::int64_t{1} << 32}, DType::int64);
  args.chunk_states = make.blank_states(2);
  args.step_states = make.blank_states(4);
  args.step_slots = make.table({{0, 0}, {1, 2}, {4, 3}, {0, 0}});
  expect_delta_rule(args);
  expect_error([] { raise_pending_errors(); }, ErrorKind::value, {"delta_rule", "state_slots"});

  args.state_slots.reset();
  args.final_state.reset();
  args.accepted_tokens = integers({3, 2, 1, -5});
  expect_delta_rule(args);
  expect_error([] { raise_pending_errors(); }, ErrorKind::value, {"delta_rule", "accepted_tokens"});
}

TEST_P(DeltaRule, UncheckedOffsetsAreClamped) {
  const ScopedVariable unchecked("FOVEAL_CHECK", "0");
  DeltaRuleArgs args = make.packed(make.make_args({.batch = 1, .tokens = 8}), {0, 3, 8, 8});
  const ExpectedDelta expected = reference_delta_rule(args);
  args.cu_seqlens = integers({-4, 3, 1000, 9});
  delta_rule(args);
  EXPECT_LE(error_of(args.out, expected.out), 1e-5);
  EXPECT_THROW(delta_rule(args), PendingError);
  EXPECT_NO_THROW(raise_pending_errors());
}

#else

TEST_P(DeltaRule, ResultsDoNotDependOnTheThreadCount) {
  const DeltaRuleArgs args = make.make_args(
      {.batch = 1, .tokens = 200, .value_heads = 1, .key_dim = 128, .value_dim = 100});
  const int threads = info().cpu_threads;
  set_cpu_threads(1);
  delta_rule(args);
  const std::vector<double> alone = values_of(args.out);
  fill(args.out, kNaN);
  set_cpu_threads(5);
  expect_delta_rule(make.with_states(args));
  fill(args.out, kNaN);
  delta_rule(args);
  set_cpu_threads(threads);
  EXPECT_EQ(values_of(args.out), alone);
}

#endif

}  // namespace
}  // namespace foveal::test
