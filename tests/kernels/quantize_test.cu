// `quantize` against its rule, bit for bit, in each of the ways that a tensor is dealt out.
#include "kernels/common/fp8/quantize.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>
#include <random>
#include <type_traits>
#include <vector>

#include "core/arithmetic.h"
#include "core/half.h"
#include "core/quantize_problem.h"
#include "device.h"
#include "fp8_numbers.h"

namespace foveal::testing {
namespace {

using Quantize = KernelTest;

constexpr float kNaN = std::numeric_limits<float>::quiet_NaN();
constexpr float kUnread = 0x1p100F;  // NaN would not do: the search for a scale ignores it
constexpr std::uint8_t kUntouched = 0x5A;
constexpr int kNumSms = 2;

struct Layout {
  RowsShape shape{};
  Strides x = shape.contiguous_strides();
  Strides out = shape.contiguous_strides();
  Strides scale{};
  int x_start = 0;
  int out_start = 0;

  [[nodiscard]] int size(const Strides& strides, int start, int width) const {
    const auto reach = [](std::int64_t stride, int extent) {
      return std::max<std::int64_t>(stride * (extent - 1), 0);
    };
    return static_cast<int>(start + width + reach(strides.batch, shape.batch) +
                            reach(strides.token, shape.tokens) + reach(strides.head, shape.heads));
  }

  // Calls `visit` with each element's offset in x, out and scale.
  template <class Visit>
  void for_each(Visit visit) const {
    for (int row = 0; row < shape.rows(); ++row) {
      const auto at = [&](const Strides& strides) {
        return strides.offset(row / shape.heads / shape.tokens, row / shape.heads % shape.tokens,
                              row % shape.heads);
      };
      for (int i = 0; i < shape.width; ++i)
        visit(x_start + at(x) + i, out_start + at(out) + i, at(scale));
    }
  }
};

// T is float, or BFloat16 if that holds every value. With no `scales`, they are found.
template <class T, class Fp8>
void check(const Layout& layout, const std::vector<float>& values, std::vector<float> scales = {}) {
  const bool finds_scale = scales.empty();
  const DeviceArray<float> device_scales(
      finds_scale ? std::vector(layout.size(layout.scale, 0, 1), kNaN) : scales);
  if (finds_scale) {
    scales.assign(layout.size(layout.scale, 0, 1), kSmallestScale);
    layout.for_each([&](auto x, auto, auto scale) {
      if (std::isfinite(values[x]))
        scales[scale] = std::max(scales[scale], std::abs(values[x]) / Fp8::kLargest);
    });
  }
  std::vector<std::uint8_t> expected(
      layout.size(layout.out, layout.out_start, layout.shape.width + 16), kUntouched);
  const DeviceArray<std::uint8_t> out(expected);
  layout.for_each([&](auto x, auto at, auto scale) {
    expected[at] = nearest_fp8<Fp8>(std::isfinite(values[x]) ? values[x] / scales[scale] : kNaN);
  });

  using Stored = std::conditional_t<sizeof(T) == 4, std::uint32_t, std::uint16_t>;
  const DeviceArray<Stored> x(tabulate<Stored>(static_cast<int>(values.size()), [&](int i) {
    return std::bit_cast<std::uint32_t>(values[i]) >> (32 - 8 * sizeof(T));
  }));
  Scratch scratch;
  gpu::launch_quantize({.shape = layout.shape,
                        .x = {x.data() + layout.x_start,
                              sizeof(T) == 4 ? DType::float32 : DType::bfloat16, layout.x},
                        .out = {out.data() + layout.out_start, Fp8::kDType, layout.out},
                        .scale = {device_scales.data(), layout.scale},
                        .finds_scale = finds_scale},
                       kNumSms, scratch.context());
  synchronize();
  EXPECT_EQ(device_scales.read(), scales);
  EXPECT_EQ(count_differences(out.read(), expected), 0);
}

// Numbers that BFloat16 holds, with a long tail so that the largest is unlike the rest.
std::vector<float> draw(const Layout& layout) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): tests repeat
  std::cauchy_distribution<float> cauchy;
  std::vector<float> values(layout.size(layout.x, layout.x_start, layout.shape.width + 1), kUnread);
  layout.for_each([&](auto x, auto, auto) {
    const float special[] = {kNaN, kInfinity, -kInfinity, 0, -0.0F};
    const unsigned lot = random() % 256;
    const float value = lot < 5 ? special[lot] : cauchy(random);
    values[x] = std::bit_cast<float>(std::bit_cast<std::uint32_t>(value) & 0xFFFF0000);
  });
  return values;
}

