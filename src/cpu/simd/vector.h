// Vectors of the instruction set's width.
//
// This folder is compiled once for each instruction set, with FOVEAL_ISA as its namespace. It must
// call no inline function or template from outside (std::min, std::array, Strides::offset): the
// linker would keep one copy of it for the whole library, perhaps the one that needs AVX-512.
// The test `cpu_symbols` checks this.
#pragma once

#include <cstdint>
#include <cstring>
#include <utility>

// The loops over a micro-kernel's registers must vanish, or the registers become memory.
#define FOVEAL_UNROLL _Pragma("GCC unroll 16")
#define FOVEAL_UNROLL_BY_4 _Pragma("GCC unroll 4")
#define FOVEAL_INLINE [[gnu::always_inline]] inline

namespace foveal::cpu::FOVEAL_ISA {

inline constexpr int kLanes = FOVEAL_LANES;

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Doubles = double __attribute__((vector_size(8 * kLanes)));
using Ints = std::int32_t __attribute__((vector_size(4 * kLanes)));
using Words = std::uint32_t __attribute__((vector_size(4 * kLanes)));
using HalfWords = std::uint16_t __attribute__((vector_size(2 * kLanes)));
using Bytes = std::uint8_t __attribute__((vector_size(kLanes)));
using LaneNumbers = std::make_integer_sequence<int, kLanes>;

// A count as a type, to pass to a generic lambda.
template <int kCount>
struct Count {
  static constexpr int kValue = kCount;
};

// Calls `function(Count<count>{})`, for a count from 1 to kMax.
template <int kMax, class Function>
FOVEAL_INLINE void with_count(int count, Function function) {
  if constexpr (kMax > 1) {
    if (count < kMax) return with_count<kMax - 1>(count, function);
  }
  function(Count<kMax>{});
}

// For scalars and vectors. Both give `b` if either is NaN.
template <class T>
FOVEAL_INLINE T smaller(T a, T b) {
  return a < b ? a : b;
}

template <class T>
FOVEAL_INLINE T larger(T a, T b) {
  return a > b ? a : b;
}

template <class To, class From>
FOVEAL_INLINE To bits_as(From from) {
  return __builtin_bit_cast(To, from);
}

template <class Vector>
FOVEAL_INLINE Vector read(const void* source) {
  Vector vector;
  std::memcpy(&vector, source, sizeof(vector));
  return vector;
}

template <class Vector>
FOVEAL_INLINE void write(void* target, Vector vector) {
  std::memcpy(target, &vector, sizeof(vector));
}

// Subtracting zero is exact even for -0, so it compiles to the broadcast alone.
FOVEAL_INLINE Floats splat(float value) { return value - Floats{}; }

FOVEAL_INLINE Floats absolute(Floats x) { return bits_as<Floats>(bits_as<Words>(x) & 0x7FFFFFFFU); }

template <int... kLane>
FOVEAL_INLINE Ints lane_numbers(std::integer_sequence<int, kLane...> /*lanes*/) {
  return Ints{kLane...};
}

// first, first + 1, ...
FOVEAL_INLINE Ints counting_from(int first) { return lane_numbers(LaneNumbers{}) + first; }

FOVEAL_INLINE bool any(Ints condition) {
  std::int32_t joined = 0;
  FOVEAL_UNROLL
  for (int lane = 0; lane < kLanes; ++lane) joined |= condition[lane];
  return joined != 0;
}

// Lanes of `a` are numbered from 0, and those of `b` from kLanes.
template <int... kSource>
FOVEAL_INLINE Floats shuffle(Floats a, Floats b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, kSource...);
#else
  return __builtin_shuffle(a, b, Ints{kSource...});
#endif
}

// Seen as runs of kRun lanes, swaps the odd runs of `a` with the even runs of `b`.
template <int kRun, int... kLane>
FOVEAL_INLINE void swap_runs(Floats& a, Floats& b, std::integer_sequence<int, kLane...> /*lanes*/) {
  const Floats even = shuffle<((kLane & kRun) != 0 ? kLanes + kLane - kRun : kLane)...>(a, b);
  b = shuffle<((kLane & kRun) != 0 ? kLanes + kLane : kLane + kRun)...>(a, b);
  a = even;
}

template <int kRun = kLanes / 2>
FOVEAL_INLINE void transpose(Floats (&square)[kLanes]) {
  FOVEAL_UNROLL
  for (int i = 0; i < kLanes; ++i) {
    if ((i & kRun) == 0) swap_runs<kRun>(square[i], square[i | kRun], LaneNumbers{});
  }
  if constexpr (kRun > 1) transpose<kRun / 2>(square);
}

// Lane i of the result is the sum of square[i], which it overwrites.
template <int kRun = kLanes / 2>
FOVEAL_INLINE Floats sum_each(Floats (&square)[kLanes]) {
  FOVEAL_UNROLL
  for (int i = 0; i < kRun; ++i) {
    swap_runs<kRun>(square[i], square[i + kRun], LaneNumbers{});
    square[i] += square[i + kRun];
  }
  if constexpr (kRun > 1) return sum_each<kRun / 2>(square);
  return square[0];
}

// Joins all lanes, and leaves the result in each.
template <int kRun = kLanes / 2, class Join>
FOVEAL_INLINE Floats across_lanes(Floats vector, Join join) {
  Floats other = vector;
  swap_runs<kRun>(vector, other, LaneNumbers{});
  if constexpr (kRun > 1) return across_lanes<kRun / 2>(join(vector, other), join);
  return join(vector, other);
}

}  // namespace foveal::cpu::FOVEAL_ISA
