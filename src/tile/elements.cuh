// Floating-point elements whose type is known only at run time.
#pragma once

#include <cstdint>

#include "arch/sm80/math.cuh"
#include "arch/sm80/thread.cuh"
#include "core/half.h"
#include "core/views.h"
#include "foveal/tensor.h"

namespace foveal::tile {

// Calls `body` with `data` as a pointer to const float, Half or BFloat16.
template <class Body>
FOVEAL_DEVICE auto with_elements(const void* data, DType dtype, const Body& body) {
  if (dtype == DType::float32) return body(static_cast<const float*>(data));
  if (dtype == DType::float16) return body(static_cast<const Half*>(data));
  return body(static_cast<const BFloat16*>(data));
}

template <class Body>
FOVEAL_DEVICE void with_writable_elements(void* data, DType dtype, const Body& body) {
  if (dtype == DType::float32) return body(static_cast<float*>(data));
  if (dtype == DType::float16) return body(static_cast<Half*>(data));
  return body(static_cast<BFloat16*>(data));
}

FOVEAL_DEVICE float load_element(const void* data, DType dtype, std::int64_t offset) {
  return with_elements(data, dtype,
                       [&](const auto* elements) { return arch::to_float(elements[offset]); });
}

// `Count` neighbouring elements, aligned so that one instruction moves them.
template <class T, int Count>
struct alignas(sizeof(T) * Count) Vector {
  T elements[Count];
};

template <int Count, class T>
FOVEAL_DEVICE Vector<T, Count> load_vector(const T* first) {
  return *reinterpret_cast<const Vector<T, Count>*>(first);
}

template <int Count, class T>
FOVEAL_DEVICE void store_vector(T* first, const Vector<T, Count>& vector) {
  *reinterpret_cast<Vector<T, Count>*>(first) = vector;
}

// Rounds `values` to `dtype`, and stores them from element `offset`. Count is 1 or even.
template <int Count>
FOVEAL_DEVICE void store_as(void* data, DType dtype, std::int64_t offset,
                            const float (&values)[Count]) {
  if (dtype == DType::float32) {
    Vector<float, Count> vector;
#pragma unroll
    for (int i = 0; i < Count; ++i) vector.elements[i] = values[i];
    store_vector(static_cast<float*>(data) + offset, vector);
    return;
  }
  Vector<std::uint16_t, Count> vector;
#pragma unroll
  for (int i = 0; i < Count; i += 2) {
    const float next = values[(i + 1) % Count];
    const std::uint32_t pair = dtype == DType::float16 ? arch::pack<Half>(values[i], next)
                                                       : arch::pack<BFloat16>(values[i], next);
    vector.elements[i] = static_cast<std::uint16_t>(pair);
    if constexpr (Count > 1) vector.elements[i + 1] = static_cast<std::uint16_t>(pair >> 16);
  }
  store_vector(static_cast<std::uint16_t*>(data) + offset, vector);
}

}  // namespace foveal::tile
