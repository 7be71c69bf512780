// What only C++ can ask of the short convolution.
#include <vector>

#include "fixtures.h"

namespace foveal::test {
namespace {

class ShortConv : public testing::Test, protected Arrays {
 protected:
  ShortConvArgs args{.x = filled({1, 2, 1}, 5),
                     .weight = filled({1, 4}, 2),
                     .out = poisoned({1, 2, 1}),
                     .activation = Activation::none,
                     .initial_state = filled({1, 1, 3}, 1)};
  ShortConvGradients gradients{.d_out = filled({1, 2, 1}, 1),
                               .d_x = poisoned({1, 2, 1}),
                               .d_weight = poisoned({1, 4}, DType::bfloat16)};
};

TEST_F(ShortConv, UpdatesAStateInPlaceWithoutSlots) {
  const Tensor state = filled({1, 1, 3}, 1);
  args.initial_state = args.final_state = state;
  short_conv(args);
  EXPECT_EQ(values_of(args.out), (std::vector<double>{16, 24}));
  EXPECT_EQ(values_of(state), (std::vector<double>{1, 5, 5}));
}

TEST_F(ShortConv, WritesOnlyTheGradientsThatAreGiven) {
  args.bias = filled({1}, 3);
  short_conv_backward(args, gradients);
  EXPECT_EQ(values_of(gradients.d_x), (std::vector<double>{4, 2}));
  EXPECT_EQ(values_of(gradients.d_weight), (std::vector<double>{2, 2, 6, 10}));
}

TEST_F(ShortConv, RefusesStatesThatPartlyOverlap) {
  const Tensor states = filled({1, 1, 4}, 1);
  args.initial_state = sliced(states, 2, 0, 3);
  args.final_state = sliced(states, 2, 1, 3);
  expect_error([&] { short_conv(args); }, ErrorKind::value, {"final_state overlaps initial_state"});
}

TEST_F(ShortConv, RefusesAGradientThroughAPool) {
  args.state_slots = integers({0});
  expect_error([&] { short_conv_backward(args, gradients); }, ErrorKind::not_implemented,
               {"state_slots"});
}

}  // namespace
}  // namespace foveal::test
