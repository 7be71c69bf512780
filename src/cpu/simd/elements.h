// Moves vectors between fp32 registers and the element types in memory. Rounding is to nearest
// even.
#pragma once

#include <cstdint>
#include <cstring>

#include "core/arithmetic.h"
#include "core/half.h"
#include "core/views.h"
#include "cpu/kernels.h"
#include "cpu/simd/vector.h"

#if defined(__AVX512F__) && FOVEAL_LANES == 16
#define FOVEAL_AVX512_CONVERSIONS
#include <immintrin.h>
#elif defined(__AVX2__) && defined(__F16C__) && FOVEAL_LANES == 8
#define FOVEAL_AVX2_CONVERSIONS
#include <immintrin.h>
#endif

namespace foveal::cpu::FOVEAL_ISA {

inline constexpr int kHeadSizeStep = 8;

// An element of a boolean mask. It loads as what it adds to a score: 0 or -inf.
struct Visibility {
  std::uint8_t visible;
};

#if defined(FOVEAL_AVX512_CONVERSIONS)

// The unmasked forms of these draw false warnings of uninitialised values from GCC 12.
inline constexpr __mmask16 kAllLanes = 0xFFFF;

FOVEAL_INLINE HalfWords to_half_words(Bytes x) {
  return bits_as<HalfWords>(_mm256_cvtepu8_epi16(bits_as<__m128i>(x)));
}
FOVEAL_INLINE Words widen(Bytes x) {
  return bits_as<Words>(_mm512_maskz_cvtepu8_epi32(kAllLanes, bits_as<__m128i>(x)));
}
FOVEAL_INLINE Words widen(HalfWords x) {
  return bits_as<Words>(_mm512_maskz_cvtepu16_epi32(kAllLanes, bits_as<__m256i>(x)));
}
FOVEAL_INLINE Floats from_half(HalfWords x) {
  return _mm512_maskz_cvtph_ps(kAllLanes, bits_as<__m256i>(x));
}
FOVEAL_INLINE HalfWords to_half(Floats x) {
  return bits_as<HalfWords>(_mm512_maskz_cvtps_ph(kAllLanes, x, _MM_FROUND_TO_NEAREST_INT));
}

#elif defined(FOVEAL_AVX2_CONVERSIONS)

FOVEAL_INLINE HalfWords to_half_words(Bytes x) {
  return bits_as<HalfWords>(_mm_cvtepu8_epi16(_mm_cvtsi64_si128(bits_as<std::int64_t>(x))));
}
FOVEAL_INLINE Words widen(Bytes x) {
  return bits_as<Words>(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(bits_as<std::int64_t>(x))));
}
FOVEAL_INLINE Words widen(HalfWords x) {
  return bits_as<Words>(_mm256_cvtepu16_epi32(bits_as<__m128i>(x)));
}
FOVEAL_INLINE Floats from_half(HalfWords x) { return _mm256_cvtph_ps(bits_as<__m128i>(x)); }
FOVEAL_INLINE HalfWords to_half(Floats x) {
  return bits_as<HalfWords>(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

#else

FOVEAL_INLINE HalfWords to_half_words(Bytes x) { return __builtin_convertvector(x, HalfWords); }
FOVEAL_INLINE Words widen(HalfWords x) { return __builtin_convertvector(x, Words); }
FOVEAL_INLINE Words widen(Bytes x) { return widen(to_half_words(x)); }

// fp32 has 13 more mantissa bits than fp16, and its exponent's bias is 112 more.
inline constexpr std::uint32_t kExtraBias = 112U << 23;

// fp16's subnormals are multiples of 2^-24, as are the fp32 numbers from 0.5 to 1.
inline constexpr std::uint32_t kOneHalfBits = 0x3F000000U;

FOVEAL_INLINE Floats from_half(HalfWords x) {
  const Words bits = widen(x);
  const Words magnitude = bits & 0x7FFFU;
  Words result = (magnitude << 13) + kExtraBias;
  result = magnitude >= 0x7C00U ? result + kExtraBias : result;  // infinity and NaN
  const Floats subnormal = bits_as<Floats>(magnitude | kOneHalfBits) - 0.5F;
  result = magnitude < 0x0400U ? bits_as<Words>(subnormal) : result;
  return bits_as<Floats>(result | (bits ^ magnitude) << 16);
}

FOVEAL_INLINE HalfWords to_half(Floats x) {
  const auto bits = bits_as<Words>(x);
  const Words magnitude = bits & 0x7FFFFFFFU;
  const auto size = bits_as<Floats>(magnitude);
  Words result = (magnitude - kExtraBias + 0xFFFU + (magnitude >> 13 & 1U)) >> 13;
  result = size < 0x1p-14F ? bits_as<Words>(size + 0.5F) - kOneHalfBits : result;
  result = size >= 0x1p16F ? Words{} + 0x7C00U : result;
  result = magnitude > 0x7F800000U ? Words{} + 0x7E00U : result;  // NaN
  return __builtin_convertvector(result | (bits ^ magnitude) >> 16, HalfWords);
}

#endif

FOVEAL_INLINE Floats load(const float* source) { return read<Floats>(source); }
FOVEAL_INLINE Floats load(const Half* source) { return from_half(read<HalfWords>(source)); }
FOVEAL_INLINE Floats load(const BFloat16* source) {
  return bits_as<Floats>(widen(read<HalfWords>(source)) << 16);
}
FOVEAL_INLINE Floats load(const E5M2* source) {
  return from_half(to_half_words(read<Bytes>(source)) << 8);
}
// As the fp16 number with the same fields, whose exponent's bias is 8 more.
FOVEAL_INLINE Floats load(const E4M3* source) {
  const HalfWords bits = to_half_words(read<Bytes>(source));
  const HalfWords magnitude = bits & 0x7F;
  const HalfWords nan_exponent = (magnitude + 1) & 0x80;
  return from_half((bits ^ magnitude) << 8 | (magnitude | nan_exponent) << 7) * 0x1p8F;
}
FOVEAL_INLINE Floats load(const Visibility* source) {
  return widen(read<Bytes>(source)) == 0 ? splat(-kInfinity) : Floats{};
}

FOVEAL_INLINE void store(float* target, Floats x) { write(target, x); }
FOVEAL_INLINE void store(Half* target, Floats x) { write(target, to_half(x)); }
FOVEAL_INLINE void store(BFloat16* target, Floats x) {
  const auto bits = bits_as<Words>(x);
  const Words rounded = bits + 0x7FFFU + (bits >> 16 & 1U);
  const Words result = (bits & 0x7FFFFFFFU) > 0x7F800000U ? bits | 0x00400000U : rounded;  // NaN
  write(target, __builtin_convertvector(result >> 16, HalfWords));
}

// Too large a number, even infinity, gives the largest.
template <class Fp8, int kMantissaBits>
FOVEAL_INLINE Bytes to_fp8(Floats x) {
  constexpr std::uint32_t kBias = (1U << (6 - kMantissaBits)) - 1;
  constexpr int kDropped = 23 - kMantissaBits;
  constexpr float kLeastNormal = 1.0F / (1U << (kBias - 1));
  constexpr float kRounder = kLeastNormal * (1U << kDropped);  // its last bit is a subnormal's

  const Floats size = smaller(splat(Fp8::kLargest), absolute(x));
  const auto bits = bits_as<Words>(size);
  const Words half_way = (1U << (kDropped - 1)) - 1 + (bits >> kDropped & 1U);
  Words result = (bits - ((127 - kBias) << 23) + half_way) >> kDropped;
  const Words subnormal = bits_as<Words>(size + kRounder) - bits_as<std::uint32_t>(kRounder);
  result = size < kLeastNormal ? subnormal : result;
  result = bits > 0x7F800000U ? Words{} + 0x7FU : result;  // NaN
  result |= bits_as<Words>(x) >> 24 & 0x80U;
  return __builtin_convertvector(__builtin_convertvector(result, HalfWords), Bytes);
}

FOVEAL_INLINE void store(E4M3* target, Floats x) { write(target, to_fp8<E4M3, 3>(x)); }
FOVEAL_INLINE void store(E5M2* target, Floats x) { write(target, to_fp8<E5M2, 2>(x)); }

// Reads `count` elements, `stride` apart. The other lanes get an element of zero bits.
template <class T>
FOVEAL_INLINE Floats gather(const T* source, std::int64_t stride, int count) {
  T elements[kLanes] = {};
  for (int lane = 0; lane < count; ++lane) elements[lane] = source[lane * stride];
  return load(elements);
}

// These two move `count` elements that lie `stride` apart, or a vector's worth if that is fewer.
template <class T>
FOVEAL_INLINE Floats load_some(const T* source, std::int64_t stride, int count) {
  if (stride == 1 && count >= kLanes) [[likely]]
    return load(source);
  return gather(source, stride, smaller(count, kLanes));
}

template <class T>
FOVEAL_INLINE void store_some(T* target, std::int64_t stride, int count, Floats x) {
  if (stride == 1 && count >= kLanes) [[likely]]
    return store(target, x);
  T elements[kLanes];
  store(elements, x);
  for (int lane = 0; lane < smaller(count, kLanes); ++lane) target[lane * stride] = elements[lane];
}

// These two move the vector at `at` in a head's row. With 16 lanes a row may end half-way through.
template <class T>
FOVEAL_INLINE Floats load_from_row(const T* row, int at, int width) {
  if constexpr (kLanes > kHeadSizeStep) {
    if (at + kLanes > width) {
      T elements[kLanes] = {};
      std::memcpy(elements, row + at, kHeadSizeStep * sizeof(T));
      return load(elements);
    }
  }
  return load(row + at);
}

template <class T>
FOVEAL_INLINE void store_to_row(T* row, int at, int width, Floats x) {
  if constexpr (kLanes > kHeadSizeStep) {
    if (at + kLanes > width) {
      T elements[kLanes];
      store(elements, x);
      std::memcpy(row + at, elements, kHeadSizeStep * sizeof(T));
      return;
    }
  }
  store(row + at, x);
}

// Calls `function` with `data` as a pointer to its floating-point type.
template <class Function>
FOVEAL_INLINE void with_typed(void* data, DType dtype, Function function) {
  if (dtype == DType::float32) {
    function(static_cast<float*>(data));
  } else if (dtype == DType::float16) {
    function(static_cast<Half*>(data));
  } else {
    function(static_cast<BFloat16*>(data));
  }
}

template <class Function>
FOVEAL_INLINE void with_typed(const void* data, DType dtype, Function function) {
  if (dtype == DType::float32) {
    function(static_cast<const float*>(data));
  } else if (dtype == DType::float16) {
    function(static_cast<const Half*>(data));
  } else {
    function(static_cast<const BFloat16*>(data));
  }
}

// The same for q, k and v, which may also be FP8.
template <class Function>
FOVEAL_INLINE void with_typed_input(const void* data, DType dtype, Function function) {
  if (dtype == DType::float8_e4m3) {
    function(static_cast<const E4M3*>(data));
  } else if (dtype == DType::float8_e5m2) {
    function(static_cast<const E5M2*>(data));
  } else {
    with_typed(data, dtype, function);
  }
}

FOVEAL_INLINE std::int64_t offset_of(const Strides& strides, RowIndex row) {
  return row.batch * strides.batch + row.token * strides.token + row.head * strides.head;
}

inline float element_of(const FloatVector& vector, int index) {
  float element = 0;
  with_typed(vector.data, vector.dtype,
             [&](const auto* data) { element = gather(data + index * vector.stride, 0, 1)[0]; });
  return element;
}

// Converts one row. `target` is filled to a whole number of vectors, with zeros past the row's end.
inline void convert_row(const Rows& rows, RowIndex row, int width, float* target) {
  with_typed_input(rows.data, rows.dtype, [&](const auto* data) {
    data += offset_of(rows.strides, row);
    for (int at = 0; at < width; at += kLanes) store(target + at, load_from_row(data, at, width));
  });
}

// The reverse. `source` holds a whole number of vectors.
inline void store_row(const Rows& rows, RowIndex row, int width, const float* source) {
  with_typed(rows.data, rows.dtype, [&](auto* data) {
    data += offset_of(rows.strides, row);
    for (int at = 0; at < width; at += kLanes) store_to_row(data, at, width, load(source + at));
  });
}

template <class T>
FOVEAL_INLINE void prefetch_row(const T* row, int width) {
  constexpr int kLineElements = 64 / sizeof(T);
  for (int at = 0; at < width; at += kLineElements) __builtin_prefetch(row + at, 0, 2);
  __builtin_prefetch(row + width - 1, 0, 2);  // a row need not start a cache line
}

FOVEAL_INLINE int element_bytes(DType dtype) {
  if (dtype == DType::float8_e4m3 || dtype == DType::float8_e5m2) return 1;
  return dtype == DType::float32 ? 4 : 2;
}

FOVEAL_INLINE void prefetch_row(const Rows& rows, std::int64_t offset, int width) {
  const int bytes = element_bytes(rows.dtype);
  prefetch_row(static_cast<const char*>(rows.data) + offset * bytes, width * bytes);
}

}  // namespace foveal::cpu::FOVEAL_ISA
