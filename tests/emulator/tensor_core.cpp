#include "tensor_core.h"

#include <immintrin.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <ios>
#include <span>
#include <vector>

#include "arch/sm80/math.cuh"
#include "arch/sm90/wgmma.cuh"
#include "core/half.h"
#include "failure.h"
#include "foveal/tensor.h"
#include "machine.h"
#include "shared_memory.h"

namespace foveal::emulator {
namespace {

constexpr int kFp8Depth = 32;

// Of 16-bit operands.
constexpr int kDepth = 16;
constexpr int kChunkElements = 8;

// The PTX manual's "Matrix Descriptor Format", in bytes.
struct Descriptor {
  int start;  // an offset in shared memory
  int leading;
  int stride;
  int swizzle_bytes;
};

Descriptor decode(std::uint64_t bits) {
  constexpr std::uint64_t kKnownFields = 0xC000'3FFF'3FFF'3FFF;
  if ((bits & ~kKnownFields) != 0) {
    fail("the matrix descriptor 0x", std::hex, bits,
         " sets reserved bits, or a base offset, which the emulator lacks");
  }
  const auto field = [bits](int first) { return static_cast<int>(bits >> first & 0x3FFF) * 16; };
  constexpr std::array kSwizzleBytes{0, 128, 64, 32};
  return {.start = field(0) - kFirstSharedAddress,
          .leading = field(16),
          .stride = field(32),
          .swizzle_bytes = kSwizzleBytes[bits >> 62]};
}

// The manual's "canonical layouts": where element (mn, k) is, from the start and before the
// swizzle.
int k_major_offset(const Descriptor& layout, int mn, int k) {
  const int groups_of_rows = mn / 8 * layout.stride;
  if (layout.swizzle_bytes == 0) return groups_of_rows + mn % 8 * 16 + k / 8 * layout.leading;
  return groups_of_rows + mn % 8 * layout.swizzle_bytes + k * 2;
}

int mn_major_offset(const Descriptor& layout, int mn, int k) {
  if (layout.swizzle_bytes == 0)
    return mn / 8 * layout.stride + k % 8 * 16 + k / 8 * layout.leading;
  const int atom_width = layout.swizzle_bytes / 2;
  return mn / atom_width * layout.leading + mn % atom_width * 2 + k % 8 * layout.swizzle_bytes +
         k / 8 * layout.stride;
}

__m256 widen(const void* chunk, DType dtype) {
  const __m128i bits = _mm_loadu_si128(static_cast<const __m128i*>(chunk));
  return dtype == DType::float16
             ? _mm256_cvtph_ps(bits)
             : _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(bits), 16));
}

template <class T>
std::array<float, 256> list_values() {
  std::array<float, 256> values{};
  for (int bits = 0; bits < 256; ++bits)
    values[bits] = arch::to_float(T{static_cast<std::uint8_t>(bits)});
  return values;
}

// Writes `count` FP8 numbers down a column of a matrix whose rows have `extent` elements.
void widen_fp8(const void* bytes, int count, DType dtype, float* column, int extent) {
  static const std::array kTables{list_values<E4M3>(), list_values<E5M2>()};
  const auto& table = kTables[dtype == E4M3::kDType ? 0 : 1];
  for (int k = 0; k < count; ++k)
    column[k * extent] = table[static_cast<const std::uint8_t*>(bytes)[k]];
}

// Fills `values`, which is [depth][extent].
void read_shared(std::span<const int> chunks, const SharedMemory& shared, arch::Major major,
                 DType dtype, float* values) {
  const int extent = static_cast<int>(chunks.size()) / 2;
  for (int i = 0; i < 2 * extent; ++i) {
    if (is_fp8(dtype)) {
      widen_fp8(shared.at(chunks[i]), kChunkBytes, dtype,
                &values[i % 2 * kChunkBytes * extent + i / 2], extent);
      continue;
    }
    const __m256 chunk = widen(shared.at(chunks[i]), dtype);
    if (major == arch::Major::mn) {
      _mm256_storeu_ps(&values[i * kChunkElements], chunk);
      continue;
    }
    float* const column = &values[i % 2 * kChunkElements * extent + i / 2];
#pragma GCC unroll 8
    for (int k = 0; k < kChunkElements; ++k) column[k * extent] = chunk[k];
  }
}

