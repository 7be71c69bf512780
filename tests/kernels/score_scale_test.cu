#include "kernels/common/score_scale.cuh"

#include <cmath>
#include <cstdint>

#include "arch/sm80/math.cuh"
#include "arch/sm80/thread.cuh"
#include "core/half.h"
#include "device.h"

namespace foveal::testing {
namespace {

using ScoreScale = KernelTest;

struct Division {
  gpu::ScoreScale scale;
  float divisor;
  std::uint32_t* agreements;
};

template <class T>
FOVEAL_KERNEL(32, 1)
void divide_every_number(Division division) {
  std::uint32_t agreements = 0;
  for (int bits = arch::thread_index(); bits < 0x10000; bits += 32) {
    const float x = arch::to_float(T{static_cast<std::uint16_t>(bits)});
    const float quotient = gpu::scaled(x, division.scale);
    if (arch::pack<T>(quotient, 0) == arch::pack<T>(x / division.divisor, 0)) ++agreements;
  }
  arch::atomic_add(division.agreements, agreements);
}

TEST_F(ScoreScale, RoundsAsTheQuotientDoes) {
  for (int head_dim = 8; head_dim <= 128; head_dim += 8) {
    const DeviceArray<std::uint32_t> agreements(1, 0);
    const Division division{gpu::ScoreScale(head_dim), std::sqrt(static_cast<float>(head_dim)),
                            agreements.data()};
    run<divide_every_number<Half>>({}, division);
    run<divide_every_number<BFloat16>>({}, division);
    EXPECT_EQ(agreements.read()[0], 2U * 0x10000) << head_dim;
  }
}

}  // namespace
}  // namespace foveal::testing
