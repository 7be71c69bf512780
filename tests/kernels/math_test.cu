#include "arch/sm80/math.cuh"

#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>
#include <vector>

#include "arch/sm80/nan_max.cuh"
#include "core/arithmetic.h"
#include "core/half.h"
#include "device.h"

namespace foveal::testing {
namespace {

using Math = KernelTest;

constexpr float kNaN = std::numeric_limits<float>::quiet_NaN();

struct Evaluation {
  float a, b, c;
  float exp2, log2, reciprocal, reciprocal_sqrt, tanh, fma, abs, unfused, max, half, bfloat16;
  float max_or_nan;
  std::uint32_t halves, bfloat16s, max_halves, shifted, funnel, permuted;
  std::uint32_t chosen, half_products, bfloat16_products;
  int lowest_bit, bit_count;
};

FOVEAL_KERNEL(32, 1) void evaluate_all(Evaluation* it) {
  const float a = it->a;
  const float b = it->b;
  const float c = it->c;
  const std::uint32_t a_bits = arch::float_bits(a);
  it->exp2 = arch::exp2(a);
  it->log2 = arch::log2(a);
  it->reciprocal = arch::reciprocal(a);
  it->reciprocal_sqrt = arch::reciprocal_sqrt(a);
  it->tanh = arch::tanh(a);
  it->fma = arch::fma(a, b, c);
  it->abs = arch::abs(a);
  it->unfused = arch::rounded_product(a, b) + c;
  it->max = arch::max(a, b);
  it->max_or_nan = arch::max_or_nan(a, b);
  it->half = arch::to_float(Half{static_cast<std::uint16_t>(a_bits)});
  it->bfloat16 = arch::to_float(BFloat16{static_cast<std::uint16_t>(a_bits)});
  it->halves = arch::pack<Half>(a, b);
  it->bfloat16s = arch::pack<BFloat16>(a, b);
  it->max_halves = arch::max_halves(a_bits, arch::float_bits(b));
  it->half_products = arch::multiply_pairs<Half>(a_bits, arch::float_bits(b));
  it->bfloat16_products = arch::multiply_pairs<BFloat16>(a_bits, arch::float_bits(b));
  it->shifted = arch::shift_left(a_bits, arch::float_bits(b));
  it->funnel = arch::funnel_shift_right(a_bits, arch::float_bits(b), arch::float_bits(c));
  it->lowest_bit = arch::lowest_bit(a_bits | 0x80000000U);
  it->chosen = arch::choose_bits(a_bits, arch::float_bits(b), arch::float_bits(c));
  it->bit_count = arch::count_bits(a_bits);
  it->permuted = arch::permute_bytes(a_bits, arch::float_bits(b), arch::float_bits(c));
}

Evaluation evaluate(float a, float b = 0, float c = 0) {
  Evaluation inputs{};
  inputs.a = a;
  inputs.b = b;
  inputs.c = c;
  const DeviceArray<Evaluation> evaluation(1, inputs);
  run<evaluate_all>({.threads = 1}, evaluation.data());
  return evaluation.read()[0];
}

Evaluation evaluate_bits(std::uint32_t a, std::uint32_t b = 0, std::uint32_t c = 0) {
  return evaluate(std::bit_cast<float>(a), std::bit_cast<float>(b), std::bit_cast<float>(c));
}

TEST_F(Math, MaxOrNanKeepsEitherNan) {
  EXPECT_EQ(evaluate(-2, 3).max_or_nan, 3);
  EXPECT_EQ(evaluate(-2, -kInfinity).max_or_nan, -2);
  EXPECT_TRUE(std::isnan(evaluate(kNaN, 3).max_or_nan));
  EXPECT_TRUE(std::isnan(evaluate(3, kNaN).max_or_nan));
}

TEST_F(Math, ApproximationsAreClose) {
  for (const float x : {0.01F, 0.3F, 1.7F, 5.5F, 100.25F}) {
    const Evaluation result = evaluate(x);
    const double exact = x;
    EXPECT_NEAR(result.exp2 / std::exp2(exact), 1, 1e-6) << x;
    EXPECT_NEAR(result.log2 / std::log2(exact), 1, 1e-6) << x;
    EXPECT_NEAR(result.reciprocal * exact, 1, 1e-6) << x;
    EXPECT_NEAR(result.reciprocal_sqrt * std::sqrt(exact), 1, 1e-6) << x;
    EXPECT_NEAR(result.tanh / std::tanh(exact), 1, 0x1p-11) << x;
  }
}

TEST_F(Math, SubnormalsAreFlushedAndInfinitiesPass) {
  EXPECT_EQ(evaluate(-130).exp2, 0);
  EXPECT_EQ(evaluate(-kInfinity).exp2, 0);
  EXPECT_EQ(evaluate(0).exp2, 1);
  EXPECT_TRUE(std::isnan(evaluate(kNaN).exp2));
  EXPECT_EQ(evaluate(0x1p-127F).log2, -kInfinity);
  EXPECT_EQ(evaluate(0x1p-127F).reciprocal, kInfinity);
  EXPECT_EQ(evaluate(0x1p127F).reciprocal, 0);
  EXPECT_EQ(evaluate(-kInfinity).tanh, -1);
}

TEST_F(Math, OnlyFmaIsFused) {
  const Evaluation result = evaluate(1 + 0x1p-13F, 1 - 0x1p-13F, -1);
  EXPECT_EQ(result.fma, -0x1p-26F);
  EXPECT_EQ(result.unfused, 0);
}

TEST_F(Math, AbsDropsTheSign) {
  EXPECT_EQ(evaluate(-2.5F).abs, 2.5F);
  EXPECT_EQ(evaluate(0.5F).abs, 0.5F);
}

TEST_F(Math, MaxIgnoresOneNaN) {
  EXPECT_EQ(evaluate(-3, 2).max, 2);
  EXPECT_EQ(evaluate(3, 2).max, 3);
  EXPECT_EQ(evaluate(kNaN, -kInfinity).max, -kInfinity);
  EXPECT_EQ(evaluate(-1, kNaN).max, -1);
}

TEST_F(Math, PairsMultiplySideBySide) {  // 2 * 3, and -1 * 0
  EXPECT_EQ(evaluate_bits(0x4000'BC00, 0x4200'0000).half_products, 0x4600'8000U);
  EXPECT_EQ(evaluate_bits(0x4000'BF80, 0x4040'0000).bfloat16_products, 0x40C0'8000U);
}

TEST_F(Math, MaxHalvesComparesEachHalfAsANumber) {
  EXPECT_EQ(evaluate_bits(0x4000'3C00, 0x3C00'4200).max_halves, 0x4000'4200U);  // 2, 1 and 1, 3
  EXPECT_EQ(evaluate_bits(0xC000'C200, 0xBC00'3C00).max_halves, 0xBC00'3C00U);  // -2, -3 and -1, 1
  EXPECT_EQ(evaluate_bits(0xFC00'7C00, 0x0001'7BFF).max_halves, 0x0001'7C00U);  // the extremes
}

// The result is the canonical NaN, whichever NaN came in.
TEST_F(Math, MaxHalvesKeepsANaN) {
  EXPECT_EQ(evaluate_bits(0x3C00'7E00, 0x4000'7C00).max_halves, 0x4000'7FFFU);
  EXPECT_EQ(evaluate_bits(0x4000'7C00, 0x3C00'7E00).max_halves, 0x4000'7FFFU);
  EXPECT_EQ(evaluate_bits(0xFE00'3C00, 0x4000'4000).max_halves, 0x7FFF'4000U);
  EXPECT_EQ(evaluate_bits(0x4000'4000, 0xFE00'3C00).max_halves, 0x7FFF'4000U);
}

TEST_F(Math, PackRoundsTiesToEven) {
  EXPECT_EQ(evaluate(1 + 0x1p-11F, 1 + 0x3p-11F).halves, 0x3C02'3C00U);
  EXPECT_EQ(evaluate(65519, -65520).halves, 0xFC00'7BFFU);
  EXPECT_EQ(evaluate(0x3p-25F, kNaN).halves, 0x7FFF'0002U);
  EXPECT_EQ(evaluate(1 + 0x1p-8F, 1 + 0x3p-8F).bfloat16s, 0x3F82'3F80U);
  EXPECT_EQ(evaluate(-std::numeric_limits<float>::max(), kNaN).bfloat16s, 0x7FFF'FF80U);
}

TEST_F(Math, DequantizingIsExact) {
  EXPECT_EQ(evaluate_bits(0xC248).half, -3.140625F);
  EXPECT_EQ(evaluate_bits(0x0001).half, 0x1p-24F);
  EXPECT_EQ(evaluate_bits(0x7C00).half, kInfinity);
  EXPECT_EQ(evaluate_bits(0xC049).bfloat16, -3.140625F);
}

TEST_F(Math, BitsAreFoundAndShifted) {
  EXPECT_EQ(evaluate_bits(0x0A00).lowest_bit, 9);
  EXPECT_EQ(evaluate_bits(0).lowest_bit, 31);
  EXPECT_EQ(evaluate_bits(0x12345678, 0x0BCDEF01, 0).funnel, 0x12345678U);
  EXPECT_EQ(evaluate_bits(0x12345678, 0x0BCDEF01, 8).funnel, 0x01123456U);
  EXPECT_EQ(evaluate_bits(0x12345678, 0x0BCDEF01, 40).funnel, 0x0BCDEF01U);
}

TEST_F(Math, BitsAreChosenCountedAndPermuted) {
  EXPECT_EQ(evaluate_bits(0x0F0F00FF, 0x12345678, 0x3ABCDEF0).chosen, 0x32B4DE78U);
  EXPECT_EQ(evaluate_bits(0).bit_count, 0);
  EXPECT_EQ(evaluate_bits(0x80F00A01).bit_count, 8);
  EXPECT_EQ(evaluate_bits(0x33221180, 0x776655F4, 0x4072).permuted, 0xF4807722U);
}

TEST_F(Math, ShiftLeftGivesZeroFrom32On) {
  EXPECT_EQ(evaluate_bits(0x12345679, 0).shifted, 0x12345679U);
  EXPECT_EQ(evaluate_bits(0x12345679, 8).shifted, 0x34567900U);
  EXPECT_EQ(evaluate_bits(0x12345679, 31).shifted, 0x80000000U);
  for (const std::uint32_t shift : {32U, 33U, 64U, 256U, 0x80000000U, ~0U}) {
    EXPECT_EQ(evaluate_bits(0x12345679, shift).shifted, 0U) << shift;
  }
}

}  // namespace
}  // namespace foveal::testing
