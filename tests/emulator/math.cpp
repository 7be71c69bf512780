#include "arch/sm80/math.cuh"

#include <immintrin.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>

#include "core/half.h"
#include "foveal/tensor.h"

namespace foveal::emulator {
namespace {

constexpr std::uint32_t kRoundedNaN = 0x7FFF;  // what the GPU gives in both 16-bit formats

float flush(float x) {
  return std::abs(x) < std::numeric_limits<float>::min() ? std::copysign(0.0F, x) : x;
}

std::uint32_t round_to_half(float x) {
  return std::isnan(x) ? kRoundedNaN : _cvtss_sh(x, _MM_FROUND_TO_NEAREST_INT);
}

std::uint32_t round_to_bfloat16(float x) {
  const std::uint32_t bits = arch::float_bits(x);
  return std::isnan(x) ? kRoundedNaN : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

}  // namespace

std::uint32_t pack_halves(float low, float high) {
  return round_to_half(low) | round_to_half(high) << 16;
}

std::uint32_t pack_bfloat16s(float low, float high) {
  return round_to_bfloat16(low) | round_to_bfloat16(high) << 16;
}

std::uint32_t round_to_fp8(DType dtype, float x) {
  if (std::isnan(x)) return 0x7F;
  const bool e4m3 = dtype == E4M3::kDType;
  const int fraction_bits = e4m3 ? 3 : 2;
  const int least_exponent = e4m3 ? -6 : -14;
  const float size = std::min(std::abs(x), e4m3 ? E4M3::kLargest : E5M2::kLargest);
  const int exponent =
      std::max(static_cast<int>(arch::float_bits(size) >> 23) - 127, least_exponent);
  const float step = arch::float_from_bits((127 + exponent - fraction_bits) << 23);
  // The count includes the implicit bit, so rounding up to a power of two carries as it should.
  const auto steps = static_cast<std::uint32_t>(std::nearbyint(size / step));
  return (std::signbit(x) ? 0x80 : 0) + ((exponent - least_exponent) << fraction_bits) + steps;
}

}  // namespace foveal::emulator

namespace foveal::arch {

using emulator::flush;

float exp2(float x) { return x < -126.0F ? 0.0F : std::exp2(x); }
float log2(float x) { return std::log2(flush(x)); }
float reciprocal(float x) { return flush(1.0F / flush(x)); }
float reciprocal_sqrt(float x) { return 1.0F / std::sqrt(flush(x)); }
float tanh(float x) { return std::tanh(x); }
float to_float(Half x) { return _cvtsh_ss(x.bits); }
float to_float(E5M2 x) { return _cvtsh_ss(x.bits << 8); }

float to_float(E4M3 x) {
  if ((x.bits & 0x7F) == 0x7F) return std::numeric_limits<float>::quiet_NaN();
  return _cvtsh_ss((x.bits & 0x80) << 8 | (x.bits & 0x7F) << 7) * 256;  // Half's bias is 8 more
}

}  // namespace foveal::arch
