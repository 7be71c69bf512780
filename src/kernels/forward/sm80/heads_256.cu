#include "kernels/forward/sm80/kernel.cuh"

namespace foveal::gpu::forward::sm80 {

template void launch_instance<3, false>(const Params& params, void* stream);

}  // namespace foveal::gpu::forward::sm80
