#include "kernels/backward/sm90/params.h"
#include "kernels/backward/sm90/two_pass.cuh"

namespace foveal::gpu::backward::sm90 {

template void launch_two_passes<128, false>(const TwoPassParams& params, void* stream);
template void launch_two_passes<128, true>(const TwoPassParams& params, void* stream);

}  // namespace foveal::gpu::backward::sm90
