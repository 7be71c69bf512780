// Bad calls of the delta rule: each names its argument, and writes nothing.
#include <algorithm>
#include <cmath>
#include <initializer_list>

#include "delta_fixtures.h"

namespace foveal::test {
namespace {

class DeltaErrors : public testing::Test, protected DeltaArrays {
 protected:
  // Checks that `args` is refused, and then makes it good again.
  void refused(std::initializer_list<const char*> phrases, ErrorKind kind = ErrorKind::value) {
    expect_error([&] { delta_rule(args); }, kind, phrases);
    EXPECT_TRUE(std::ranges::all_of(values_of(good.out), [](double x) { return std::isnan(x); }));
    args = good;
  }

  void speculate() {
    good.initial_state = good.step_states = states(10);
    good.step_slots = table({{0, 1, 2, 3, 4}, {5, 6, 7, 8, 9}});
    good.accepted_tokens = integers({1, 5});
    args = good;
  }

  DeltaRuleArgs good = make_args();
  DeltaRuleArgs args = good;
};

TEST_F(DeltaErrors, Shapes) {
  args.q = selected(args.q, 0, 0);
  refused({"q has shape [5, 1, 16]", "cu_seqlens"});
  args.k = gaussian({2, 5, 2, 16});
  refused({"k has shape [2, 5, 2, 16]", "[2, 5, 1, 16]"});
  args.q = args.k = gaussian({2, 5, 3, 16});
  refused({"v has 2 heads", "q's 3"});
  args.q = args.k = gaussian({2, 5, 1, 257});
  refused({"q has head size 257", "1 to 256"});
  args.v = gaussian({2, 4, 2, 12});
  refused({"v has shape [2, 4, 2, 12]"});
  args.g = gaussian({2, 5, 2, 12});
  refused({"g has shape [2, 5, 2, 12]", "[2, 5, 2, 16]"});
  args.beta = gaussian({2, 5, 1});
  refused({"beta has shape [2, 5, 1]", "[2, 5, 2]"});
  args.out = sliced(args.out, 3, 0, 8);
  refused({"out has shape [2, 5, 2, 8]"});
  args.g = flipped(args.g, 3);
  refused({"g has strides", "contiguous"});
}

TEST_F(DeltaErrors, TypesAndDevices) {
  args.v = gaussian({2, 5, 2, 12}, DType::float16);
  refused({"v has dtype float16", "float32"}, ErrorKind::type);
  args.initial_state = states(2);
  args.state_slots = gaussian({2});
  refused({"state_slots has dtype float32", "int32 or int64"}, ErrorKind::type);
  args.beta.device.kind = DeviceKind::cuda;
  refused({"beta is on device cuda:0"});
}

TEST_F(DeltaErrors, Transforms) {
  args.scale = kInf;
  refused({"scale is inf"});
  args.sigmoid_beta = false;
  args.allow_neg_eigval = true;
  refused({"allow_neg_eigval", "sigmoid_beta"});
  args.decay.kind = DecayKind::given;
  refused({"A_log is given"});
  args.decay.A_log.reset();
  refused({"A_log is absent"});
  args.decay.A_log = gaussian({1});
  refused({"A_log has shape [1]", "[2]"});
  args.decay.dt_bias = gaussian({2});
  refused({"dt_bias has shape [2]", "[32]"});
  args.g = gaussian({2, 5, 2});
  refused({"dt_bias has shape [2, 16]", "[2]"});
  args.decay.lower_bound = -5;
  refused({"lower_bound is -5"});
  args.decay.kind = DecayKind::bounded;
  refused({"lower_bound is 0", "negative"});
}

TEST_F(DeltaErrors, States) {
  args.initial_state = transposed(states(2), 2, 3);
  refused({"initial_state has shape [2, 2, 16, 12]", "[2, 2, 12, 16]"});
  args.initial_state = states(3);
  refused({"initial_state has 3 states", "2 sequences"});
  args.final_state = states(1);
  refused({"final_state has 1 states"});
  args.chunk_states = states(1);
  refused({"chunk_states has 1 states", "at least 2"});

  const Tensor pool = states(3);
  args.initial_state = sliced(pool, 0, 0, 2);
  args.final_state = sliced(pool, 0, 1, 2);
  refused({"final_state overlaps initial_state"});
  args.initial_state = args.chunk_states = states(2);
  refused({"chunk_states overlaps initial_state"});
  args.v = args.out;
  refused({"out overlaps v"});
}

TEST_F(DeltaErrors, Slots) {
  args.state_slots = integers({0, 1});
  refused({"state_slots is given", "pool"});

  const Tensor pool = states(3);
  const std::vector<double> before = values_of(pool);
  good.initial_state = good.final_state = pool;
  args = good;
  args.state_slots = integers({0});
  refused({"state_slots has shape [1]", "[2]"});
  args.state_slots = integers({0, 3});
  refused({"state_slots[1] is 3", "below 3"});
  args.state_slots = integers({2, 2});
  refused({"state_slots has sequence 0 write slot 2", "sequence 1"});
  args.state_slots = integers({0, 1});
  args.final_state = states(4);
  refused({"final_state has 4 slots", "initial_state's 3"});
  EXPECT_EQ(values_of(pool), before);
}

TEST_F(DeltaErrors, Offsets) {
  args = good = packed(make_args({.batch = 1}), {0, 2, 5});
  args.cu_seqlens = integers({0, 3, 2});
  refused({"cu_seqlens[2] is 2 after 3"});
  args.cu_seqlens = integers({0, 6});
  refused({"cu_seqlens[1] is 6"});
  args.cu_seqlens = integers({});
  refused({"cu_seqlens is empty"});
  args.chunk_states = states(1);
  refused({"chunk_states has 1 states", "at least 2"});
  args.step_states = states(4);
  args.step_slots = table({{0, 1}, {2, 3}});
  refused({"step_slots has 2 steps", "at least 3"});
}

TEST_F(DeltaErrors, Speculation) {
  speculate();
  args.step_slots.reset();
  refused({"step_states is given", "step_slots"});
  args.step_states.reset();
  args.accepted_tokens.reset();
  refused({"step_slots is given"});
  args.initial_state.reset();
  refused({"accepted_tokens is given", "initial_state"});
  args.state_slots = integers({0, 1});
  refused({"accepted_tokens and state_slots"});
  args.step_slots = table({{0, 1}, {2, 3}});
  refused({"step_slots has 2 steps", "at least 5"});
  args.accepted_tokens = integers({1, 6});
  refused({"accepted_tokens[1] is 6", "at most 5"});
  args.step_slots = table({{0, 1, 10, 3, 4}, {5, 6, 7, 8, 9}});
  refused({"step_slots[0, 2] is 10", "step_states"});
  args.step_slots = table({{0, 1, 2, 3, 4}, {5, 6, 3, 8, 9}});
  refused({"step_slots has sequence 0 write slot 3"});
  args.accepted_tokens.reset();
  args.state_slots = integers({7, 5});
  refused({"step_slots has sequence 1 write slot 7", "sequence 0"});
}

}  // namespace
}  // namespace foveal::test
