#include "arch/sm80/math.cuh"

#include <immintrin.h>

#include <cmath>
#include <cstdint>
#include <limits>

#include "core/half.h"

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

}  // namespace foveal::emulator

namespace foveal::arch {

using emulator::flush;

float exp2(float x) { return x < -126.0F ? 0.0F : std::exp2(x); }
float log2(float x) { return std::log2(flush(x)); }
float reciprocal(float x) { return flush(1.0F / flush(x)); }
float reciprocal_sqrt(float x) { return 1.0F / std::sqrt(flush(x)); }
float tanh(float x) { return std::tanh(x); }
float to_float(Half x) { return _cvtsh_ss(x.bits); }

}  // namespace foveal::arch