void read_registers(const Product& product, float* values) {
  for (int thread = 0; thread < kWarpgroupThreads; ++thread) {
    const __m256 fragment = widen(&product.a_at_issue[thread], product.instruction.form.a_type);
#pragma GCC unroll 8
    for (int i = 0; i < kChunkElements; ++i) {
      const auto [row, k] = fragment_position(thread, i);
      values[k * kProductRows + row] = fragment[i];
    }
  }
}

// Each register has four FP8 numbers where it would have two of 16 bits.
void read_fp8_registers(const Product& product, float* values) {
  for (int thread = 0; thread < kWarpgroupThreads; ++thread) {
    for (int i = 0; i < 4; ++i) {
      const auto [row, pair] = fragment_position(thread, 2 * i);
      widen_fp8(&product.a_at_issue[thread][i], 4, product.instruction.form.a_type,
                &values[2 * pair * kProductRows + row], kProductRows);
    }
  }
}

// Adds to 4 rows and 16 columns of the sums, which stay in vector registers meanwhile.
void multiply_patch(const float* a, const float* b, int n, int depth, float* sums) {
  __m256 patch[8];
#pragma GCC unroll 8
  for (int i = 0; i < 8; ++i) patch[i] = _mm256_loadu_ps(&sums[i / 2 * n + i % 2 * 8]);
  for (int k = 0; k < depth; ++k) {
#pragma GCC unroll 8
    for (int i = 0; i < 8; ++i) {
      patch[i] = _mm256_fmadd_ps(_mm256_set1_ps(a[k * kProductRows + i / 2]),
                                 _mm256_loadu_ps(&b[k * n + i % 2 * 8]), patch[i]);
    }
  }
#pragma GCC unroll 8
  for (int i = 0; i < 8; ++i) _mm256_storeu_ps(&sums[i / 2 * n + i % 2 * 8], patch[i]);
}

}  // namespace

std::vector<int> operand_chunks(std::uint64_t descriptor, arch::Major major, int extent) {
  const Descriptor layout = decode(descriptor);
  std::vector<int> chunks(extent * kDepth / kChunkElements);
  auto chunk = chunks.begin();
  const auto add = [&](int offset) {
    *chunk++ = swizzle(layout.start + offset, layout.swizzle_bytes);
  };
  if (major == arch::Major::k) {
    for (int mn = 0; mn < extent; ++mn) {
      for (int k = 0; k < kDepth; k += kChunkElements) add(k_major_offset(layout, mn, k));
    }
  } else {
    for (int k = 0; k < kDepth; ++k) {
      for (int mn = 0; mn < extent; mn += kChunkElements) add(mn_major_offset(layout, mn, k));
    }
  }
  return chunks;
}

void multiply(const Product& product, const SharedMemory& shared) {
  alignas(32) static std::array<float, kFp8Depth * kProductRows> a;
  alignas(32) static std::array<float, kFp8Depth * 256> b;
  const ProductForm& form = product.instruction.form;
  const bool fp8 = is_fp8(form.a_type);
  if (!product.instruction.a_in_registers) {
    read_shared(product.a_chunks, shared, form.a_major, form.a_type, a.data());
  } else if (fp8) {
    read_fp8_registers(product, a.data());
  } else {
    read_registers(product, a.data());
  }
  read_shared(product.b_chunks, shared, form.b_major, form.b_type, b.data());

  std::vector<float>& sums = product.accumulator->sums;
  if (!product.instruction.accumulate) std::ranges::fill(sums, 0.0F);
  for (int row = 0; row < kProductRows; row += 4) {
    for (int column = 0; column < form.n; column += 16) {
      multiply_patch(&a[row], &b[column], form.n, fp8 ? kFp8Depth : kDepth,
                     &sums[row * form.n + column]);
    }
  }
}

}  // namespace foveal::emulator
