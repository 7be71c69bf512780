#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <numeric>
#include <vector>

#include "attention_fixtures.h"
#include "reference.h"

namespace foveal::test {
namespace {

constexpr std::array kFp8Types{DType::float8_e4m3, DType::float8_e5m2};

float largest_of(DType dtype) { return dtype == DType::float8_e4m3 ? 448 : 57344; }

bool same_number(double a, double b) {
  return std::isnan(a) ? std::isnan(b) : a == b && std::signbit(a) == std::signbit(b);
}

class Fp8 : public AttentionTest {
 protected:
  Tensor unequal_scales(const Index& shape) {
    const Tensor scales = gaussian(shape);
    for (const Index& at : indices_of(scales)) set(scales, at, std::exp(get(scales, at) / 4));
    return scales;
  }

  Tensor every_code(const Index& shape, DType dtype) {
    const Tensor codes = filled(shape, 0, dtype);
    std::iota(static_cast<std::uint8_t*>(codes.data), static_cast<std::uint8_t*>(codes.data) + 256,
              0);
    return codes;
  }

  // Of `args.scale` as it is after the call.
  static void expect_nearest_quotients(const QuantizeArgs& args) {
    const float limit = largest_of(args.out.dtype);
    for (const Index& at : indices_of(args.x)) {
      const auto scale =
          static_cast<float>(get(args.scale, {at.end() - args.scale.rank, at.end()}));
      const auto x = static_cast<float>(get(args.x, at));
      const float quotient = std::isfinite(x) ? x / scale : NAN;
      const double expected = rounded(std::clamp(quotient, -limit, limit), args.out.dtype);
      ASSERT_PRED2(same_number, get(args.out, at), expected) << "for " << quotient;
    }
  }
};
FOVEAL_FOR_EACH_INSTRUCTION_SET(Fp8);

TEST_P(Fp8, EveryCodeIsReadExactly) {
  for (const DType dtype : kFp8Types) {
    for (const std::int64_t queries : kQueryCounts) {
      AttentionArgs args = make_args({1, queries, 1, 1, 1, 8, 256, dtype});
      args.v = every_code({1, 1, 1, 256}, dtype);
      fill(args.out, 7);
      attention(args);
      for (const Index& at : indices_of(args.out)) {
        ASSERT_PRED2(same_number, get(args.out, at), get(args.v, at) + 0.0) << "code " << at[3];
      }
    }
  }
}

TEST_P(Fp8, ScalesOfEveryShape) {
  for (const DType dtype : kFp8Types) {
    for (const std::int64_t size : {8, 24, 128}) {
      const Shape shape{.keys = 70, .head_dim = size, .value_dim = 136 - size, .dtype = dtype};
      check_with([](AttentionArgs&) {}, shape);
      check_with(
          [&](AttentionArgs& args) {
            args.q_scale = unequal_scales({2, 1, 4, 1});
            args.k_scale = flipped(unequal_scales({2, 1}), 0);
            args.v_scale = unequal_scales({});
          },
          shape);
    }
  }
}

TEST_P(Fp8, ScalesFollowPackedSequencesAndSplitKeys) {
  AttentionArgs args = make_args({1, 40, 2400, 4, 2, 8, 8, DType::float8_e4m3});
  pack_queries(args, {1, 3, 38});
  pack_keys(args, {0, 2300, 2390});
  poison_keys(args, 2390, 10);
  args.q_scale = unequal_scales({2, 1, 4, 1});
  args.k_scale = unequal_scales({2, 1, 2, 1});
  args.v_scale = unequal_scales({2, 1, 2, 1});
  args.softcap = 3;
  check(args);
  args.sinks = gaussian({4});
  args.out = poisoned({40, 4, 8}, DType::bfloat16);
  check(args);
}

TEST_P(Fp8, ScalesFollowHeadsUnderMasks) {
  for (const bool blocks : {false, true}) {
    check_with(
        [&](AttentionArgs& args) {
          const Tensor keep = gaussian({1, 4, args.q.shape[1], 150}, DType::boolean);
          if (blocks) {
            args.block_mask = {1, 1, keep};
          } else {
            args.mask = keep;
          }
          args.q_scale = unequal_scales({4, 1});
          args.k_scale = unequal_scales({2, 1, 2, 1});
          args.v_scale = unequal_scales({2, 1, 2, 1});
        },
        {.keys = 150, .dtype = DType::float8_e5m2});
  }
}

TEST_P(Fp8, QuantizeRoundsTiesToEvenAndSaturates) {
  for (const DType dtype : kFp8Types) {
    // Each number, the points half-way to its neighbours, and the fp32 numbers next to those.
    std::vector<float> inputs{1e-45F, 1e9F, -1e9F, INFINITY, -INFINITY, 3e38F, -3e38F, -1e-45F};
    const std::vector<double> numbers = values_of(every_code({256}, dtype));
    for (std::size_t code = 0; code < numbers.size(); ++code) {
      const auto tie = static_cast<float>((numbers[code] + numbers[(code + 1) % 256]) / 2);
      inputs.insert(inputs.end(), {static_cast<float>(numbers[code]), tie,
                                   std::nextafter(tie, 0.0F), std::nextafter(tie, 2 * tie)});
    }
    const std::int64_t tokens = std::ssize(inputs) / 24;
    const QuantizeArgs args{.x = Tensor::contiguous(inputs.data(), DType::float32, {tokens, 1, 24}),
                            .out = filled({tokens, 1, 24}, 7, dtype),
                            .scale = filled({}, 1),
                            .find_scale = false};
    ASSERT_EQ(tokens * 24, std::ssize(inputs));
    quantize(args);
    expect_nearest_quotients(args);
  }
}

TEST_P(Fp8, QuantizeFindsScalesFromFiniteNumbers) {
  for (const DType source : {DType::float32, DType::float16, DType::bfloat16}) {
    const Tensor x = transposed(gaussian({2, 3, 150, 24}, source), 1, 2);
    set(x, {0, 3, 0, 23}, kNaN);
    set(x, {1, 149, 1, 0}, -kInf);
    fill(sliced(sliced(x, 0, 1, 1), 2, 2, 1), 0);
    for (const DType dtype : kFp8Types) {
      for (const Index& shape : {Index{1, 1, 1, 1}, {1, 1, 3, 1}, {2, 1, 1, 1}, {2, 1, 3, 1}}) {
        const Tensor expected = filled(shape, 0x1p-126F);
        for (const Index& at : indices_of(x)) {
          const float scale = std::abs(static_cast<float>(get(x, at))) / largest_of(dtype);
          if (std::isfinite(scale) && scale > get(expected, at)) set(expected, at, scale);
        }
        const QuantizeArgs args{x, flipped(poisoned({2, 150, 3, 24}, dtype), 1), poisoned(shape)};
        quantize(args);
        EXPECT_EQ(values_of(args.scale), values_of(expected));
        expect_nearest_quotients(args);
      }
    }
  }
}

TEST_P(Fp8, QuantizeTakesAScaleForEachToken) {
  const QuantizeArgs args{.x = gaussian({2, 70, 3, 8}),
                          .out = poisoned({2, 70, 3, 8}, DType::float8_e4m3),
                          .scale = unequal_scales({70, 3, 1}),
                          .find_scale = false};
  const std::vector<double> scales = values_of(args.scale);
  quantize(args);
  EXPECT_EQ(values_of(args.scale), scales);
  expect_nearest_quotients(args);
}

TEST_P(Fp8, NoTokensGiveTheSmallestScale) {
  const Tensor scale = poisoned({2, 1});
  quantize({gaussian({0, 2, 8}), poisoned({0, 2, 8}, DType::float8_e5m2), scale});
  EXPECT_EQ(values_of(scale), std::vector<double>(2, 0x1p-126F));
}

using QuantizeErrors = ApiTest;

TEST_F(QuantizeErrors, LeaveTheOutputAlone) {
  const Tensor x = gaussian({5, 2, 8});
  const Tensor out = filled({5, 2, 8}, 7, DType::float8_e4m3);
  expect_error([&] { quantize({x, poisoned({5, 2, 8}), poisoned({})}); }, ErrorKind::type,
               {"out has dtype float32", "float8_e4m3"});
  expect_error([&] { quantize({x, out, poisoned({3, 1})}); }, ErrorKind::value,
               {"scale has shape [3, 1]"});
  expect_error([&] { quantize({x, out, poisoned({5, 2, 1})}); }, ErrorKind::value,
               {"scale has shape [5, 2, 1]", "tokens"});
  EXPECT_EQ(values_of(out), std::vector<double>(80, 7));
}

}  // namespace
}  // namespace foveal::test
