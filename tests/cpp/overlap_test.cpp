#include <algorithm>
#include <random>

#include "fixtures.h"

namespace foveal::test {
namespace {

using Overlap = ApiTest;

TEST_F(Overlap, InterleavedViewsOfOneBufferAreApart) {
  for (const int axis : {0, 1, 2, 3}) {
    Index shape{2, 40, 3, 16};
    shape.insert(shape.begin() + axis, 4);
    const Tensor buffer = gaussian(shape);
    const AttentionArgs args{.q = selected(buffer, axis, 0),
                             .k = selected(buffer, axis, 1),
                             .v = selected(buffer, axis, 3),
                             .out = selected(buffer, axis, 2)};
    const Tensor apart = poisoned({2, 40, 3, 16});
    attention({args.q, args.k, args.v, apart});
    attention(args);
    EXPECT_EQ(values_of(args.out), values_of(apart));
  }
}

TEST_F(Overlap, IsRefusedExactlyWhenElementsAreShared) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): tests must repeat
  const auto below = [&](std::int64_t limit) {
    return static_cast<std::int64_t>(random() % limit);
  };
  const Tensor buffer = filled({5, 5, 5, 20}, 0);
  const auto random_view = [&] {
    Tensor view = sliced(buffer, 3, below(13), 8);
    for (int axis = 0; axis < 3; ++axis) {
      const std::int64_t step = 1 + below(3);
      view = sliced(view, axis, below(5 - step), 2);
      view.strides[axis] *= step;
      if (below(2) == 0) view = flipped(view, axis);
    }
    return transposed(view, static_cast<int>(below(3)), static_cast<int>(below(3)));
  };

  AttentionArgs args = make_args({2, 2, 2, 2, 2, 8});
  int refusals = 0;
  constexpr int kTrials = 1000;
  for (int trial = 0; trial < kTrials; ++trial) {
    args.q = random_view();
    args.out = random_view();
    fill(args.q, 0);
    fill(args.out, 1);
    if (std::ranges::count(values_of(args.q), 1) > 0) {
      expect_error([&] { attention(args); }, ErrorKind::value, {"out overlaps q"});
      ++refusals;
    } else {
      ASSERT_NO_THROW(attention(args));
    }
  }
  EXPECT_GT(refusals, kTrials / 10);
  EXPECT_LT(refusals, kTrials * 9 / 10);
}

}  // namespace
}  // namespace foveal::test
