#pragma once

#include "kernels/backward/sm90/params.h"

namespace foveal::gpu::backward::sm90 {

// Scales and rounds the one-pass kernel's sums into d_q, for every live query.
void store_query_sums(const OnePassParams& params, void* stream);

}  // namespace foveal::gpu::backward::sm90
