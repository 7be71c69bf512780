#include "kernels/paged/batch/sm90/kernel.cuh"

namespace foveal::gpu::paged::batch {

template void launch_attention<256>(const Params& params, int blocks, void* stream);

}  // namespace foveal::gpu::paged::batch
