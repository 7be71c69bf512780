// The kernels of one call, in the order of their launches.
#pragma once

#include "kernels/paged/decode/params.h"

namespace foveal::gpu::paged::decode {

// Fills `params.pieces` and `params.split_tiles`, audits offsets and lengths, and writes the
// padding rows.
void launch_cut(const Params& params, int multiprocessors, void* stream);

template <int HeadDim>
void launch_attention(const Params& params, void* stream);

void launch_merge(const Params& params, int multiprocessors, void* stream);

}  // namespace foveal::gpu::paged::decode
