#include "kernels/backward/sm90/one_pass.cuh"
#include "kernels/backward/sm90/params.h"
#include "kernels/backward/sm90/two_pass.cuh"

namespace foveal::gpu::backward::sm90 {

template void launch_one_pass<128>(const OnePassParams& params, void* stream);
template void launch_two_passes<128>(const TwoPassParams& params, void* stream);

}  // namespace foveal::gpu::backward::sm90
