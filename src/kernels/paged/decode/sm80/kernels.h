// The kernels of one call, in the order of their launches.
#pragma once

#include "kernels/paged/decode/sm80/params.h"

namespace foveal::gpu::paged::decode::sm80 {

// Fills `params.items` and `params.split_tiles`, audits offsets and lengths, and writes the
// padding rows.
void launch_split_kv(const Params& params, int num_sms, void* stream);

template <int HeadDim>
void launch_attention(const Params& params, void* stream);

void launch_merge(const Params& params, int num_sms, void* stream);

}  // namespace foveal::gpu::paged::decode::sm80
