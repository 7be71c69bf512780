// The delta rule's backward pass as C++ calls it: a derivative, and bad calls that write nothing.
#include <algorithm>
#include <cmath>
#include <initializer_list>
#include <numeric>
#include <vector>

#include "delta_fixtures.h"

namespace foveal::test {
namespace {

class DeltaBackward : public testing::Test, protected DeltaArrays {
 protected:
  // Checks that the call is refused, and then makes it good again.
  void refused(std::initializer_list<const char*> phrases, ErrorKind kind = ErrorKind::value) {
    expect_error([&] { delta_rule_backward(args, gradients); }, kind, phrases);
    EXPECT_TRUE(std::ranges::all_of(values_of(good.d_q), [](double x) { return std::isnan(x); }));
    args = forward;
    gradients = good;
  }

  // The one whose gradient with respect to out is d_out.
  double loss() {
    delta_rule(forward);
    const std::vector<double> out = values_of(forward.out);
    return std::inner_product(out.begin(), out.end(), values_of(good.d_out).begin(), 0.0);
  }

  DeltaRuleArgs forward = make_args();
  DeltaRuleGradients good{.d_out = gaussian({2, 5, 2, 12}),
                          .d_q = poisoned({2, 5, 1, 16}),
                          .d_k = poisoned({2, 5, 1, 16}),
                          .d_v = poisoned({2, 5, 2, 12}),
                          .d_g = poisoned({2, 5, 2, 16}),
                          .d_beta = poisoned({2, 5, 2})};
  DeltaRuleArgs args = forward;
  DeltaRuleGradients gradients = good;
};

TEST_F(DeltaBackward, AGradientIsTheLossesSlope) {
  delta_rule_backward(forward, gradients);
  const Index at{0, 0, 0, 0};
  const double key = values_of(forward.k).front();
  constexpr double kStep = 0.01;
  set(forward.k, at, key + kStep);
  const double above = loss();
  set(forward.k, at, key - kStep);
  EXPECT_NEAR(values_of(gradients.d_k).front(), (above - loss()) / (2 * kStep), 1e-4);
}

TEST_F(DeltaBackward, TheCpuSavesNothing) {
  EXPECT_EQ(delta_saved_size(make_args({.value_dim = 16, .dtype = DType::bfloat16})), 0);
}

TEST_F(DeltaBackward, RefusesSlots) {
  args.initial_state = states(2);
  args.state_slots = integers({0, 1});
  refused({"state_slots is given", "no backward pass"});
  args.accepted_tokens = integers({1, 1});
  refused({"accepted_tokens is given"});
  args.step_states = states(10);
  refused({"step_states is given"});
}

TEST_F(DeltaBackward, RefusesBadGradients) {
  gradients.d_out = gaussian({2, 5, 2, 12}, DType::float16);
  refused({"d_out has dtype float16", "float32"}, ErrorKind::type);
  gradients.d_beta = poisoned({2, 5, 1});
  refused({"d_beta has shape [2, 5, 1]", "[2, 5, 2]"});
  gradients.d_v = gradients.d_out;
  refused({"d_v overlaps d_out"});
  gradients.d_initial_state = states(3);
  refused({"d_initial_state has 3 states", "2 sequences"});
  gradients.d_initial_state = gradients.d_final_state = states(2);
  refused({"d_initial_state overlaps d_final_state"});
}

TEST_F(DeltaBackward, RefusesBadGradientsOfParameters) {
  gradients.d_A_log = poisoned({2}, DType::bfloat16);
  refused({"d_A_log has dtype bfloat16", "float32"}, ErrorKind::type);
  gradients.d_dt_bias = poisoned({32});
  refused({"d_dt_bias has shape [32]", "[2, 16]"});
  gradients.d_dt_bias = transposed(poisoned({16, 2}), 0, 1);
  refused({"d_dt_bias has strides [1, 2]", "contiguous"});
  gradients.d_dt_bias = poisoned({2, 16});
  args.decay.dt_bias.reset();
  refused({"d_dt_bias is given", "only with dt_bias"});
}

}  // namespace
}  // namespace foveal::test
