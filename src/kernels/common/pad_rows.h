#pragma once

#include "core/views.h"
#include "foveal/context.h"

namespace foveal::gpu {

// Copies `shape`, and fills the target's further channels with zeros. Both have the same type, and
// any strides.
void pad_rows(const Rows& source, const Rows& target, const RowsShape& shape, int target_width,
              const Context& context);

}  // namespace foveal::gpu
