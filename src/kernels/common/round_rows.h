#pragma once

#include "core/views.h"
#include "foveal/context.h"
#include "foveal/tensor.h"

namespace foveal::gpu {

// Aligned `rows` if they are of `dtype`, and otherwise a rounded copy in scratch memory.
// With `lifts`, a row that is too large for fp16 is first divided by a power of two, which goes
// there.
Rows rounded_to(DType dtype, const Rows& rows, const RowsShape& shape, const RowScalars& lifts,
                const Context& context);

}  // namespace foveal::gpu
