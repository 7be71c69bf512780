#include "kernels/common/alignment.h"

#include "arch/launch.cuh"
#include "arch/sm80/thread.cuh"
#include "core/merge_problem.h"
#include "core/views.h"
#include "foveal/context.h"
#include "kernels/common/row_grid.cuh"
#include "kernels/common/scratch.h"
#include "tile/warp.cuh"

namespace foveal::gpu {
namespace {

struct CopyParams {
  Rows source;
  Rows target;
  RowsShape shape;
};

FOVEAL_KERNEL(kRowGridThreads, 1) void copy_rows_kernel(const CopyParams params) {
  const GridRow row(params.shape);
  if (row.batch >= params.shape.batch) return;
  const int bytes = size_of(params.source.dtype);
  const auto* const source =
      static_cast<const char*>(params.source.data) + row.offset(params.source.strides) * bytes;
  auto* const target =
      static_cast<char*>(params.target.data) + row.offset(params.target.strides) * bytes;
  for (int column = tile::lane_index(); column < params.shape.width * bytes;
       column += tile::kWarpThreads) {
    target[column] = source[column];
  }
}

}  // namespace

void copy_rows(const Rows& source, const Rows& target, const RowsShape& shape,
               const Context& context) {
  arch::launch<copy_rows_kernel>(row_grid(shape), context.stream,
                                 CopyParams{source, target, shape});
}

Rows mappable(const Rows& rows, const RowsShape& shape, const Context& context) {
  if (is_mappable(rows, shape)) return {rows.data, rows.dtype, used_strides(rows.strides, shape)};
  const Rows copy = scratch_rows(context, rows.dtype, shape);
  copy_rows(rows, copy, shape, context);
  return copy;
}

}  // namespace foveal::gpu
