#include "kernels/common/alignment.h"

#include "core/views.h"
#include "foveal/context.h"
#include "kernels/common/pad_rows.h"
#include "kernels/common/scratch.h"

namespace foveal::gpu {

void copy_rows(const Rows& source, const Rows& target, const RowsShape& shape,
               const Context& context) {
  pad_rows(source, target, shape, shape.width, context);
}

Rows mappable(const Rows& rows, const RowsShape& shape, const Context& context) {
  if (is_mappable(rows, shape)) return {rows.data, rows.dtype, used_strides(rows.strides, shape)};
  const Rows copy = scratch_rows(context, rows.dtype, shape);
  copy_rows(rows, copy, shape, context);
  return copy;
}

}  // namespace foveal::gpu