void check_every_sharing(Layout layout) {
  const std::vector<float> values = draw(layout);
  const int heads = layout.shape.heads;
  for (const Strides scale :
       {Strides{}, Strides{0, 0, 1}, Strides{heads, 0, 1}, Strides{1, 0, 0}}) {
    SCOPED_TRACE(::testing::Message() << "scale strides " << scale.batch << " " << scale.head);
    layout.scale = scale;
    check<BFloat16, E4M3>(layout, values);
    check<float, E5M2>(layout, values);
  }
  if (layout.shape.rows() == 0) return;
  layout.scale = {std::int64_t{layout.shape.tokens} * heads, heads, 1};
  check<BFloat16, E5M2>(
      layout, values,
      tabulate<float>(static_cast<int>(layout.shape.rows()), [](int i) { return 0.1 + i % 7; }));
}

TEST_F(Quantize, ManyTilesInASet) { check_every_sharing({.shape = {2, 270, 2, 40}}); }
TEST_F(Quantize, OneToken) { check_every_sharing({.shape = {5, 1, 3, 16}}); }
TEST_F(Quantize, NoTokens) { check_every_sharing({.shape = {2, 0, 3, 16}}); }
TEST_F(Quantize, RowsWiderThanABlock) { check_every_sharing({.shape = {1, 5, 2, 2056}}); }
TEST_F(Quantize, OddWidth) { check_every_sharing({.shape = {2, 90, 3, 37}}); }

TEST_F(Quantize, GapsAndOtherOrders) {
  check_every_sharing({.shape = {2, 9, 3, 16}, .x = {800, 24, 256}, .out = {16, 160, 48}});
  check_every_sharing({.shape = {2, 9, 3, 16}, .x = {432, 16, 144}, .out = {432, 16, 144}});
  check_every_sharing({.shape = {2, 9, 3, 16}, .x = {0, -48, 16}, .x_start = 384});
}

TEST_F(Quantize, Unaligned) {
  check_every_sharing({.shape = {2, 9, 3, 16}, .x_start = 1});
  check_every_sharing({.shape = {2, 9, 3, 16}, .out_start = 2});
  check_every_sharing({.shape = {2, 9, 3, 16}, .out = {500, 51, 17}});
}

// An error in the last bit of a quotient shows only next to a tie.
template <class Fp8>
void check_quotients_near_ties() {
  std::vector<float> scales{1,          -3,        0,           kInfinity, 0x1.fffffep0F,
                            0x1.3p-60F, 0x1.7p59F, 0x1.3p-130F, 0x1.7p100F};
  std::mt19937 random(2);  // NOLINT(bugprone-random-generator-seed): tests repeat
  while (scales.size() < 64)
    scales.push_back(std::exp2(std::uniform_real_distribution<float>(-70, 70)(random)));
  std::vector<float> values;
  for (const float scale : scales) {
    for (int code = 0; code < kLargestCode<Fp8>; ++code) {
      const auto tie = static_cast<float>(fp8_tie<Fp8>(code) * scale);
      values.insert(values.end(),
                    {std::nextafter(tie, 0.0F), tie, -tie, std::nextafter(tie, kInfinity)});
    }
    values.insert(values.end(), {-0.0F, -0x1p-149F, -std::numeric_limits<float>::max(), kInfinity});
  }
  const int rows = static_cast<int>(scales.size());
  check<float, Fp8>({.shape = {1, rows, 1, 4 * kLargestCode<Fp8> + 4}, .scale = {0, 1, 0}}, values,
                    scales);
}

TEST_F(Quantize, QuotientsAreThoseOfADivision) {
  check_quotients_near_ties<E4M3>();
  check_quotients_near_ties<E5M2>();
}

}  // namespace
}  // namespace foveal::testing
