#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include "core/arithmetic.h"
#include "core/merge_problem.h"
#include "core/views.h"
#include "foveal/context.h"
#include "foveal/error.h"
#include "foveal/tensor.h"

namespace foveal::gpu {

// Uninitialised device memory that lasts until the call's kernels have run.
template <class T>
T* scratch(const Context& context, std::int64_t count) {
  const std::size_t bytes = static_cast<std::size_t>(count) * sizeof(T);
  if (!context.allocate) {
    throw Error(ErrorKind::value, "context.allocate is empty, but this call needs " +
                                      std::to_string(bytes) + " bytes of scratch memory");
  }
  void* const memory = context.allocate(bytes);
  if (memory == nullptr) {
    throw Error(ErrorKind::runtime,
                "context.allocate could not provide " + std::to_string(bytes) + " bytes");
  }
  return static_cast<T*>(memory);
}

inline Rows scratch_rows(const Context& context, DType dtype, const RowsShape& shape) {
  return {scratch<char>(context, shape.rows() * shape.width * size_of(dtype)), dtype,
          shape.contiguous_strides()};
}

// Room for one un-normalised fp32 state.
inline SoftmaxOutputs scratch_state(const Context& context, const RowsShape& shape) {
  const std::int64_t rows = shape.rows();
  auto* const acc = scratch<float>(context, rows * (shape.width + 2));
  float* const statistics = acc + rows * shape.width;
  const Strides scalars = RowsShape{shape.batch, shape.tokens, shape.heads, 1}.contiguous_strides();
  return {.out = {acc, DType::float32, shape.contiguous_strides()},
          .row_max = {statistics, scalars},
          .row_sum = {statistics + rows, scalars}};
}

}  // namespace foveal::gpu
