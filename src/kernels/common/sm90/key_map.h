#pragma once

#include "arch/sm90/tensor_map.h"
#include "core/views.h"
#include "foveal/tensor.h"

namespace foveal::gpu {

// A map whose boxes (128 bytes by `box_keys`) can start at any key. Its axes are [channel, key,
// origin, head, batch]. Key and origin both step through tokens, and TMA bounds each
// only on its own, so keys before the origin arrive as zeros and are not read.
inline arch::TensorMap key_map(const Rows& rows, const RowsShape& shape, int box_keys) {
  const int bytes = size_of(rows.dtype);
  const Strides& strides = rows.strides;
  return arch::make_tensor_map(
      {.data = rows.data,
       .element_bytes = bytes,
       .extents = {shape.width, shape.tokens, shape.tokens, shape.heads, shape.batch},
       .stride_bytes = {strides.token * bytes, strides.token * bytes, strides.head * bytes,
                        strides.batch * bytes},
       .box = {128 / bytes, box_keys, 1, 1, 1}});
}

}  // namespace foveal::gpu
