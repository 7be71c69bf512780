// Conversions to and from FP8, at every code and every tie.
#include <cmath>
#include <cstdint>
#include <limits>
#include <vector>

#include "arch/sm80/dequantize.cuh"
#include "arch/sm80/fp8_bits.h"
#include "arch/sm80/math.cuh"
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
  std::uint8_t* bytes;  // as cards without the instruction find them
};

template <class T>
FOVEAL_KERNEL(1024, 1)
void pack_values(const PackParams params) {
  const float* const x = params.values + 4 * arch::thread_index();
  params.words[arch::thread_index()] = arch::pack<T>(x[0], x[1], x[2], x[3]);
  for (int i = 0; i < 4; ++i)
    params.bytes[4 * arch::thread_index() + i] = arch::nearest_fp8_bits<T>(x[i]);
}

template <class T>
std::vector<std::uint8_t> pack_all(const std::vector<float>& values) {
  const DeviceArray<float> input(values);
  const DeviceArray<std::uint8_t> out(values.size(), 0xAA);
  const DeviceArray<std::uint8_t> bytes(values.size(), 0xAA);
  run<pack_values<T>>(
      {.threads = static_cast<int>(values.size() / 4)},
      PackParams{input.data(), reinterpret_cast<std::uint32_t*>(out.data()), bytes.data()});
  EXPECT_EQ(bytes.read(), out.read());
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
void dequantize_codes(float* out) {
  const int code = arch::thread_index();
  const std::uint32_t halves =
      arch::to_halves<T>(static_cast<std::uint16_t>(code | (255 - code) << 8));
  out[3 * code] = arch::to_float(T{static_cast<std::uint8_t>(code)});
  out[3 * code + 1] = arch::to_float(Half{static_cast<std::uint16_t>(halves)});
  out[3 * code + 2] = arch::to_float(Half{static_cast<std::uint16_t>(halves >> 16)});
}

template <class T>
void check_dequantizing() {
  const DeviceArray<float> out(3 * 256, 0.3F);
  run<dequantize_codes<T>>({.threads = 256}, out.data());
  const std::vector<float> values = out.read();
  for (int i = 0; i < 3 * 256; ++i) {
    const double expected = fp8_value<T>(i % 3 == 2 ? 255 - i / 3 : i / 3);
    EXPECT_TRUE(std::isnan(expected) ? std::isnan(values[i]) : values[i] == expected)
        << i << ": " << values[i] << " for " << expected;
  }
}

TEST_F(Fp8, DequantizingIsExact) {
  check_dequantizing<E4M3>();
  check_dequantizing<E5M2>();
}

// Every code, and then every code again as cards without the instruction dequantize it.
FOVEAL_KERNEL(64, 1) void dequantize_words(float* out) {
  const int first = 4 * arch::thread_index();
  const std::uint32_t word = 0x03020100U + 0x01010101U * first;
  std::uint32_t pairs[2];
  arch::dequantize_e4m3(word, pairs[0], pairs[1]);
  for (int i = 0; i < 4; ++i) {
    const auto half = [&](std::uint32_t pair) {
      return arch::to_float(Half{static_cast<std::uint16_t>(pair >> i % 2 * 16)});
    };
    const std::uint32_t spread = arch::permute_bytes(word, 0, i < 2 ? 0x1404 : 0x3424);
    out[first + i] = half(pairs[i / 2]);
    out[256 + first + i] = 256 * half(arch::shrunk_halves_of_e4m3(spread));
  }
}

TEST_F(Fp8, DequantizingAWordKeepsItsOrder) {
  const DeviceArray<float> out(2 * 256, 0.3F);
  run<dequantize_words>({.threads = 64}, out.data());
  const std::vector<float> values = out.read();
  for (int i = 0; i < 2 * 256; ++i) {
    const double expected = fp8_value<E4M3>(i % 256);
    EXPECT_TRUE(std::isnan(expected) ? std::isnan(values[i]) : values[i] == expected) << i;
  }
}

}  // namespace
}  // namespace foveal::testing
