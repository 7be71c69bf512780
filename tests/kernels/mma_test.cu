#include "arch/sm80/mma.cuh"

#include <cstdint>
#include <vector>

#include "arch/sm80/thread.cuh"
#include "core/half.h"
#include "device.h"
#include "matrices.cuh"

namespace foveal::testing {
namespace {

using WarpProducts = KernelTest;

struct WarpProductParams {
  const std::uint16_t* a;  // 16 x 16
  const std::uint16_t* b;  // transposed, 8 x 16
  float* d;                // 16 x 8
};

FOVEAL_DEVICE std::uint32_t pair_at(const std::uint16_t* matrix, int row, int k) {
  return matrix[16 * row + k] | std::uint32_t{matrix[16 * row + k + 1]} << 16;
}

// The fragments are those that the PTX manual gives for mma.m16n8k16 and m16n8k8.
template <class T>
FOVEAL_KERNEL(32, 1)
void add_product(WarpProductParams params) {
  const int group = arch::thread_index() / 4;
  const int first = 2 * (arch::thread_index() % 4);
  const std::uint32_t a[4] = {pair_at(params.a, group, first), pair_at(params.a, group + 8, first),
                              pair_at(params.a, group, first + 8),
                              pair_at(params.a, group + 8, first + 8)};
  const auto place = [&](int i) { return 8 * (group + 8 * (i / 2)) + first + i % 2; };
  float d[4];
  for (int i = 0; i < 4; ++i) d[i] = params.d[place(i)];
  arch::mma<T>(d, a, pair_at(params.b, group, first), pair_at(params.b, group, first + 8));
  for (int half = 0; half < 2; ++half)  // the same product again, in two parts
    arch::mma_k8<T>(d, a[2 * half], a[2 * half + 1], pair_at(params.b, group, first + 8 * half));
  for (int i = 0; i < 4; ++i) params.d[place(i)] = d[i];
}

template <class T>
void check_product() {
  const Matrix a(16, 16, 1);
  const Matrix b(8, 16, 2);
  const DeviceArray<std::uint16_t> a_elements(encode<T>(a));
  const DeviceArray<std::uint16_t> b_elements(encode<T>(b));
  const auto start = tabulate<float>(16 * 8, [](int i) { return 1000 * (i + 1); });
  const DeviceArray<float> d(start);
  run<add_product<T>>(
      {}, WarpProductParams{.a = a_elements.data(), .b = b_elements.data(), .d = d.data()});
  const std::vector<float> product = reference_product(a, b);
  EXPECT_EQ(d.read(), tabulate<float>(16 * 8, [&](int i) { return start[i] + 2 * product[i]; }));
}

TEST_F(WarpProducts, HalvesAddToTheAccumulator) { check_product<Half>(); }

TEST_F(WarpProducts, BFloat16sAddToTheAccumulator) { check_product<BFloat16>(); }

}  // namespace
}  // namespace foveal::testing
