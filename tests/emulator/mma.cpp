// A warp's synchronous matrix product.
#include "arch/sm80/mma.cuh"

#include <cstdint>

#include "arch/sm80/math.cuh"
#include "core/half.h"
#include "machine.h"
#include "scheduler.h"

namespace foveal::emulator {
namespace {

struct MmaLane {
  float* d;
  const std::uint32_t* a;
  std::uint32_t b[2];
};

}  // namespace

void mma(bool is_half, float* d, const std::uint32_t (&a)[4], std::uint32_t b_low,
         std::uint32_t b_high) {
  MmaLane mine{d, a, {b_low, b_high}};
  if (!gather_full_warp("mma", &mine)) return;
  const auto element = [&](std::uint32_t pair, int k) {
    const auto bits = static_cast<std::uint16_t>(pair >> (k % 2 * 16));
    return is_half ? arch::to_float(Half{bits}) : arch::to_float(BFloat16{bits});
  };
  float left[16][16];
  float right[8][16];
  for (int k = 0; k < 16; ++k) {
    for (int i = 0; i < 16; ++i) {
      const MmaLane& holder = operand_of<MmaLane>(i % 8 * 4 + k % 8 / 2);
      left[i][k] = element(holder.a[i / 8 + k / 8 * 2], k);
      if (i < 8) right[i][k] = element(holder.b[k / 8], k);
    }
  }
  for (int row = 0; row < 16; ++row) {
    for (int column = 0; column < 8; ++column) {
      float& sum = operand_of<MmaLane>(row % 8 * 4 + column / 2).d[row / 8 * 2 + column % 2];
      for (int k = 0; k < 16; ++k) sum += left[row][k] * right[column][k];
    }
  }
  release_warp();
}

}  // namespace foveal::emulator
