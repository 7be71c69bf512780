#include "kernels/backward/sm90/one_pass.cuh"
#include "kernels/backward/sm90/params.h"

namespace foveal::gpu::backward::sm90 {

template void launch_one_pass<32, false>(const OnePassParams& params, void* stream);
template void launch_one_pass<32, true>(const OnePassParams& params, void* stream);

}  // namespace foveal::gpu::backward::sm90
