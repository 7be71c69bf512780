#pragma once

#include <cstdint>

#include "arch/sm90/tensor_map.h"
#include "core/merge_problem.h"
#include "core/views.h"
#include "foveal/tensor.h"
#include "kernels/common/alignment.h"

namespace foveal::gpu {

// A map whose boxes (128 bytes by `box_heads` by `box_tokens`) can stop at any token, such as a
// packed sequence's end. Its axes are [channel, head, row, end, batch]: there is a box's worth of
// rows, which finish just before token `end`. So the box at row box_tokens - n holds the n tokens
// before `end`, and the rest of it is out of bounds. No box may be wholly so: see
// `starts_outside`. `rows` must be mappable.
inline arch::TensorMap clipping_map(const Rows& rows, const RowsShape& shape, int box_tokens,
                                    int box_heads = 1) {
  const int bytes = size_of(rows.dtype);
  const Strides strides = used_strides(rows.strides, shape);
  const std::int64_t token_bytes = strides.token * bytes;
  // The map starts before the tensor, in rows that every box leaves out.
  const auto start = reinterpret_cast<std::uintptr_t>(rows.data) - box_tokens * token_bytes;
  return arch::make_tensor_map(
      {.data = reinterpret_cast<const void*>(start),  // NOLINT(performance-no-int-to-ptr)
       .element_bytes = bytes,
       .extents = {shape.width, shape.heads, box_tokens, shape.tokens + 1, shape.batch},
       .stride_bytes = {strides.head * bytes, token_bytes, token_bytes, strides.batch * bytes},
       .box = {128 / bytes, box_heads, box_tokens, 1, 1},
       .starts_outside = true});
}

}  // namespace foveal::gpu
