// The passes around the one-pass kernel. Both leave out the sequences that it takes as chains.
#pragma once

#include "kernels/backward/sm90/params.h"

namespace foveal::gpu::backward::sm90 {

// Zeroes the sums, if there are any, and the counter of tickets.
void clear_query_sums(const OnePassParams& params, void* stream);

// Scales and rounds the sums into d_q. It also zeroes the live queries that do not count.
void store_query_sums(const OnePassParams& params, void* stream);

}  // namespace foveal::gpu::backward::sm90
