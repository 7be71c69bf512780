// TMA and wide accesses need rows on 16-byte boundaries.
#pragma once

#include <cstdint>

#include "core/merge_problem.h"
#include "core/views.h"
#include "foveal/context.h"
#include "foveal/tensor.h"

namespace foveal::gpu {

inline constexpr int kRowAlignment = 16;

// The stride of an axis with one entry is arbitrary, and must not spoil the tests below.
constexpr Strides used_strides(const Strides& strides, const RowsShape& shape) {
  return {shape.batch > 1 ? strides.batch : 0, shape.tokens > 1 ? strides.token : 0,
          shape.heads > 1 ? strides.head : 0};
}

inline bool is_aligned(const Rows& rows, const RowsShape& shape) {
  const Strides strides = used_strides(rows.strides, shape);
  const auto stride_bits = static_cast<std::uintptr_t>(
      (strides.batch | strides.token | strides.head) * size_of(rows.dtype));
  return (reinterpret_cast<std::uintptr_t>(rows.data) | stride_bits) % kRowAlignment == 0;
}

// Whether a tensor map can describe them.
inline bool is_mappable(const Rows& rows, const RowsShape& shape) {
  const Strides strides = used_strides(rows.strides, shape);
  return is_aligned(rows, shape) && strides.batch >= 0 && strides.token >= 0 && strides.head >= 0;
}

// Both have the same type, and any strides.
void copy_rows(const Rows& source, const Rows& target, const RowsShape& shape,
               const Context& context);

// `rows` if a tensor map can describe them, and otherwise a copy in scratch memory.
Rows mappable(const Rows& rows, const RowsShape& shape, const Context& context);

}  // namespace foveal::gpu
