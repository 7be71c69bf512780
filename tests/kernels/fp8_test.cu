// Conversions to and from FP8, at every code and every tie.
#include <cmath>
#include <cstdint>
#include <limits>
#include <vector>

#include "arch/sm80/math.cuh"
#include "arch/sm80/widen.cuh"
#include "core/arithmetic.h"
#include "core/half.h"
#include "device.h"
#include "fp8_numbers.h"

namespace foveal::testing {
namespace {

using Fp8 = KernelTest;

struct PackParams {
  const float* values;
  std::uint32_t* words;
};

template <class T>
FOVEAL_KERNEL(1024, 1)
void pack_values(const PackParams params) {
  const float* const x = params.values + 4 * arch::thread_index();
  params.words[arch::thread_index()] = arch::pack<T>(x[0], x[1], x[2], x[3]);
}

template <class T>
std::vector<std::uint8_t> pack_all(const std::vector<float>& values) {
  const DeviceArray<float> input(values);
  const DeviceArray<std::uint8_t> out(values.size(), 0xAA);
  run<pack_values<T>>({.threads = static_cast<int>(values.size() / 4)},
                      PackParams{input.data(), reinterpret_cast<std::uint32_t*>(out.data())});
  return out.read();
}

template <class T>
void check_rounding() {
  std::vector<float> values;
  for (int code = 0; code < kLargestCode<T>; ++code) {
    const auto tie = static_cast<float>(fp8_tie<T>(code));
    for (const float x : {static_cast<float>(fp8_value<T>(code)), std::nextafter(tie, 0.0F), tie,
                          std::nextafter(tie, kInfinity)}) {
      values.insert(values.end(), {x, -x});
    }
  }
  EXPECT_EQ(pack_all<T>(values),
            tabulate<std::uint8_t>(static_cast<int>(values.size()),
                                   [&](int i) { return nearest_fp8<T>(values[i]); }));
}

TEST_F(Fp8, PackRoundsToNearestAndTiesToEven) {
  check_rounding<E4M3>();
  check_rounding<E5M2>();
}

TEST_F(Fp8, PackSaturatesAndKeepsNaN) {
  constexpr float kNaN = std::numeric_limits<float>::quiet_NaN();
  const std::vector<float> values{1, 448, 480, -1e9F, kInfinity, -kInfinity, kNaN, -0x1p-140F};
  using Bytes = std::vector<std::uint8_t>;
  EXPECT_EQ(pack_all<E4M3>(values), (Bytes{0x38, 0x7E, 0x7E, 0xFE, 0x7E, 0xFE, 0x7F, 0x80}));
  EXPECT_EQ(pack_all<E5M2>(values), (Bytes{0x3C, 0x5F, 0x60, 0xFB, 0x7B, 0xFB, 0x7F, 0x80}));
}

// For each code: itself alone, and then the pair of it and the code that mirrors it.
template <class T>
FOVEAL_KERNEL(256, 1)
void widen_codes(float* out) {
  const int code = arch::thread_index();
  const std::uint32_t halves =
      arch::to_halves<T>(static_cast<std::uint16_t>(code | (255 - code) << 8));
  out[3 * code] = arch::to_float(T{static_cast<std::uint8_t>(code)});
  out[3 * code + 1] = arch::to_float(Half{static_cast<std::uint16_t>(halves)});
  out[3 * code + 2] = arch::to_float(Half{static_cast<std::uint16_t>(halves >> 16)});
}

template <class T>
void check_widening() {
  const DeviceArray<float> out(3 * 256, 0.3F);
  run<widen_codes<T>>({.threads = 256}, out.data());
  const std::vector<float> values = out.read();
  for (int i = 0; i < 3 * 256; ++i) {
    const double expected = fp8_value<T>(i % 3 == 2 ? 255 - i / 3 : i / 3);
    EXPECT_TRUE(std::isnan(expected) ? std::isnan(values[i]) : values[i] == expected)
        << i << ": " << values[i] << " for " << expected;
  }
}

TEST_F(Fp8, WideningIsExact) {
  check_widening<E4M3>();
  check_widening<E5M2>();
}

FOVEAL_KERNEL(64, 1) void widen_words(float* out) {
  const int first = 4 * arch::thread_index();
  std::uint32_t pairs[2];
  arch::widen_e4m3(0x03020100U + 0x01010101U * first, pairs[0], pairs[1]);
  for (int i = 0; i < 4; ++i)
    out[first + i] = arch::to_float(Half{static_cast<std::uint16_t>(pairs[i / 2] >> i % 2 * 16)});
}

TEST_F(Fp8, WideningAWordKeepsItsOrder) {
  const DeviceArray<float> out(256, 0.3F);
  run<widen_words>({.threads = 64}, out.data());
  const std::vector<float> values = out.read();
  for (int code = 0; code < 256; ++code) {
    const double expected = fp8_value<E4M3>(code);
    EXPECT_TRUE(std::isnan(expected) ? std::isnan(values[code]) : values[code] == expected) << code;
  }
}

}  // namespace
}  // namespace foveal::testing
