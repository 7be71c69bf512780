#include "kernels/support/alignment.h"

#include <cstdint>

#include "arch/launch.cuh"
#include "arch/sm80/thread.cuh"
#include "core/merge_problem.h"
#include "core/views.h"
#include "foveal/context.h"
#include "kernels/support/row_grid.cuh"
#include "kernels/support/scratch.h"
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
  const int halves = size_of(params.source.dtype) / 2;
  const auto* const source = static_cast<const std::uint16_t*>(params.source.data) +
                             row.offset(params.source.strides) * halves;
  auto* const target =
      static_cast<std::uint16_t*>(params.target.data) + row.offset(params.target.strides) * halves;
  for (int column = tile::lane_index(); column < params.shape.width * halves;
       column += tile::kWarpThreads) {
    target[column] = source[column];
  }
}

}  // namespace

Rows mappable(const Rows& rows, const RowsShape& shape, const Context& context) {
  if (is_mappable(rows, shape)) return {rows.data, rows.dtype, used_strides(rows.strides, shape)};
  const Rows copy{scratch<char>(context, shape.rows() * shape.width * size_of(rows.dtype)),
                  rows.dtype, shape.contiguous_strides()};
  arch::launch<copy_rows_kernel>(row_grid(shape), context.stream, CopyParams{rows, copy, shape});
  return copy;
}

}  // namespace foveal::gpu
