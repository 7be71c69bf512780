#include "arch/sm90/wgmma.cuh"

#include <cstdint>
#include <limits>
#include <vector>

#include "arch/sm80/memory.cuh"
#include "arch/sm90/memory.cuh"
#include "core/half.h"
#include "device.h"
#include "matrices.cuh"

namespace foveal::testing {
namespace {

using Products = KernelTest;
using arch::Major;

constexpr int kSteps = 4;
constexpr int kDepthBytes = 32 * kSteps;
constexpr int kBOffset = 16 * 1024;
constexpr int kImageBytes = 64 * 1024;
constexpr float kStart = 1000;

enum class ASource : std::uint8_t { k_major, mn_major, registers };

// Descriptors for each step along K, with addresses counted from the start of the image.
struct Descriptors {
  std::uint64_t steps[kSteps];
};

// Puts a matrix in an image of shared memory as atoms of 8 lines, each line as wide as the swizzle.
// Atoms follow each other down the lines, and then, after a gap, along the contiguous axis.
template <class T>
Descriptors place(const Matrix& matrix, Major major, int swizzle_bytes, int base,
                  std::vector<Bits<T>>& image) {
  constexpr int kBytes = sizeof(T);
  const bool k_major = major == Major::k;
  const int width = swizzle_bytes == 0 ? 16 : swizzle_bytes;
  const int down = 8 * width;
  const int along =
      (k_major ? matrix.rows : matrix.depth) * width + (swizzle_bytes == 0 ? 256 : 1024);
  const auto offset = [&](int row, int k) {
    const int line = k_major ? row : k;
    const int byte = kBytes * (k_major ? k : row);
    const int key = line % 8 * width / 128;
    return base + byte / width * along + line * width + (byte % width ^ 16 * key);
  };
  for (int row = 0; row < matrix.rows; ++row) {
    for (int k = 0; k < matrix.depth; ++k)
      image.at(offset(row, k) / kBytes) = encode<T>(matrix.at(row, k));
  }

  const bool exchanged = !k_major && swizzle_bytes == 0;
  const std::uint64_t leading = exchanged ? down : along;
  const std::uint64_t stride = exchanged ? along : down;
  const std::uint64_t mode = swizzle_bytes == 0 ? 0 : 3 - swizzle_bytes / 64;
  Descriptors descriptors{};
  for (int step = 0; step < kSteps; ++step) {
    descriptors.steps[step] =
        offset(0, 32 / kBytes * step) / 16 | leading / 16 << 16 | stride / 16 << 32 | mode << 62;
  }
  return descriptors;
}

struct ProductParams {
  const arch::Bytes16* image;
  const std::uint32_t* a_words;  // row-major
  Descriptors a;
  Descriptors b;
  bool accumulate;
  float* out;
};

FOVEAL_DEVICE std::uint64_t load_image(const arch::Bytes16* image) {
  auto& chunks = arch::shared_storage<arch::Bytes16[kImageBytes / 16]>();
  for (int i = arch::thread_index(); i < kImageBytes / 16; i += 128) {
    arch::store_shared(&chunks[i], image[i]);
  }
  arch::fence_async_proxy();
  arch::sync_block();
  return start_field(&chunks);
}

template <class A, class B, int N, ASource Source, Major BMajor>
FOVEAL_KERNEL(128, 1)
void multiply(const FOVEAL_GRID_CONSTANT ProductParams params) {
  const std::uint64_t base = load_image(params.image);
  const int thread = arch::thread_index();
  std::uint32_t a[kSteps][4];
#pragma unroll
  for (int i = 0; i < 4 * kSteps; ++i) {
    const int row = thread / 32 * 16 + thread % 32 / 4 + i % 2 * 8;
    a[i / 4][i % 4] = params.a_words[row * kDepthBytes / 4 + i / 2 * 4 + thread % 4];
    arch::pin(a[i / 4][i % 4]);
  }
  float d[N / 2];
#pragma unroll
  for (float& value : d) value = kStart;
  pin_all(d);

  arch::wgmma_fence();
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    const std::uint64_t b = base + params.b.steps[step];
    const bool accumulate = params.accumulate || step > 0;
    if constexpr (is_fp8(A::kDType) && Source == ASource::registers) {
      arch::wgmma_fp8<A, B, N>(d, a[step], b, accumulate);
    } else if constexpr (is_fp8(A::kDType)) {
      arch::wgmma_fp8<A, B, N>(d, base + params.a.steps[step], b, accumulate);
    } else if constexpr (Source == ASource::registers) {
      arch::wgmma<A, N, BMajor>(d, a[step], b, accumulate);
    } else {
      constexpr Major kAMajor = Source == ASource::k_major ? Major::k : Major::mn;
      arch::wgmma<A, N, kAMajor, BMajor>(d, base + params.a.steps[step], b, accumulate);
    }
  }
  arch::wgmma_commit();
  arch::wgmma_wait<0>();
  pin_all(d);
  write_accumulator(d, params.out);
}

template <class A, int N, ASource Source, Major BMajor, class B = A>
void check_product() {
  constexpr int kDepth = kDepthBytes / sizeof(A);
  const Matrix a(64, kDepth, 1);
  const Matrix b(N, kDepth, 2);
  const DeviceArray<Bits<A>> a_rows(encode<A>(a));
  for (const int swizzle_bytes : {128, 64, 32, 0}) {
    SCOPED_TRACE(::testing::Message() << "N " << N << ", swizzle " << swizzle_bytes);
    std::vector<Bits<A>> image(kImageBytes / sizeof(A), std::numeric_limits<Bits<A>>::max());
    ProductParams params{};
    if (Source != ASource::registers) {
      const Major major = Source == ASource::k_major ? Major::k : Major::mn;
      params.a = place<A>(a, major, swizzle_bytes, 0, image);
    }
    params.b = place<B>(b, BMajor, swizzle_bytes, kBOffset, image);
    const DeviceArray<Bits<A>> device_image(image);
    params.image = reinterpret_cast<const arch::Bytes16*>(device_image.data());
    params.a_words = reinterpret_cast<const std::uint32_t*>(a_rows.data());
    for (const bool accumulate : {false, true}) {
      const DeviceArray<float> out(64 * N, std::numeric_limits<float>::quiet_NaN());
      params.accumulate = accumulate;
      params.out = out.data();
      run<multiply<A, B, N, Source, BMajor>>({.threads = 128, .shared_bytes = kImageBytes}, params);
      EXPECT_EQ(out.read(), reference_product(a, b, accumulate ? kStart : 0));
    }
  }
}

TEST_F(Products, KMajorTimesKMajor) {
  check_product<BFloat16, 128, ASource::k_major, Major::k>();
  check_product<Half, 176, ASource::k_major, Major::k>();
}

TEST_F(Products, KMajorTimesMnMajor) { check_product<Half, 256, ASource::k_major, Major::mn>(); }

TEST_F(Products, MnMajorTimesKMajor) { check_product<BFloat16, 16, ASource::mn_major, Major::k>(); }

TEST_F(Products, MnMajorTimesMnMajor) { check_product<Half, 64, ASource::mn_major, Major::mn>(); }

TEST_F(Products, RegistersTimesKMajor) { check_product<Half, 80, ASource::registers, Major::k>(); }

TEST_F(Products, RegistersTimesMnMajor) {
  check_product<Half, 128, ASource::registers, Major::mn>();
  check_product<BFloat16, 96, ASource::registers, Major::mn>();  // one and a half atoms
}

TEST_F(Products, Fp8FromSharedMemory) {
  check_product<E4M3, 128, ASource::k_major, Major::k, E4M3>();
  check_product<E5M2, 160, ASource::k_major, Major::k, E5M2>();
  check_product<E4M3, 64, ASource::k_major, Major::k, E5M2>();
  check_product<E5M2, 16, ASource::k_major, Major::k, E4M3>();
}

TEST_F(Products, Fp8FromRegisters) {
  check_product<E4M3, 256, ASource::registers, Major::k, E4M3>();
  check_product<E5M2, 96, ASource::registers, Major::k, E5M2>();
  check_product<E4M3, 192, ASource::registers, Major::k, E5M2>();
  check_product<E5M2, 32, ASource::registers, Major::k, E4M3>();
}

}  // namespace
}  // namespace foveal::testing
