#pragma once

#include <cstdint>

#include "core/views.h"
#include "foveal/context.h"

namespace foveal::gpu {

// Zeroes `chunks` of 16 bytes.
void clear(void* memory, std::int64_t chunks, void* stream);

// Adds `splits` tensors in order. They follow one another along the batch axis of `parts`.
void add_splits(const Rows& parts, int splits, const Rows& target, const RowsShape& shape,
                void* stream);

// Adds up each of `lines` runs of `count` numbers, in a fixed order.
void add_lines(const float* numbers, int lines, std::int64_t count, float* sums,
               const Context& context);

}  // namespace foveal::gpu
